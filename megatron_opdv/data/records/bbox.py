"""A record's boxes, in pixels. A bad one raises ValueError or RowError."""

import re
import reprlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import cycle
from typing import Any

from megatron_opdv.data.boxes import padded, to_pixels
from megatron_opdv.data.images import image_size
from megatron_opdv.data.records.columns import BOX_COLUMNS, first_of
from megatron_opdv.data.types import Box, ImageSource

MAX_BOXES = 64
_INNERMOST = re.compile(r"[\[(]([^\[\]()]*)[\])]")


def read_boxes(
    fields: dict[str, Any], images: Sequence[ImageSource], box_format: str, padding: float, where: str
) -> list[Box]:
    value = first_of(fields, "bbox")
    if value is None and _named(fields, box_format) is None:
        return []
    if not images:
        raise ValueError("the row has a box but no image; put its path in `images`")
    values = [fields] if value is None else _listed(value)
    if len(values) > MAX_BOXES:
        raise ValueError(f"the row has {len(values)} boxes; the limit is {MAX_BOXES}")
    if len(values) not in (1, len(images)) and len(images) != 1:
        raise ValueError(f"`bbox` has {len(values)} boxes, but `images` has {len(images)}; give one for each")
    margin = _margin(fields.get("bbox_margin", 0))
    boxes, sizes = [], [cache(partial(image_size, image, where)) for image in images]
    for each, size in zip(values, cycle(sizes)):
        numbers, layout = _named(each, box_format) or (each, box_format)
        box = to_pixels(_four_numbers(numbers), layout, size, where)
        if padding or margin:
            box = padded(box, padding, size(), where, margin)
        boxes.append(box)
    return boxes


def _margin(value: Any) -> float:
    """Return `bbox_margin`: the pixels that a crop shows around each box."""
    with suppress(ValueError, TypeError, OverflowError):
        if (margin := _number(value)) >= 0:
            return margin
    raise ValueError(f"`bbox_margin` must be a number of pixels from 0 up, not {reprlib.repr(value)}")


def _listed(value: Any) -> list[Any]:
    """Its boxes. A list of two corners is one."""
    if isinstance(value, str) and not re.search(r"\w", _INNERMOST.sub("", value)):
        with suppress(ValueError):
            _four_numbers(value)
            return [value]
        return _INNERMOST.findall(value) or [value]
    if isinstance(value, list) and all(
        isinstance(each, dict) or (isinstance(each, list) and len(each) == 4) for each in value
    ):
        return value
    return [value]


def _named(parts: Any, box_format: str) -> tuple[list[Any], str] | None:
    """The numbers and the format of a box given as `x1`, `y1` and so on."""
    if not isinstance(parts, dict):
        return None
    names = max(BOX_COLUMNS, key=lambda names: len(parts.keys() & names))
    if len(parts.keys() & names) < 3:  # two names alone may be the image's width and height
        return None
    # The names give the layout; --box-format gives the units, and says if x and y are a centre.
    layout, dash, units = box_format.partition("-")
    layout = layout if (layout, names[0]) == ("cxcywh", "x") else BOX_COLUMNS[names]
    return [parts.get(name) for name in names], layout + dash + units


def _four_numbers(value: Any) -> Box:
    parts = value
    if isinstance(value, list) and all(isinstance(item, list) for item in value):
        parts = [number for item in value for number in item]  # [[x1, y1, x2, y2]], or two corners
    elif isinstance(value, str):
        text = re.sub(r"[\[\]()]", " ", value).strip()
        parts = re.split(r"\s*[;,]\s*|\s+", text)
        if len(parts) != 4:  # try again, reading commas as decimal marks
            parts = re.split(r"\s*;\s*|,?\s+", text)
    try:
        if isinstance(parts, list):
            x1, y1, x2, y2 = map(_number, parts)
            return x1, y1, x2, y2
    except (ValueError, TypeError, OverflowError):
        pass
    raise ValueError(f"each box of `bbox` must be four numbers like 1480.5, not {reprlib.repr(value)}")


def _number(value: Any) -> float:
    if isinstance(value, str):
        if re.fullmatch(r"\s*-?[1-9]\d{0,2},\d{3}\s*", value):  # 1,480 could be 1480 or 1.48
            raise ValueError
        value = re.sub("[\xa0\u202f]", "", value).replace(",", ".")
    number = float(value)
    if isinstance(value, bool) or not abs(number) < 1e12:
        raise ValueError
    return number
