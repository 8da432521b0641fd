"""What every source gives: photos, with their labelled boxes where it has any."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from megatron_opdv.data.boxes import Size
from megatron_opdv.data.types import Box
from megatron_opdv.errors import UserError

MAX_BOXES = 10_000  # of one photo
MAX_LABEL = 1000  # characters
UNREADABLE = "files that cannot be read"


class Remark(NamedTuple):
    """Something that was left out, or that the user should know."""

    reason: str  # one of a few, so that they can be counted; it follows the count
    detail: str  # names the file


class Annotation(NamedTuple):
    box: Box  # x1, y1, x2, y2
    label: str  # empty where the source has no name for its class
    crowd: bool = False


@dataclass(frozen=True)
class Photo:
    """An image file, or one page of a PDF."""

    path: Path
    annotations: tuple[Annotation, ...] | None = None  # None for a bare image
    size: Size | None = None  # as its annotation states it
    fractions: bool = False  # whether its boxes run from 0 to 1
    page: int | None = None  # from 1
    split: str | None = None  # "train", "validation" or "test", where the source says
    listed_as: str = ""  # what its annotation calls it
    guessed: bool = False  # whether `path` is only the nearest match for that name

    def __post_init__(self) -> None:
        if len(self.annotations or ()) > MAX_BOXES:
            raise UserError(f"{self.path} has more than {MAX_BOXES:,} boxes; cut it into tiles")
        if any(len(annotation.label) > MAX_LABEL for annotation in self.annotations or ()):
            raise UserError(f"{self.path} has a label of more than {MAX_LABEL:,} characters; shorten it")

    @property
    def where(self) -> str:
        return f"{self.path}, page {self.page}" if self.page else str(self.path)


def missing(name: str, where: str | Path) -> Remark:
    return Remark("images that were not found (--images names their folder)", f"{where}: {name[:200]!r}")


def number(value: object, what: str, where: str | Path) -> float:
    """A finite number, from a number or its text."""
    try:
        if math.isfinite(found := float(str(value))):
            return found
    except ValueError:
        pass
    shown = "missing" if value is None else repr(str(value)[:40])
    raise UserError(f"{where}: {what} is {shown}; write a number there, such as 12.5")


def stated_size(width: object, height: object, where: str | Path) -> Size | None:
    """None where it is left out, or is 0, as labelling tools write when they could not read it."""
    wide = round(number(width or 0, "the width", where))
    tall = round(number(height or 0, "the height", where))
    return (wide, tall) if wide and tall else None


def box_around(xs: Sequence[float], ys: Sequence[float]) -> Box:
    """Return the upright box around the points of an outline."""
    return min(xs), min(ys), max(xs), max(ys)


def box_around_rotated(box: Box, degrees: float) -> Box:
    """Return the upright box around `box` once it is rotated about its centre, as CVAT stores one."""
    if not degrees:
        return box
    x1, y1, x2, y2 = box
    width = abs(x2 - x1)
    height = abs(y2 - y1)
    cosine = abs(math.cos(math.radians(degrees)))
    sine = abs(math.sin(math.radians(degrees)))
    return box_from_centre(
        (x1 + x2) / 2, (y1 + y2) / 2, width * cosine + height * sine, width * sine + height * cosine
    )


def box_from_centre(x: float, y: float, width: float, height: float) -> Box:
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def looks_like_fractions(box: Box) -> bool:
    """Whether a box that should be in pixels seems to run from 0 to 1."""
    return max(map(abs, box)) <= 1.5 and any(value % 1 for value in box)
