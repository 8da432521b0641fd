"""The full check: build every row's three views as training would, and count what a user should know."""

import re
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from megatron_opdv.data.boxes import Size
from megatron_opdv.data.check import Fault, RowCheck, map_rows
from megatron_opdv.data.prompts import PromptBuilder
from megatron_opdv.data.readers import Rows
from megatron_opdv.data.types import IMAGE_MARK, Row, View
from megatron_opdv.data.views import Sample, negative_view, original_view, positive_view
from megatron_opdv.errors import UserError

ROLES = ("student", "positive", "negative")
_TEXT_ONLY = "no image, so both teachers see the same and OPD-V learns nothing there"
_NO_ANSWER = "no answer; opsd, grpo and sft need one"
_CLIPPED = "a box partly outside the image, which is clipped"
_SWAPPED = "a box with its corners swapped; if many are, try --box-format xywh or cxcywh"
_CONTROL = "one of the model's special tokens in the text, which the model reads as that token"


@dataclass(frozen=True)
class ViewChoice:
    positive: str = "zoom"
    negative: str = "mask"
    seed: int = 1234
    step: int = 1

    def build(self, row: Row) -> tuple[View, View, View]:
        sample = Sample(row)
        positive = positive_view(self.positive, sample)
        negative = negative_view(self.negative, sample, positive, self.seed, self.step)
        return original_view(sample), positive, negative


@dataclass
class Survey:
    good: "array[int]" = field(default_factory=lambda: array("Q"))  # the good rows' indices
    notes: dict[str, tuple[int, str]] = field(default_factory=dict)  # how many rows, and the first
    lengths: dict[str, "array[int]"] = field(default_factory=dict)  # prompt tokens, by role
    boxes_seem_per_mille: bool = False

    @property
    def has_images(self) -> bool:
        return self.notes.get(_TEXT_ONLY, (0,))[0] < len(self.good)


@dataclass(frozen=True)
class _Seen:
    index: int
    where: str
    prompts: list[tuple[str, list[Size]]]
    notes: list[str]
    box_reach: tuple[float, int] | None  # the box's largest number, and the image's longer side


def survey(
    rows: Rows,
    choice: ViewChoice,
    on_fault: Callable[[Fault], None],
    *,
    threads: int = 1,
    dump: Path | None = None,
    builder: PromptBuilder | None = None,
    max_prompt_length: int = 8192,
) -> Survey:
    """Faults go to `on_fault` as they are found, in row order."""

    def look(row: Row) -> _Seen:
        sizes = RowCheck(choice.positive)(row).sizes
        views = choice.build(row)
        if dump is not None:
            _dump(views, dump / str(row.index))
        prompts = [(view.text, [image.size for image in view.images]) for view in views]
        reach = (max(row.bbox), max(sizes[0])) if row.bbox and not row.teacher_images else None
        return _Seen(row.index, row.where, prompts, _notes(row, sizes), reach)

    result = Survey()
    special = [] if builder is None else [t for t in builder.tokenizer.all_special_tokens if t != IMAGE_MARK]
    farthest, large_images = 0.0, 0
    for seen in map_rows(look, rows, threads):
        if isinstance(seen, Fault):
            on_fault(seen)
            continue
        try:  # here, not in the threads: they cannot share a tokenizer
            lengths = {} if builder is None else _lengths(seen, builder)
        except UserError as error:
            on_fault(Fault(seen.index, f"{seen.where}: {error}"))
            continue
        for role, length in lengths.items():
            result.lengths.setdefault(role, array("Q")).append(length)
        if over := [role for role, length in lengths.items() if length > max_prompt_length]:
            message = (
                f"{seen.where}: the {over[0]} prompt has {lengths[over[0]]:,} tokens, over "
                f"--max-prompt-length {max_prompt_length}; raise that, or set --max-pixels"
            )
            on_fault(Fault(seen.index, message))
            continue
        result.good.append(seen.index)
        for note in seen.notes + [_CONTROL] * any(token in seen.prompts[0][0] for token in special):
            count, first = result.notes.get(note, (0, seen.where))
            result.notes[note] = count + 1, first
        if seen.box_reach:
            farthest = max(farthest, seen.box_reach[0])
            large_images += seen.box_reach[1] >= 1500
    result.boxes_seem_per_mille = large_images >= 10 and farthest <= 1000
    return result


def _notes(row: Row, sizes: list[Size]) -> list[str]:
    found = {_TEXT_ONLY: not row.images, _NO_ANSWER: row.answer is None}
    if row.bbox and not row.teacher_images:
        x1, y1, x2, y2 = row.bbox
        found[_SWAPPED] = x1 > x2 or y1 > y2
        found[_CLIPPED] = min(row.bbox) < 0 or max(x1, x2) > sizes[0][0] or max(y1, y2) > sizes[0][1]
    return [note for note, holds in found.items() if holds]


def _lengths(seen: _Seen, builder: PromptBuilder) -> dict[str, int]:
    return {role: builder.count_tokens(*prompt) for role, prompt in zip(ROLES, seen.prompts, strict=True)}


def _dump(views: tuple[View, ...], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for old in folder.iterdir():  # from a dump with other flags, they would pass for this one's
        if re.fullmatch(rf"({'|'.join(ROLES)})(_\d+)?\.png", old.name):
            old.unlink()
    for role, view in zip(ROLES, views, strict=True):
        for number, image in enumerate(view.images):
            image.save(folder / (f"{role}_{number}.png" if number else f"{role}.png"), compress_level=1)
