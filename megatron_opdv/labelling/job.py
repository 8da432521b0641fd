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
from megatron_opdv.labelling.drafts import Draft, Drafter
from megatron_opdv.labelling.formats import Source
from megatron_opdv.labelling.output import IMAGES, open_output
from megatron_opdv.labelling.questions import PLAIN_QUESTION, ask_fixed, problem_of
from megatron_opdv.storage import Record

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

    def run(self, settings: Record, labeller: Labeller | None = None) -> Record:
        """Make the rows, or go on from a break, and return the counts. `settings` are kept for a resume."""
        drafter = Drafter(self.folder / IMAGES, self.regions, self.seed, for_model=bool(labeller))
        with open_output(self.folder, settings) as output, ThreadPoolExecutor(_THREADS) as pool:
            if not output.done:
                self._require_space()
            todo = islice(enumerate(self.source), output.done, None)
            with tqdm(
                total=self.source.count, initial=output.done, unit="image", delay=2, mininterval=1
            ) as progress:
                for batch in batched(todo, labeller.batch_size if labeller else 4 * _THREADS):
                    drafts = list(pool.map(drafter, *zip(*batch, strict=True)))
                    regions = [region for draft in drafts for region in draft.regions]
                    if labeller:
                        labeller.ask(regions, self.problem)
                    else:
                        ask_fixed(regions, self.problem or problem_of(PLAIN_QUESTION))
                    for region in regions:
                        if not region.rows:
                            region.image.unlink()
                    for draft in drafts:
                        left_out = draft.left_out + [
                            each for region in draft.regions for each in region.left_out
                        ]
                        output.add(draft.identity, list(self._rows(draft)), left_out, draft.notes)
                    progress.update(len(drafts))
            return output.finish(self.held_out, self.seed)

    def _require_space(self) -> None:
        need, free = self.source.copy_bytes, shutil.disk_usage(self.folder).free
        if need > free:
            raise UserError(
                f"--output: each box gets its own copy of its image, about {need / 1e9:,.1f} GB in all, and "
                f"{self.folder} has {free / 1e9:,.1f} GB free. Choose another disk, or fewer boxes."
            )

    def _rows(self, draft: Draft) -> Iterator[Record]:
        for region in draft.regions:
            assert draft.photo
            origin = {"source": draft.photo.path.name, "page": draft.photo.page}
            for row in region.rows:
                whole = {
                    "images": [region.image.relative_to(self.folder).as_posix()],
                    "bbox": region.bbox,
                    **row,
                }
                yield whole | {key: value for key, value in origin.items() if value}
