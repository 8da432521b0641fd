"""Takes a source's photos through regions and questions into the output folder."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import batched, islice
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from megatron_opdv.errors import UserError
from megatron_opdv.labelling.drafts import Draft, Drafter, Region
from megatron_opdv.labelling.formats import Source
from megatron_opdv.labelling.formats.files import RECORD
from megatron_opdv.labelling.journal import open_journal
from megatron_opdv.labelling.output import IMAGES, finish
from megatron_opdv.labelling.questions import PLAIN_QUESTION, ask_fixed, problem_of
from megatron_opdv.storage import MADE_ROWS, Record

if TYPE_CHECKING:
    from megatron_opdv.labelling.labeller import Labeller

_THREADS = min(os.cpu_count() or 1, 8)  # each holds one decoded photo


@dataclass(frozen=True)
class Job:
    source: Source
    folder: Path
    problem: str | None = None  # the fixed question
    held_out: float = 0.1
    regions: int = 3
    seed: int = 1234
    boxes_on: str | None = None

    def run(self, settings: Record, labeller: Labeller | None = None) -> Record:
        """Make the rows, or go on from a break, and return the counts. `settings` are kept for a resume."""
        drafter = Drafter(self.folder / IMAGES, self.regions, self.seed, bool(labeller), self.boxes_on)
        with open_journal(self.folder, self.source) as journal, ThreadPoolExecutor(_THREADS) as pool:
            MADE_ROWS.write(self.folder / RECORD, {"settings": settings})
            if not journal.done:
                self._require_space()
            todo = islice(enumerate(self.source), journal.done, None)
            progress = tqdm(
                total=self.source.count, initial=journal.done, unit="image", delay=2, mininterval=1
            )
            with progress:
                for batch in batched(todo, labeller.batch_size if labeller else 4 * _THREADS):
                    drafts = list(pool.map(drafter, *zip(*batch, strict=True)))
                    self._ask([region for draft in drafts for region in draft.regions], labeller)
                    for draft in drafts:
                        journal.add(draft, list(self._rows(draft)))
                    progress.update(len(drafts))
            return finish(self.folder, journal, settings, self.held_out, self.seed)

    def _ask(self, regions: list[Region], labeller: Labeller | None) -> None:
        """Give the regions their rows, and remove the image of one that gets none."""
        if labeller:
            labeller.ask(regions, self.problem)
        else:
            ask_fixed(regions, self.problem or problem_of(PLAIN_QUESTION))
        for region in regions:
            if not region.rows:
                region.image.unlink()

    def _require_space(self) -> None:
        need = self.source.copy_bytes
        free = shutil.disk_usage(self.folder).free
        if need > free:
            raise UserError(
                f"--output: each box gets its own copy of its image, about {need / 1e9:,.1f} GB in all, and "
                f"{self.folder} has {free / 1e9:,.1f} GB free. Choose another disk, or fewer boxes."
            )

    def _rows(self, draft: Draft) -> Iterator[Record]:
        for region in draft.regions:
            assert draft.photo
            shown: Record = {
                "images": [region.image.relative_to(self.folder).as_posix()],
                "bbox": region.bbox,
            }
            if region.margin:
                shown["bbox_margin"] = region.margin
            origin: Record = {"source": draft.photo.path.name}
            if draft.photo.page:
                origin["page"] = draft.photo.page
            for row in region.rows:
                yield shown | row | origin
