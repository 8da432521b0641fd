"""What every source gives: photos, with their labelled boxes where it has any.

A source is the input of `opdv data make`: annotations, "bare" images (which have none) or PDFs.
"""

import math
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from megatron_opdv.data.boxes import Size
from megatron_opdv.data.types import Box
from megatron_opdv.errors import UserError

MAX_BOXES = 10_000  # of one photo
MAX_LABEL = 1000  # characters
MAX_FRACTION = 1.5  # a box that runs from 0 to 1 may stick out of its image this far
UNREADABLE = "files that cannot be read"


class Remark(NamedTuple):
    """Something that was left out, or that the user should know."""

    reason: str  # one of a few texts, worded to follow a count: "3 images with no box"
    detail: str  # names the file


class Annotation(NamedTuple):
    """One labelled box. Its repr is a part of a source's fingerprint, so its names must not change."""

    box: Box  # x1, y1, x2, y2
    label: str  # empty where the source has no name for its class
    crowd: bool = False  # COCO's `iscrowd`: the box holds many objects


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
        """Raise UserError if the photo has too many boxes, or a label that is too long."""
        if len(self.annotations or ()) > MAX_BOXES:
            raise UserError(f"{self.path} has more than {MAX_BOXES:,} boxes; cut it into tiles")
        if any(len(annotation.label) > MAX_LABEL for annotation in self.annotations or ()):
            raise UserError(f"{self.path} has a label of more than {MAX_LABEL:,} characters; shorten it")

    @property
    def where(self) -> str:
        """The file and the page, as messages name them."""
        return f"{self.path}, page {self.page}" if self.page else str(self.path)


type Entry = Photo | Remark  # what a source gives: a photo, or why something is left out


def image_not_found(name: str, where: str | Path) -> Remark:
    """Return the remark on a missing image, which the annotation at `where` calls `name`."""
    return Remark("images that were not found (--images names their folder)", f"{where}: {name[:200]!r}")


def clean_name(name: str) -> str:
    """Give one spelling to labels and file names that look the same.

    macOS stores an accent as a separate character, and text from a web page has no-break spaces.
    """
    composed = unicodedata.normalize("NFC", name)
    return " ".join(composed.split())


def parse_number(value: object, what: str, where: str | Path) -> float:
    """Return a finite number, from a number or its text. Anything else is a UserError.

    Args:
        what: The value's name in the message, such as "the width".
        where: The file, and the place in it.
    """
    with suppress(ValueError):
        number = float(str(value))
        if math.isfinite(number):
            return number
    shown = "missing" if value is None else repr(str(value)[:40])
    raise UserError(f"{where}: {what} is {shown}; write a number there, such as 12.5")


def stated_size(width: object, height: object, where: str | Path) -> Size | None:
    """Parse the image size that an annotation states.

    Returns:
        None if a side is absent, or is 0, as labelling tools write when they could not read the image.
    """
    size = (
        round(parse_number(width or 0, "the width", where)),
        round(parse_number(height or 0, "the height", where)),
    )
    return size if all(size) else None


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
    upright_width = width * cosine + height * sine
    upright_height = width * sine + height * cosine
    return box_from_centre((x1 + x2) / 2, (y1 + y2) / 2, upright_width, upright_height)


def box_from_centre(x: float, y: float, width: float, height: float) -> Box:
    """Return the corners of the box of that size whose centre is at (x, y)."""
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def looks_like_fractions(box: Box) -> bool:
    """Whether a box that should be in pixels seems to run from 0 to 1."""
    has_decimals = any(value % 1 for value in box)
    return has_decimals and max(map(abs, box)) <= MAX_FRACTION
