"""Finds the images that a user names for `opdv predict`, and draws a box on them."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from megatron_opdv.data.boxes import crop_box
from megatron_opdv.data.images import image_size, load_image
from megatron_opdv.data.types import Box
from megatron_opdv.errors import UserError
from megatron_opdv.labelling.formats.files import is_image
from megatron_opdv.labelling.formats.pdf import page_count, render_page
from megatron_opdv.labelling.marks import draw_line, frame_around
from megatron_opdv.storage import Record

type ImagePath = str | os.PathLike[str]


class Picture(NamedTuple):
    """An image file, or a page of a PDF.

    Attributes:
        origin: Its `image`, as the user named it, and for a PDF its `page`, from 1.
        load: Decodes it as upright RGB.
    """

    origin: Record
    load: Callable[[], Image.Image]

    @property
    def where(self) -> str:
        """Its name in messages."""
        if "page" in self.origin:
            return f"{self.origin['image']}, page {self.origin['page']}"
        return str(self.origin["image"])


def find_pictures(names: Iterable[ImagePath]) -> list[Picture]:
    """Return the pictures of image files, PDFs and folders of those, in order. Only headers are read.

    Raises:
        UserError: If a file is missing or is no image, or if there is no picture.
    """
    pictures = []
    for name in names:
        if not isinstance(name, str | os.PathLike):
            raise UserError(
                f"an image must be given by its path, not as {type(name).__name__}. Save it first."
            )
        for file_name in _files_of(os.fspath(name)):
            pictures += _pictures_in(file_name)
    if not pictures:
        raise UserError("name at least one image, PDF or folder of them.")
    return pictures


def parse_box(box: str | Sequence[float]) -> Box:
    """Return --box as four numbers. It may be the text "X1,Y1,X2,Y2".

    Raises UserError unless they are finite, with X1 < X2 and Y1 < Y2.
    """
    mistake = UserError(f"--box must be X1,Y1,X2,Y2 in pixels, with X1 < X2 and Y1 < Y2; not {box!r}.")
    try:
        x1, y1, x2, y2 = map(float, box.split(",") if isinstance(box, str) else box)
    except (TypeError, ValueError):
        raise mistake from None
    if not (math.isfinite(x1 + y1 + x2 + y2) and x1 < x2 and y1 < y2):
        raise mistake
    return x1, y1, x2, y2


def with_red_box(image: Image.Image, box: Box, where: str) -> Image.Image:
    """Return a copy of the image with a red line around `box`, as `opdv data make` draws it.

    Raises:
        RowError: If the box lies outside the image, which `where` names.
    """
    marked = image.copy()
    draw_line(marked, frame_around(image, crop_box(box, image.size, where)))
    return marked


def _files_of(name: str) -> list[str]:
    """Return the name itself or, for a folder, those of the images and PDFs in it and below it.

    Hidden files and folders are skipped. Raises UserError if a folder has no image or PDF.
    """
    folder = Path(name).expanduser()
    if not folder.is_dir():
        return [name]
    names = []
    for path in sorted(folder.rglob("*")):
        is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if path.is_file() and not is_hidden and (is_image(path) or _is_pdf(path)):
            names.append(str(path))
    if not names:
        raise UserError(f"{name} holds no image or PDF.")
    return names


def _pictures_in(name: str) -> list[Picture]:
    """Return the one picture of an image file, or one for each page of a PDF. No pixels are decoded yet."""
    path = Path(name).expanduser()
    if not _is_pdf(path):
        image_size(path)  # raises if the file is missing or is no image
        return [Picture({"image": name}, partial(load_image, path))]
    pages = range(1, page_count(path) + 1)
    return [Picture({"image": name, "page": page}, partial(render_page, path, page)) for page in pages]


def _is_pdf(path: Path) -> bool:
    return path.suffix.lower() == ".pdf"
