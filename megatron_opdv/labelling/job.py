"""Takes a source's photos through regions and questions into the output folder.

A region is a place in a photo that is asked about; it gets its own copy of the photo, with a red box. A
`Draft` holds one photo's regions, and a row is one training example. The journal has a line for each finished
entry of the source (a photo, or a "remark" on something left out), so that a job can resume. The labeller is
the model that writes questions and answers.
"""

from __future__ import annotations

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import batched, islice
from typing import TYPE_CHECKING

from tqdm import tqdm

from megatron_opdv.errors import UserError
from megatron_opdv.labelling.drafts import Draft, Drafter
from megatron_opdv.labelling.formats.files import RECORD
from megatron_opdv.labelling.journal import Journal, open_journal
from megatron_opdv.labelling.options import DEFAULT_REGIONS, MakeOptions
from megatron_opdv.labelling.output import IMAGES, finish
from megatron_opdv.labelling.questions import DEFAULT_QUESTION, ask_fixed, drop_conflicting_rows, problem_of
from megatron_opdv.labelling.source import Source
from megatron_opdv.storage import MADE_ROWS, Record

if TYPE_CHECKING:
    from megatron_opdv.labelling.labeller import Labeller

_THREADS = min(os.cpu_count() or 1, 8)  # each holds one decoded photo


@dataclass(frozen=True)
class Job:
    """The work of filling one output folder."""

    source: Source
    options: MakeOptions
    labeller: Labeller | None  # without one, the answers are the source's labels

    def run(self, settings: Record) -> Record:
        """Make the rows, or resume from the folder's journal.

        Args:
            settings: What make.json records, so that a resume can be checked against it.

        Returns:
            The counts of rows, photos and remarks, as `finish` gives them.
        """
        folder = self.options.output
        with open_journal(folder, self.source) as journal:
            MADE_ROWS.write(folder / RECORD, {"settings": settings})
            if not journal.done:
                self._require_disk_space()
            self._complete(journal)
            return finish(folder, journal, settings, self.options.held_out, self.options.seed)

    def _complete(self, journal: Journal) -> None:
        """Make the images and rows of each source entry that the journal lacks, and add them to it.

        Entries go in batches. Threads draw the red boxes, and then the questions are asked.
        """
        drafter = Drafter(
            folder=self.options.output / IMAGES,
            regions_per_image=self.options.regions or DEFAULT_REGIONS,
            seed=self.options.seed,
            for_model=self.labeller is not None,
            boxes_on=self.options.boxes_on,
            draw_box=not self.options.no_red_box,
            whole_images=self.options.whole_images,
        )
        remaining = islice(enumerate(self.source), journal.done, None)
        batch_size = self.labeller.batch_size if self.labeller else 4 * _THREADS
        progress = tqdm(total=self.source.count, initial=journal.done, unit="image", delay=2, mininterval=1)
        with ThreadPoolExecutor(_THREADS) as pool, progress:
            for batch in batched(remaining, batch_size):
                indices, entries = zip(*batch, strict=True)
                drafts = list(pool.map(drafter.draft, indices, entries))
                self._ask(drafts)
                for draft in drafts:
                    journal.add(draft, self._rows(draft))
                progress.update(len(drafts))

    def _ask(self, drafts: list[Draft]) -> None:
        """Fill in the `rows` of each region of these photos: its questions, each with its answer.

        A labelling model gives them if there is one; else the user's question or the default one is asked,
        and the region's label is the answer. A `problem` is a question with its image placeholder.

        Under --no-red-box, a photo whose answers differ loses its rows. The image of each region that is left
        with no row is deleted.
        """
        regions = [region for draft in drafts for region in draft.regions]
        if self.labeller:
            self.labeller.ask(regions, self.options.problem)
        else:
            ask_fixed(regions, self.options.problem or problem_of(DEFAULT_QUESTION))
        if self.options.no_red_box:
            # All regions of a photo then show the same image, so one question must not have two answers.
            for draft in drafts:
                drop_conflicting_rows(draft)
        for region in regions:
            if not region.rows:
                region.image.unlink()  # our copy in the output folder, which no row will name

    def _require_disk_space(self) -> None:
        """Raise UserError unless the output's disk can hold a copy of each image for each of its boxes."""
        folder = self.options.output
        needed = self.source.copy_bytes
        free = shutil.disk_usage(folder).free
        if needed > free:
            raise UserError(
                f"--output: each box gets its own copy of its image, about {needed / 1e9:,.1f} GB in all, "
                f"and {folder} has {free / 1e9:,.1f} GB free. Choose another disk, or fewer boxes."
            )

    def _rows(self, draft: Draft) -> list[Record]:
        """Return a row for each of a draft's questions, with its image, box, label and photo's name."""
        if draft.photo is None:
            return []
        origin: Record = {"source": draft.photo.path.name}
        if draft.photo.page:
            origin["page"] = draft.photo.page
        if draft.text_lines:
            origin["text_lines"] = [{"text": line.text, "bbox": line.box} for line in draft.text_lines]

        rows = []
        for region in draft.regions:
            image = region.image.relative_to(self.options.output).as_posix()
            shown: Record = {"images": [image]}
            if not self.options.whole_images:
                shown["bbox"] = region.bbox
            if region.margin:
                shown["bbox_margin"] = region.margin
            category = {"category": region.label} if region.label else {}
            rows += [shown | question | origin | category for question in region.rows]
        return rows
