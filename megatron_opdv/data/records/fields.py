"""Builds a Row from one record, accepting the many names and shapes that users' files have."""

import base64
import json
import math
import os
import re
import reprlib
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from megatron_opdv.data.boxes import to_pixels
from megatron_opdv.data.images import image_size
from megatron_opdv.data.records.chat import read_chat
from megatron_opdv.data.records.columns import (
    BOX_COLUMNS,
    IMAGE_COLUMNS,
    IMAGE_KEYS,
    NAMES,
    NESTED_ANSWERS,
    OTHER_MEDIA,
    Columns,
)
from megatron_opdv.data.records.question import (
    checked_text,
    marked,
    read_options,
    refuse_placeholders,
    with_options,
)
from megatron_opdv.data.types import Box, ImageSource, Row
from megatron_opdv.errors import RowError

MAX_IMAGES = 256


def make_row(record: object, index: int, where: str, folder: Path, box_format: str, columns: Columns) -> Row:
    """Relative image paths start at `folder`."""
    if not isinstance(record, dict):
        raise RowError(f"{where}: a row is an object with `problem` and `images`, not {reprlib.repr(record)}")
    images = None
    try:
        fields = _known_fields(record, columns)
        problem, inline_images, reply = _problem(fields, record)
        images = _images(inline_images or _first(fields, "images") or _numbered_images(fields), folder)
        if not images and (media := next((name for name in OTHER_MEDIA if name in fields), None)):
            raise ValueError(f"`{media}` is not supported, only images are; remove the row, or give a frame")
        options = read_options(_first(fields, "options"), fields)
        problem, answer = (
            marked(with_options(checked_text(problem), options), len(images)),
            _answer(fields, reply),
        )
        refuse_placeholders(f"{problem}\n{answer}")
        if (
            options
            and answer
            and answer.isdecimal()
            and not any(answer in re.findall(r"\d+", each) for each in options)
        ):
            raise ValueError(
                f"the answer {answer} is no option, and may count from 0 or from 1; write its letter"
            )
        crops = _stand_ins(fields, "teacher_images", len(images), folder)
        return Row(
            index=index,
            where=where,
            problem=problem,
            images=images,
            bbox=_bbox(fields, images, bool(crops), box_format, where),
            teacher_images=crops,
            negative_images=_stand_ins(fields, "negative_images", len(images), folder),
            answer=answer,
        )
    except ValueError as error:
        hint = columns.image_hint(record) if images == () and "`images`" in str(error) else None
        raise RowError(f"{where}: {error}" + f", or {hint}" * bool(hint)) from None
    except RecursionError:
        raise RowError(f"{where}: a field is nested too deeply; flatten it") from None


def _known_fields(record: dict[str, Any], columns: Columns) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in record.items():
        name = columns.meaning(key)
        if name and not _is_blank(value) and fields.setdefault(name, value) != value:
            raise ValueError(f"`{name}` is given twice; keep one")
    return fields


def _numbered_images(fields: dict[str, Any]) -> list[Any]:
    names = next((names for names in IMAGE_COLUMNS if fields.keys() & names), [])
    filled = [name for name in names if name in fields]
    if filled != names[: len(filled)]:
        raise ValueError(
            f"`{filled[-1]}` follows an empty image column; number the images from 1, with no gap"
        )
    return [fields[name] for name in filled]


def _is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def _first(fields: dict[str, Any], field: str) -> Any:
    return next((fields[name] for name in NAMES[field] if name in fields), None)


def _problem(fields: dict[str, Any], record: Any) -> tuple[str, list[Any], str | None]:
    value = _first(fields, "problem")
    if value is None:
        found = reprlib.Repr(maxlist=12).repr(list(record))
        if any(isinstance(item, list) and item and isinstance(item[0], dict) for item in record.values()):
            found += "; if the rows are a list inside this object, save that list alone"
        raise ValueError(
            "the question is missing or empty; put it in `problem`, "
            f"or name its column with --column problem=NAME (the row has {found})"
        )
    if isinstance(value, str) and "problem" not in fields and re.match(r"\s*\[\s*\{\s*\"", value):
        value = _from_json(value)  # a chat that a spreadsheet or a parquet writer turned into text
    if isinstance(value, list):
        return read_chat(value)
    if not isinstance(value, str):
        raise ValueError(f"the question must be text or a list of messages, not {reprlib.repr(value)}")
    return value, [], None


