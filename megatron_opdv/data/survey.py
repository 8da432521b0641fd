"""`opdv data check`: run training's row check, build every view, and collect statistics and notes."""

import re
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path

from megatron_opdv.data.boxes import Size
from megatron_opdv.data.check import CheckedRow, Fault, RowCheck, map_rows
from megatron_opdv.data.types import IMAGE_MARK, Row, RowSource, View
from megatron_opdv.data.views import Sample, original_view
from megatron_opdv.errors import blaming

ROLES = ("student", "positive", "negative")
_TEXT_ONLY = "no image, so both teachers see the same and OPD-V learns nothing there"
_NO_ANSWER = "no answer; opsd, grpo and sft need one"
_EARLIER = "several questions; the last is trained on, and the others are its context"
_CLIPPED = "a box partly outside the image, which is clipped"
_SWAPPED = "a box with its corners swapped; if many are, try --box-format xywh or cxcywh"
_SCALED = "images too large for --max-prompt-length, which training scales down to fit"
_CONTROL = "one of the model's special tokens in the text, which the model reads as that token"


type ViewBuilder = Callable[[Row], list[View]]  # the student's, then the teachers'


def views_at(
    step: int,
    teacher_views: Callable[[Sample, int], list[View]],
    student_view: Callable[[Sample, int], View] = lambda sample, step: original_view(sample),
) -> ViewBuilder:
    def build(row: Row) -> list[View]:
        sample = Sample(row)
        return [
            student_view(sample, step),
            *(view.with_context(row.context) for view in teacher_views(sample, step)),
        ]

    return build


@dataclass
class Survey:
    good: "array[int]" = field(default_factory=lambda: array("Q"))  # the good rows' indices
    notes: dict[str, tuple[int, str]] = field(default_factory=dict)  # by note: its row count and first row
    lengths: dict[str, "array[int]"] = field(default_factory=dict)  # prompt tokens, by role
    boxes_seem_per_mille: bool = False

    @property
    def has_images(self) -> bool:
        return self.notes.get(_TEXT_ONLY, (0,))[0] < len(self.good)


def survey(
    rows: RowSource,
    check: RowCheck,
    build: ViewBuilder,
    on_fault: Callable[[Fault], None],
    *,
    threads: int = 1,
    dump: Path | None = None,
) -> Survey:
    """Faults go to `on_fault` as they are found, in row order."""
    result = Survey()
    special = set(check.prompts.tokenizer.all_special_tokens) - {IMAGE_MARK} if check.prompts else set()

    def look(row: Row) -> tuple[Row, CheckedRow]:
        views = build(row)
        if dump is not None:
            _dump(views, dump / str(row.index))
        with blaming(row.where):
            lengths = check.view_lengths(views)
            # Rows that are too long count too, so that the table shows how far to raise the limit.
            for role, length in zip(ROLES, lengths, strict=False):
                result.lengths.setdefault(role, array("Q")).append(length)
            checked = check(row)
            for length in lengths[1:]:  # `check` cannot predict a hint or a plug-in's view
                check.require_length(length, teacher=True)
        return row, checked

    largest_coordinate, large_images = 0.0, 0
    for seen in map_rows(look, rows, threads):
        if isinstance(seen, Fault):
            on_fault(seen)
            continue
        row, checked = seen
        sizes = checked.sizes
        result.good.append(row.index)
        text = "\n".join(turn.text for turn in row.view().turns)
        notes = _notes(row, sizes)
        if any(token in text for token in special):
            notes.append(_CONTROL)
        if check.scales_images(checked):
            notes.append(_SCALED)
        for note in notes:
            count, first = result.notes.get(note, (0, row.where))
            result.notes[note] = count + 1, first
        if row.bbox and not row.teacher_images:
            largest_coordinate = max(largest_coordinate, *row.bbox)
            large_images += max(sizes[0]) >= 1500
    result.boxes_seem_per_mille = large_images >= 10 and largest_coordinate <= 1000
    return result


def _notes(row: Row, sizes: list[Size]) -> list[str]:
    found = {_TEXT_ONLY: not row.images, _NO_ANSWER: row.answer is None}
    found[_EARLIER] = any(turn.role == "assistant" for turn in row.context)
    found[_SWAPPED] = found[_CLIPPED] = False
    for (x1, y1, x2, y2), (width, height) in zip(() if row.teacher_images else row.boxes, cycle(sizes)):
        found[_SWAPPED] |= x1 > x2 or y1 > y2
        found[_CLIPPED] |= min(x1, y1, x2, y2) < 0 or max(x1, x2) > width or max(y1, y2) > height
    return [note for note, holds in found.items() if holds]


def _dump(views: list[View], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for old in folder.iterdir():  # an earlier dump may have had more images
        if re.fullmatch(rf"({'|'.join(ROLES)})(_\d+)?\.png", old.name):
            old.unlink()
    for role, view in zip(ROLES, views, strict=False):
        for number, image in enumerate(view.images):
            image.save(folder / (f"{role}_{number}.png" if number else f"{role}.png"), compress_level=1)
