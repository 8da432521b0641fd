"""What flows through the data path: a row becomes views, and a view becomes a prompt."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

IMAGE_MARK = "<image>"

type ImageSource = Path | bytes
type Box = tuple[float, float, float, float]


class JsonNumber(str):
    """A JSON file's decimal number, kept as it was written: the answer 3.10 must not become 3.1."""


class Turn(NamedTuple):
    role: str  # system, user or assistant
    text: str


@dataclass(frozen=True)
class Row:
    """One record of a data file, with no image decoded."""

    index: int  # from 0
    where: str  # as messages name it: "train.jsonl, line 8"
    problem: str  # with `context`, it holds one IMAGE_MARK for each image
    images: tuple[ImageSource, ...] = ()
    bbox: Box | None = None  # x1, y1, x2, y2 in pixels of the first image, upright
    teacher_images: tuple[ImageSource, ...] = ()
    negative_images: tuple[ImageSource, ...] = ()
    answer: str | None = None
    context: tuple[Turn, ...] = ()  # the chat before the question
    more_boxes: tuple[Box, ...] = ()  # on the only image, or one for each further image
    more_answers: tuple[str, ...] = ()  # as right as `answer`
    category: str | None = None
    source: str | None = None  # the photo or page that its image was made from
    source_key: str | None = None  # equal in all rows that were made from one photo, or from copies of it

    @property
    def boxes(self) -> tuple[Box, ...]:
        return (self.bbox, *self.more_boxes) if self.bbox else ()

    @property
    def answers(self) -> tuple[str, ...]:
        return () if self.answer is None else (self.answer, *self.more_answers)

    def view(self, images: tuple[Image, ...] = ()) -> View:
        return View(self.problem, images, context=self.context)


class RowSource(Protocol):
    """Rows by index, each parsed when it is asked for. Threads may share one."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Row:
        """Raises RowError if this row is bad; the other rows stay readable."""


@dataclass(frozen=True)
class View:
    """What a model is shown: text with one IMAGE_MARK for each upright RGB image."""

    text: str
    images: tuple[Image, ...] = ()
    drop_fraction: float = 0.0  # share of the visual tokens left out after encoding
    drop_seed: int = 0
    context: tuple[Turn, ...] = ()  # may hold some of the marks. A view without one gets its row's

    @property
    def turns(self) -> tuple[Turn, ...]:
        return *self.context, Turn("user", self.text)

    @property
    def marks(self) -> int:
        return sum(turn.text.count(IMAGE_MARK) for turn in self.turns)

    def with_marks(self, count: int, first_only: bool = False) -> View:
        """With `count` marks in place of each, or of the first."""
        turns, left = [], 1 if first_only else -1
        for role, text in self.turns:
            turns.append(Turn(role, text.replace(IMAGE_MARK, IMAGE_MARK * count, left)))
            left = 0 if first_only and IMAGE_MARK in text else left
        return replace(self, text=turns[-1].text, context=tuple(turns[:-1]))

    def with_context(self, context: tuple[Turn, ...]) -> View:
        return self if self.context else replace(self, context=context)


@dataclass(frozen=True, eq=False)
class Prompt:
    """A view after the model's chat template and processor."""

    view: View
    token_ids: Tensor  # [length], image placeholders expanded
    pixels: dict[str, Tensor]  # the processor's image outputs; empty without images
