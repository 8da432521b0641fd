"""Boxes: from the units that a file uses to the pixels that are cut out."""

import math
from collections.abc import Callable

from megatron_opdv.data.types import Box
from megatron_opdv.errors import RowError

# The values of --box-format: a layout, and optionally units. With -1 or -1000, coordinates run from 0 to
# that number across the image. Otherwise they are pixels.
BOX_FORMATS = (
    "xyxy",
    "xywh",
    "cxcywh",
    "xyxy-1",
    "xywh-1",
    "cxcywh-1",
    "xyxy-1000",
    "xywh-1000",
    "cxcywh-1000",
)
MIN_SIDE = 4  # image processors mistake a side of 1 or 3 pixels for the colour axis
MAX_ASPECT = 200  # Qwen's processor refuses anything thinner

type Size = tuple[int, int]  # width and height in pixels


def to_pixels(box: Box, box_format: str, size: Callable[[], Size], where: str) -> Box:
    """Convert a box, as a file gives it, to x1, y1, x2, y2 in pixels.

    Args:
        box: The file's four numbers.
        box_format: One of BOX_FORMATS.
        size: Returns the image's size. It reads a file, so it is called only for units that need it.
        where: The row's location, for messages.

    Raises:
        RowError: If the numbers do not seem to be in the units of `box_format`.
    """
    layout, _, units = box_format.partition("-")
    corners = _to_corners(box, layout)
    if not units:
        if _is_in_unit_range(box):
            raise RowError(
                f"{where}: bbox {_format(box)} seems to be in 0-1 units; "
                "pass --box-format xyxy-1 for two corners, "
                "xywh-1 for a corner and a size, or cxcywh-1 for a centre and a size, as YOLO has"
            )
        return corners

    scale = int(units)
    too_large = max(box) > 1.5 * scale  # a detector's box can go a little past the image's edge
    too_small = scale > 1 and _is_in_unit_range(box)
    if too_large or too_small:
        raise RowError(f"{where}: bbox {_format(box)} is not in 0-{scale} units; check --box-format")
    x1, y1, x2, y2 = corners
    width, height = size()
    return x1 * width / scale, y1 * height / scale, x2 * width / scale, y2 * height / scale


def crop_box(box: Box, size: Size, where: str) -> tuple[int, int, int, int]:
    """Return the pixels to cut out for a box: left, top, right, bottom.

    The corners are put in order and clipped to the image, and a tiny or thin box is widened.

    Args:
        box: Two opposite corners, in pixels.
        size: The image's size.
        where: The row's location, for messages.

    Raises:
        RowError: If the box is empty, or wholly outside the image.
    """
    x1, x2 = sorted(box[0::2])
    y1, y2 = sorted(box[1::2])
    width, height = size
    if x1 == x2 or y1 == y2:
        raise RowError(
            f"{where}: bbox {_format(box)} is empty; if its last two numbers are a width and a height, "
            "pass --box-format xywh, or cxcywh if the first two are its centre"
        )
    if x2 <= 0 or y2 <= 0 or x1 >= width or y1 >= height:
        raise RowError(
            f"{where}: bbox {_format(box)} is outside the {width} x {height} image; it may be in other units "
            "(--box-format xyxy-1000), or measured before the image was resized or turned upright"
        )
    left = round(max(x1, 0))
    top = round(max(y1, 0))
    right = round(min(x2, width))
    bottom = round(min(y2, height))
    crop_width, crop_height = usable_size((right - left, bottom - top))
    left, right = _widen(left, right, crop_width, width)
    top, bottom = _widen(top, bottom, crop_height, height)
    return left, top, right, bottom


def padded(box: Box, share: float, size: Size, where: str, margin: float = 0) -> Box:
    """Grow a box on every side, within the image.

    Args:
        box: Two opposite corners, in pixels.
        share: What is added to each side, as a share of the box's width or height.
        size: The image's size.
        where: The row's location, for messages.
        margin: Pixels that are added to each side as well.
    """
    left, top, right, bottom = crop_box(box, size, where)
    width, height = size
    pad_x = margin + share * (right - left)
    pad_y = margin + share * (bottom - top)
    return (
        max(left - pad_x, 0),
        max(top - pad_y, 0),
        min(right + pad_x, width),
        min(bottom + pad_y, height),
    )


def usable_size(size: Size) -> Size:
    """Return the smallest size that holds `size` and that every image processor accepts.

    Each side is at least MIN_SIDE, and at least the longer side divided by MAX_ASPECT.
    """
    width, height = size
    min_side = max(MIN_SIDE, math.ceil(max(size) / MAX_ASPECT))
    return max(width, min_side), max(height, min_side)


def _to_corners(box: Box, layout: str) -> Box:
    """Convert a box from its layout (xyxy, xywh or cxcywh) to two corners, in the same units."""
    if layout == "xywh":
        left, top, width, height = box
        return left, top, left + width, top + height
    if layout == "cxcywh":
        x, y, width, height = box
        return x - width / 2, y - height / 2, x + width / 2, y + height / 2
    x1, y1, x2, y2 = box
    return x1, y1, x2, y2


def _widen(low: int, high: int, length: int, limit: int) -> tuple[int, int]:
    """Return an interval of `length` with the centre of [low, high], shifted or cut to fit in [0, limit]."""
    length = min(length, limit)
    centred_start = (low + high - length) // 2
    start = min(max(centred_start, 0), limit - length)
    return start, start + length


def _is_in_unit_range(box: Box) -> bool:
    """Return whether the box's numbers look like 0-1 coordinates."""
    # Detectors' 0-1 boxes can go a little past 1. A box of zeros is empty, whatever its units.
    largest = max(abs(value) for value in box)
    return 0 < largest < 1.5


def _format(box: Box) -> str:
    numbers = ", ".join(f"{value:g}" for value in box)
    return f"[{numbers}]"
