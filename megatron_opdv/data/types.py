"""What flows through the data path: a row becomes views, and a view becomes a prompt."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

IMAGE_MARK = "<image>"

type ImageSource = Path | bytes
type Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class Row:
    """One record of a data file, with no image decoded."""

    index: int  # from 0
    where: str  # as messages name it: "train.jsonl, line 8"
    problem: str  # holds one IMAGE_MARK for each image
    images: tuple[ImageSource, ...] = ()
    bbox: Box | None = None  # x1, y1, x2, y2 in pixels of the first image, upright
    teacher_images: tuple[ImageSource, ...] = ()
    negative_images: tuple[ImageSource, ...] = ()
    answer: str | None = None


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


@dataclass(frozen=True, eq=False)
class Prompt:
    """A view after the model's chat template and processor."""

    view: View
    token_ids: Tensor  # [length], image placeholders expanded
    pixels: dict[str, Tensor]  # the processor's image outputs; empty without images