def _from_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise ValueError(f"{reprlib.repr(text)} is not valid JSON ({error}); correct it") from None


def _stand_ins(fields: dict[str, Any], field: str, images: int, folder: Path) -> tuple[ImageSource, ...]:
    sources = _images(_first(fields, field), folder)
    if sources and (images == 0 or (len(sources) not in (1, images) and images != 1)):
        raise ValueError(f"`{field}` has {len(sources)}, but `images` has {images}; give one for each")
    return sources


def _images(value: Any, folder: Path) -> tuple[ImageSource, ...]:
    if isinstance(value, str) and re.fullmatch(r"\s*\[.*\]\s*", value, re.DOTALL):
        # A list in a spreadsheet's cell, as JSON or as Python prints it.
        quoted = [single or double for single, double in re.findall(r"'([^']*)'|\"([^\"]*)\"", value)]
        try:
            value = json.loads(value)
        except ValueError:
            value = quoted or value
    values = [] if value is None else value if isinstance(value, list) else [value]
    if len(values) > MAX_IMAGES:
        raise ValueError(f"the row has {len(values)} images; the limit is {MAX_IMAGES}")
    return tuple(_source(item, folder) for item in values if item is not None)


def _source(value: Any, folder: Path) -> ImageSource:
    if isinstance(value, bytes):
        return value
    if isinstance(value, dict):
        for key in IMAGE_KEYS:
            if value.get(key):
                return _source(value[key], folder)
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ValueError(f"an image is a path, a data: URL or bytes, not {reprlib.repr(value)}")
    text = value.strip()
    if text.startswith(("data:", "/9j/4", "/9j/2", "iVBORw0KGgo")):  # bare base64 of a JPEG or PNG too
        try:
            return base64.b64decode(text.rpartition(",")[2])
        except ValueError:
            raise ValueError("an embedded image is not valid base64; write it again") from None
    text = checked_text(text)
    if text.startswith("file://"):
        text = unquote(text.removeprefix("file://"))
    elif re.match(r"\w+://", text):
        raise ValueError(f"image {text[:200]!r} is a URL, and is not fetched; download it and give its path")
    if "\\" in text and not os.path.lexists(folder / text):
        text = text.replace("\\", "/")
    return Path.home() / text[2:] if text.startswith("~/") else folder / text


def _bbox(
    fields: dict[str, Any], images: tuple[ImageSource, ...], has_crops: bool, box_format: str, where: str
) -> Box | None:
    value = _first(fields, "bbox")
    parts = fields if value is None else value
    if isinstance(parts, dict):
        value = None if parts is fields else value
        names = max(BOX_COLUMNS, key=lambda names: len(parts.keys() & names))
        if len(parts.keys() & names) >= 3:  # two names alone may be the image's width and height
            # The names give the layout; --box-format gives the units, and says if x and y are a centre.
            layout, dash, units = box_format.partition("-")
            layout = layout if (layout, names[0]) == ("cxcywh", "x") else BOX_COLUMNS[names]
            value, box_format = [parts.get(name) for name in names], layout + dash + units
    if value is None:
        return None
    if not images:
        raise ValueError("the row has a box but no image; put its path in `images`")
    try:
        return to_pixels(_four_numbers(value), box_format, lambda: image_size(images[0], where), where)
    except (ValueError, RowError):
        if has_crops:  # `teacher_images` are used instead, so a bad box does no harm
            return None
        raise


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
    raise ValueError(f"bbox must be one box of four numbers like 1480.5, not {reprlib.repr(value)}")


def _number(value: Any) -> float:
    if isinstance(value, str):
        if re.fullmatch(r"\s*-?[1-9]\d{0,2},\d{3}\s*", value):  # 1,480 could be 1480 or 1.48
            raise ValueError
        value = re.sub("[\xa0\u202f]", "", value).replace(",", ".")
    number = float(value)
    if isinstance(value, bool) or not abs(number) < 1e12:
        raise ValueError
    return number


def _answer(fields: dict[str, Any], reply: str | None) -> str | None:
    nested = [fields[a].get(b) for a, b in NESTED_ANSWERS.items() if isinstance(fields.get(a), dict)]
    value = next((item for item in (_first(fields, "answer"), *nested, reply) if not _is_blank(item)), None)
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"`answer` must be one text or number, not {reprlib.repr(value)}")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return None if _is_blank(value) else checked_text(str(value))
