"""What flows through the data path: a row becomes views, and a view becomes a prompt."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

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


@dataclass(frozen=True)
class ImageLimits:
    """Flags that override the model's own processor settings; the defaults change nothing."""

    max_pixels: int | None = None
    min_pixels: int | None = None
    splitting: bool = True  # False stops SmolVLM from cutting an image into tiles

    @staticmethod
    def of(settings: Mapping[str, Any]) -> ImageLimits:
        """From a run's stored settings."""
        return ImageLimits(
            settings.get("max_pixels"), settings.get("min_pixels"), not settings.get("no_image_splitting")
        )
