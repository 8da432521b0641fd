"""`opdv data check`: run training's row check, build every view, and collect statistics and notes.

A view is the text and images that a model is shown. A row has the student's, the positive teacher's (such as
a crop) and the negative teacher's (a degraded copy). A `Sample` is a row with its decoded images.
"""

import re
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path

from megatron_opdv.data.boxes import Size
from megatron_opdv.data.check import CheckedRow, Fault, RowCheck, map_rows
from megatron_opdv.data.types import IMAGE_MARK, Box, Row, RowSource, View
from megatron_opdv.data.views import Sample, original_view
from megatron_opdv.errors import as_row_error

ROLES = ("student", "positive", "negative")  # the names of a row's views, in order

# Notes on good rows. Each completes the sentence "N rows have ...".
_TEXT_ONLY = "no image, so both teachers see the same and OPD-V learns nothing there"
_NO_ANSWER = "no answer; opsd, grpo and sft need one"
_SEVERAL_QUESTIONS = "several questions; the last is trained on, and the others are its context"
_CLIPPED_BOX = "a box partly outside the image, which is clipped"
_SWAPPED_CORNERS = "a box with its corners swapped; if many are, try --box-format xywh or cxcywh"
_SCALED = "images too large for --max-prompt-length, which training scales down to fit"
_SPECIAL_TOKEN = "one of the model's special tokens in the text, which the model reads as that token"

# Boxes seem to be in 0-1000 units if none passes 1000, although this many images have a side this long.
_MIN_LARGE_IMAGES = 10
_LARGE_SIDE = 1500

_DUMPED_FILE = re.compile(rf"({'|'.join(ROLES)})(_\d+)?\.png")

type ViewBuilder = Callable[[Row], list[View]]  # returns the student's view, then each teacher's


def views_at(step: int, teacher_views: Callable[[Sample, int], list[View]]) -> ViewBuilder:
    """Return a function that builds a row's views as training would at `step`.

    Args:
        step: The training step, which seeds the random views.
        teacher_views: Builds the teachers' views from a sample and a step.
    """

    def build(row: Row) -> list[View]:
        sample = Sample(row)
        views = [original_view(sample)]
        for view in teacher_views(sample, step):
            views.append(view.with_context(row.context))
        return views

    return build


@dataclass
class Survey:
    """What `survey` found.

    Attributes:
        good: The indices of the good rows.
        checked: What the row check measured of each of them.
        notes: For each note, the number of rows that it applies to and the location of the first.
        lengths: For each of ROLES, the prompt tokens of every row; empty if no model was given.
        boxes_seem_per_mille: Whether the boxes were read as pixels but seem to be in 0-1000 units.
    """

    good: "array[int]" = field(default_factory=lambda: array("Q"))
    checked: list[CheckedRow] = field(default_factory=list)
    notes: dict[str, tuple[int, str]] = field(default_factory=dict)
    lengths: dict[str, "array[int]"] = field(default_factory=dict)
    boxes_seem_per_mille: bool = False

    @property
    def has_images(self) -> bool:
        """Whether any good row has an image."""
        text_only_rows, _ = self.notes.get(_TEXT_ONLY, (0, ""))
        return text_only_rows < len(self.good)

    def add_note(self, note: str, row: Row) -> None:
        """Count one more row that `note` applies to."""
        count, first_location = self.notes.get(note, (0, row.where))
        self.notes[note] = (count + 1, first_location)


def survey(
    rows: RowSource,
    check: RowCheck,
    build: ViewBuilder,
    on_fault: Callable[[Fault], None],
    *,
    threads: int = 1,
    dump: Path | None = None,
) -> Survey:
    """Check every row and build its views, which decodes its images.

    Args:
        rows: The rows to survey.
        check: Training's check of a row.
        build: Builds a row's views.
        on_fault: Called for each bad row as it is found, in row order.
        threads: How many rows are worked on at once.
        dump: If given, each row's views are saved as PNG files in `dump/ROW_INDEX/`.
    """
    result = Survey()
    special_tokens = set()
    if check.prompts:
        special_tokens = set(check.prompts.tokenizer.all_special_tokens) - {IMAGE_MARK}

    def inspect(row: Row) -> tuple[Row, CheckedRow]:
        """Build a row's views, record their prompt lengths in `result`, and check the row."""
        views = build(row)
        if dump is not None:
            _dump_views(views, dump / str(row.index))
        with as_row_error(row.where):
            lengths = check.view_lengths(views)
            # Rows that are too long count too, so that the table shows how far to raise the limit.
            for role, length in zip(ROLES, lengths, strict=False):
                result.lengths.setdefault(role, array("Q")).append(length)
            checked = check(row)
            for length in lengths[1:]:  # `check` cannot predict a hint or a plug-in's view
                check.require_length(length, teacher=True)
        return row, checked

    largest_coordinate = 0.0
    large_images = 0
    for outcome in map_rows(inspect, rows, threads):
        if isinstance(outcome, Fault):
            on_fault(outcome)
            continue
        row, checked = outcome
        result.good.append(row.index)
        result.checked.append(checked)
        for note in _notes(row, checked.sizes, special_tokens):
            result.add_note(note, row)
        if check.scales_images(checked):
            result.add_note(_SCALED, row)
        if row.bbox and not row.teacher_images:  # gather evidence of boxes in 0-1000 units
            largest_coordinate = max(largest_coordinate, *row.bbox)
            if max(checked.sizes[0]) >= _LARGE_SIDE:
                large_images += 1
    result.boxes_seem_per_mille = large_images >= _MIN_LARGE_IMAGES and largest_coordinate <= 1000
    return result


def _notes(row: Row, sizes: list[Size], special_tokens: set[str]) -> list[str]:
    """Return the notes that apply to a good row, whose images have these `sizes`."""
    notes = []
    if not row.images:
        notes.append(_TEXT_ONLY)
    if row.answer is None:
        notes.append(_NO_ANSWER)
    if any(turn.role == "assistant" for turn in row.context):
        notes.append(_SEVERAL_QUESTIONS)
    if not row.teacher_images:  # with those, the boxes are not used
        if any(x1 > x2 or y1 > y2 for x1, y1, x2, y2 in row.boxes):
            notes.append(_SWAPPED_CORNERS)
        if any(_is_partly_outside(box, size) for box, size in zip(row.boxes, cycle(sizes))):
            notes.append(_CLIPPED_BOX)
    text = "\n".join(turn.text for turn in row.view().turns)
    if any(token in text for token in special_tokens):
        notes.append(_SPECIAL_TOKEN)
    return notes


def _is_partly_outside(box: Box, image_size: Size) -> bool:
    x1, y1, x2, y2 = box
    width, height = image_size
    return min(box) < 0 or max(x1, x2) > width or max(y1, y2) > height


def _dump_views(views: list[View], folder: Path) -> None:
    """Save each view's images in `folder` as student.png, student_1.png, positive.png and so on."""
    folder.mkdir(parents=True, exist_ok=True)
    for old_file in folder.iterdir():  # an earlier dump may have had more images
        if _DUMPED_FILE.fullmatch(old_file.name):
            old_file.unlink()
    for role, view in zip(ROLES, views, strict=False):
        for number, image in enumerate(view.images):
            name = f"{role}_{number}.png" if number else f"{role}.png"
            image.save(folder / name, compress_level=1)
