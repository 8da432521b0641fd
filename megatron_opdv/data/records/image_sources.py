"""A record's images, as paths or bytes. A bad one raises ValueError.

A record is one row as its file holds it, and `fields` are its filled columns under their known names. The
student is the model in training; the teachers may be shown other images.
"""

import base64
import json
import os
import re
import reprlib
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from megatron_opdv.data.records.columns import IMAGE_COLUMNS, IMAGE_KEYS, Fields, field_value
from megatron_opdv.data.records.question import checked_text
from megatron_opdv.data.types import ImageSource

MAX_IMAGES = 256
_EMBEDDED_PREFIXES = ("data:", "/9j/4", "/9j/2", "iVBORw0KGgo")  # a URL, or bare base64 of a JPEG or PNG
_PRINTED_LIST = re.compile(r"\s*\[.*\]\s*", re.DOTALL)
_QUOTED_TEXT = re.compile(r"'([^']*)'|\"([^\"]*)\"")


def read_images(fields: Fields, chat_images: list[Any], folder: Path) -> tuple[ImageSource, ...]:
    """Return the student's images: those in the chat, or else of `images`, or else of numbered columns.

    Args:
        fields: The record's columns.
        chat_images: The images that the chat's messages hold.
        folder: Where relative paths start.
    """
    value = chat_images or field_value(fields, "images") or _numbered_columns(fields)
    return _parse_images(value, folder)


def read_replacements(fields: Fields, field: str, image_count: int, folder: Path) -> tuple[ImageSource, ...]:
    """Return the images that a teacher is shown in place of the student's.

    Args:
        fields: The record's columns.
        field: "teacher_images" or "negative_images".
        image_count: The number of the student's images. There may be one replacement, one for each image,
            or many for the only image.
        folder: Where relative paths start.
    """
    sources = _parse_images(field_value(fields, field), folder)
    if not sources:
        return sources
    counts_match = image_count == 1 or len(sources) in (1, image_count)
    if image_count == 0 or not counts_match:
        raise ValueError(f"`{field}` has {len(sources)}, but `images` has {image_count}; give one for each")
    return sources


def _numbered_columns(fields: Fields) -> list[Any]:
    """Return the values of the columns image_1, image_2 and so on; none if there is no such column."""
    for names in IMAGE_COLUMNS:
        filled = [name for name in names if name in fields]
        if not filled:
            continue
        if filled != names[: len(filled)]:
            raise ValueError(
                f"`{filled[-1]}` follows an empty image column; number the images from 1, with no gap"
            )
        return [fields[name] for name in filled]
    return []


def _parse_images(value: Any, folder: Path) -> tuple[ImageSource, ...]:
    """Parse None, one image, a list of images, or such a list written as text."""
    if value is None:
        return ()
    if isinstance(value, str) and _PRINTED_LIST.fullmatch(value):
        value = _parse_printed_list(value)
    items = value if isinstance(value, list) else [value]
    if len(items) > MAX_IMAGES:
        raise ValueError(f"the row has {len(items)} images; the limit is {MAX_IMAGES}")
    return tuple(_parse_image(item, folder) for item in items if item is not None)


def _parse_printed_list(text: str) -> Any:
    """Parse a list in a spreadsheet's cell, as JSON or as Python prints it. Other text stays as it is."""
    try:
        return json.loads(text)
    except ValueError:
        quoted = [single or double for single, double in _QUOTED_TEXT.findall(text)]
        return quoted or text


def _parse_image(value: Any, folder: Path) -> ImageSource:
    """Parse one image: bytes, base64, a path, or an object that holds one of those under IMAGE_KEYS."""
    if isinstance(value, bytes):
        return value
    if isinstance(value, dict):
        for key in IMAGE_KEYS:
            if value.get(key):
                return _parse_image(value[key], folder)
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ValueError(f"an image is a path, a data: URL or bytes, not {reprlib.repr(value)}")
    text = value.strip()
    if not text.startswith(_EMBEDDED_PREFIXES):
        return _parse_path(checked_text(text), folder)
    encoded = text.rpartition(",")[2]  # without any "data:image/png;base64," before it
    try:
        return base64.b64decode(encoded)
    except ValueError:
        raise ValueError("an embedded image is not valid base64; write it again") from None


def _parse_path(text: str, folder: Path) -> Path:
    """Parse a path or file:// URL. A relative path starts at `folder`, and may have Windows' backslashes."""
    if text.startswith("file://"):
        text = unquote(text.removeprefix("file://"))
    elif re.match(r"\w+://", text):
        raise ValueError(f"image {text[:200]!r} is a URL, and is not fetched; download it and give its path")
    if "\\" in text and not os.path.lexists(folder / text):
        text = text.replace("\\", "/")
    if text.startswith("~/"):
        return Path.home() / text.removeprefix("~/")
    return folder / text
