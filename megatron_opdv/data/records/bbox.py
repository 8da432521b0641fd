"""A record's boxes, in pixels. A bad one raises ValueError or RowError.

A record is one row as its file holds it, and `fields` are its filled columns under their known names. A
--box-format is a layout (xyxy, xywh or cxcywh), and perhaps units: "-1" or "-1000" for coordinates from 0 to
that number.
"""

import re
import reprlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import chain, cycle
from typing import Any

from megatron_opdv.data.boxes import padded, to_pixels
from megatron_opdv.data.images import image_size
from megatron_opdv.data.records.columns import BOX_COLUMNS, Fields, field_value
from megatron_opdv.data.types import Box, ImageSource, TextLine

MAX_BOXES = 64
_INNERMOST_BRACKETS = re.compile(r"[\[(]([^\[\]()]*)[\])]")
_AMBIGUOUS_COMMA = re.compile(r"\s*-?[1-9]\d{0,2},\d{3}\s*")  # 1,480 could be 1480 or 1.48


def read_boxes(
    fields: Fields, images: Sequence[ImageSource], box_format: str, padding: float, where: str
) -> list[Box]:
    """Return the record's boxes as corners in pixels; none if it has no box.

    Args:
        fields: The record's columns. Boxes come from `bbox`, or else from columns such as `x1` and `y1`.
        images: The row's images. There may be one box, one for each image, or many on the only image.
        box_format: The value of --box-format.
        padding: The value of --box-padding.
        where: The row's location, for messages.
    """
    value = field_value(fields, "bbox")
    if value is None and _named_coordinates(fields, box_format) is None:
        return []
    if not images:
        raise ValueError("the row has a box but no image; put its path in `images`")
    raw_boxes = [fields] if value is None else _split_into_boxes(value)
    if len(raw_boxes) > MAX_BOXES:
        raise ValueError(f"the row has {len(raw_boxes)} boxes; the limit is {MAX_BOXES}")
    if len(raw_boxes) not in (1, len(images)) and len(images) != 1:
        raise ValueError(
            f"`bbox` has {len(raw_boxes)} boxes, but `images` has {len(images)}; give one for each"
        )
    margin = _read_margin(fields.get("bbox_margin", 0))

    # An image's header is read only if a box needs its size, and then once.
    size_readers = [cache(partial(image_size, image, where)) for image in images]
    boxes = []
    for raw_box, read_size in zip(raw_boxes, cycle(size_readers)):
        numbers, numbers_format = _named_coordinates(raw_box, box_format) or (raw_box, box_format)
        box = to_pixels(_four_numbers(numbers), numbers_format, read_size, where)
        if padding or margin:
            box = padded(box, padding, read_size(), where, margin)
        boxes.append(box)
    return boxes


def read_text_lines(fields: Fields) -> tuple[TextLine, ...]:
    """Return `text_lines`, a list of objects with `text` and a `bbox` in pixels.

    They only suggest crops to the search, so a column of this name with other content gives no lines.
    """
    items = fields.get("text_lines")
    if not isinstance(items, list):
        return ()
    lines = []
    for item in items:
        with suppress(ValueError, TypeError, KeyError):
            lines.append(TextLine(str(item["text"]), _four_numbers(item["bbox"])))
    return tuple(lines)


def _read_margin(value: Any) -> float:
    """Parse `bbox_margin`: the pixels that a crop shows around each box."""
    with suppress(ValueError, TypeError, OverflowError):
        margin = _parse_number(value)
        if margin >= 0:
            return margin
    raise ValueError(f"`bbox_margin` must be a number of pixels from 0 up, not {reprlib.repr(value)}")


def _split_into_boxes(value: Any) -> list[Any]:
    """Return each box in a value of `bbox`, still unparsed. A list of two corners is one box."""
    if isinstance(value, str):
        return _split_text_into_boxes(value)
    if isinstance(value, list) and all(_is_whole_box(item) for item in value):
        return value
    return [value]


def _is_whole_box(item: Any) -> bool:
    """Return whether an item of a list is a box of its own, and not a number or a corner."""
    return isinstance(item, dict) or (isinstance(item, list) and len(item) == 4)


def _split_text_into_boxes(text: str) -> list[str]:
    """Split a cell such as "[1, 2, 3, 4], [5, 6, 7, 8]" into the text of each box."""
    outside_brackets = _INNERMOST_BRACKETS.sub("", text)
    if re.search(r"\w", outside_brackets):  # numbers with no brackets around them are one box
        return [text]
    try:
        _four_numbers(text)  # succeeds for one box, even if each of its corners has brackets
    except ValueError:
        return _INNERMOST_BRACKETS.findall(text) or [text]
    return [text]


def _named_coordinates(value: Any, box_format: str) -> tuple[list[Any], str] | None:
    """Return the four values and the format of a box that is a dict with `x1`, `y1` and so on, or None.

    The names give the layout. `box_format` gives the units, and says whether `x` and `y` are a centre.
    """
    if not isinstance(value, dict):
        return None
    # Of the known sets of four names, take the one that has the most names in common with the dict.
    names = max(BOX_COLUMNS, key=lambda candidate: len(value.keys() & candidate))
    if len(value.keys() & names) < 3:  # two names alone may be the image's width and height
        return None
    given_layout, dash, units = box_format.partition("-")
    layout = BOX_COLUMNS[names]
    if given_layout == "cxcywh" and names[0] == "x":
        layout = "cxcywh"
    coordinates = [value.get(name) for name in names]
    return coordinates, layout + dash + units


def _four_numbers(value: Any) -> Box:
    """Parse one box: a list of four numbers, two corners, or either written as text."""
    items = value
    if isinstance(value, list) and all(isinstance(item, list) for item in value):
        items = list(chain.from_iterable(value))  # [[x1, y1, x2, y2]], or two corners
    elif isinstance(value, str):
        text = re.sub(r"[\[\]()]", " ", value).strip()
        items = re.split(r"\s*[;,]\s*|\s+", text)
        if len(items) != 4:  # try again, reading commas as decimal marks
            items = re.split(r"\s*;\s*|,?\s+", text)
    if isinstance(items, list):
        with suppress(ValueError, TypeError, OverflowError):
            x1, y1, x2, y2 = map(_parse_number, items)
            return x1, y1, x2, y2
    raise ValueError(f"each box of `bbox` must be four numbers like 1480.5, not {reprlib.repr(value)}")


def _parse_number(value: Any) -> float:
    """Parse a finite coordinate, which text may give with a decimal comma.

    Raises:
        ValueError, TypeError or OverflowError: If it is none. The callers give the message.
    """
    if isinstance(value, str):
        if _AMBIGUOUS_COMMA.fullmatch(value):
            raise ValueError
        value = re.sub("[\xa0\u202f]", "", value)  # no-break spaces mark thousands
        value = value.replace(",", ".")
    number = float(value)
    if isinstance(value, bool) or not abs(number) < 1e12:  # written so as to refuse NaN too
        raise ValueError
    return number
