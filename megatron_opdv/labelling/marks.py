"""The red box that shows the student where to look."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from megatron_opdv.data.boxes import Size
from megatron_opdv.data.types import Box
from megatron_opdv.labelling.blobs import blobs

_MIN_SIDE = 12  # of a red box that someone has drawn


def line_width(size: Size) -> int:
    """Still two pixels once a model has scaled the image down to 512."""
    return max(3, round(max(size) / 256))


def grown(box: Box, margin: int, size: Size) -> tuple[int, int, int, int]:
    x1, y1, x2, y2 = map(round, box)
    return max(x1 - margin, 0), max(y1 - margin, 0), min(x2 + margin, size[0]), min(y2 + margin, size[1])


def save_marked(image: Image.Image, box: Box | None, path: Path) -> None:
    """The line runs outside the box, and so hides none of it, except along the image's border."""
    if box:
        width = line_width(image.size)
        left, top, right, bottom = outer = grown(box, width, image.size)
        covered = image.crop(outer)  # put back below, which is cheaper than a copy of the whole photo
        ImageDraw.Draw(image).rectangle((left, top, right - 1, bottom - 1), outline="red", width=width)
    # JPEG's usual halving of the colours would smear a thin red line.
    image.save(path, quality=92, subsampling=0, compress_level=1)
    if box:
        image.paste(covered, outer)


def drawn_boxes(image: Image.Image) -> list[Box]:
    """The red boxes that the image has already, with their lines."""
    red, green, blue = map(np.asarray, image.split())
    mask = red.astype(np.int16) - np.maximum(green, blue) > 120
    boxes, found = blobs(mask), []
    for x1, y1, x2, y2 in boxes[(boxes[:, 2:] - boxes[:, :2]).min(1) >= _MIN_SIDE].tolist():
        patch = mask[y1:y2, x1:x2]
        sides = patch[:3], patch[-3:], patch.T[:3], patch.T[-3:]
        middle = patch[len(patch) // 3 : -len(patch) // 3, len(patch.T) // 3 : -len(patch.T) // 3]
        if all(side.any(0).mean() > 0.95 for side in sides) and middle.mean() < 0.1:
            found.append((x1, y1, x2, y2))
    return found
