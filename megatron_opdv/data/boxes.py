"""Boxes: from the units that a file uses to the pixels that are cut out."""

import math
from collections.abc import Callable

from megatron_opdv.data.types import Box
from megatron_opdv.errors import RowError

# With -1 or -1000, coordinates run from 0 to that number across the image. Otherwise they are pixels.
BOX_FORMATS = tuple(layout + units for units in ("", "-1", "-1000") for layout in ("xyxy", "xywh", "cxcywh"))
MIN_SIDE = 4  # image processors mistake a side of 1 or 3 pixels for the colour axis
MAX_ASPECT = 200  # Qwen's processor refuses anything thinner

type Size = tuple[int, int]


def to_pixels(box: Box, box_format: str, size: Callable[[], Size], where: str) -> Box:
    """Corners in pixels. `size` is called only for units that need it."""
    layout, _, units = box_format.partition("-")
    x1, y1, x2, y2 = box
    if layout == "xywh":
        x2, y2 = x1 + x2, y1 + y2
    if layout == "cxcywh":
        x1, y1, x2, y2 = x1 - x2 / 2, y1 - y2 / 2, x1 + x2 / 2, y1 + y2 / 2
    if not units:
        if _is_fraction(box):
            raise RowError(
                f"{where}: bbox {_show(box)} seems to be in 0-1 units; "
                "pass --box-format xyxy-1 for two corners, "
                "xywh-1 for a corner and a size, or cxcywh-1 for a centre and a size, as YOLO has"
            )
        return x1, y1, x2, y2
    edge = int(units)
    if max(box) > 1.5 * edge or (edge > 1 and _is_fraction(box)):
        raise RowError(f"{where}: bbox {_show(box)} is not in 0-{edge} units; check --box-format")
    width, height = size()
    return x1 * width / edge, y1 * height / edge, x2 * width / edge, y2 * height / edge


def crop_box(box: Box, size: Size, where: str) -> tuple[int, int, int, int]:
    """The pixels to cut: corners in order, clipped to the image, widened if tiny or thin."""
    (x1, x2), (y1, y2) = sorted(box[0::2]), sorted(box[1::2])
    width, height = size
    if x1 == x2 or y1 == y2:
        raise RowError(
            f"{where}: bbox {_show(box)} is empty; if its last two numbers are a width and a height, "
            "pass --box-format xywh, or cxcywh if the first two are its centre"
        )
    if x2 <= 0 or y2 <= 0 or x1 >= width or y1 >= height:
        raise RowError(
            f"{where}: bbox {_show(box)} is outside the {width} x {height} image; it may be in other units "
            "(--box-format xyxy-1000), or measured before the image was resized or turned upright"
        )
    left, top = round(max(x1, 0)), round(max(y1, 0))
    right, bottom = round(min(x2, width)), round(min(y2, height))
    wide, tall = usable_size((right - left, bottom - top))
    (left, right), (top, bottom) = _widen(left, right, wide, width), _widen(top, bottom, tall, height)
    return left, top, right, bottom


def padded(box: Box, share: float, size: Size, where: str, margin: float = 0) -> Box:
    """Grow each side by `margin` pixels and a share of the box's width or height, within the image."""
    left, top, right, bottom = crop_box(box, size, where)
    x = margin + share * (right - left)
    y = margin + share * (bottom - top)
    return max(left - x, 0), max(top - y, 0), min(right + x, size[0]), min(bottom + y, size[1])


def usable_size(size: Size) -> Size:
    """The smallest size that holds `size` and that every image processor accepts."""
    least = max(MIN_SIDE, math.ceil(max(size) / MAX_ASPECT))
    return max(size[0], least), max(size[1], least)


def _widen(low: int, high: int, length: int, limit: int) -> tuple[int, int]:
    length = min(length, limit)
    start = min(max((low + high - length) // 2, 0), limit - length)
    return start, start + length


def _is_fraction(box: Box) -> bool:
    # Detectors' 0-1 boxes can go a little past 1. A box of zeros is empty, whatever its units.
    return 0 < max(map(abs, box)) < 1.5


def _show(box: Box) -> str:
    return "[" + ", ".join(f"{value:g}" for value in box) + "]"
