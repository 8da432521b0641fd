"""Builds a Row from one record, accepting the many names and shapes that users' files have."""

import base64
import json
import os
import re
import reprlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from megatron_opdv.data.dialect import Dialect
from megatron_opdv.data.records.answers import read_answers
from megatron_opdv.data.records.bbox import read_boxes
from megatron_opdv.data.records.chat import (
    Chat,
    is_printed_chat,
    marked_turns,
    parse_printed_chat,
    pasted,
    read_chat,
    read_completion,
    read_instruction,
    with_system,
)
from megatron_opdv.data.records.columns import (
    IMAGE_COLUMNS,
    IMAGE_KEYS,
    OTHER_MEDIA,
    Columns,
    first_of,
    is_blank,
)
from megatron_opdv.data.records.question import checked_text, read_options, refuse_placeholders, with_options
from megatron_opdv.data.types import IMAGE_MARK, Box, ImageSource, Row, Turn
from megatron_opdv.errors import RowError

MAX_IMAGES = 256
_FILE_NAME = re.compile(r"(?i)\.(jpe?g|jfif|png|webp|gif|bmp|tiff?|p[pg]m|jp2|avif|hei[cf]|pdf)$")


@dataclass(frozen=True)
class Reading:
    """How a file's records are understood."""

    folder: Path  # where relative image paths start
    columns: Columns
    box_format: str | None  # None leaves the boxes unread
    box_padding: float
    dialect: Dialect


def make_row(record: object, index: int, where: str, reading: Reading) -> Row:
    if not isinstance(record, dict):
        raise RowError(f"{where}: a row is an object with `problem` and `images`, not {reprlib.repr(record)}")
    images, folder = None, reading.folder
    try:
        fields = _known_fields(record, reading.columns)
        chat = _chat(fields, record)
        images = _images(chat.images or first_of(fields, "images") or _numbered_images(fields), folder)
        if not images and (media := next((name for name in OTHER_MEDIA if name in fields), None)):
            raise ValueError(f"`{media}` is not supported, only images are; remove the row, or give a frame")
        options = read_options(first_of(fields, "options"), fields)
        turns = with_system(chat.turns, first_of(fields, "system"))
        # Chat templates take no image in a system turn.
        if reading.dialect.pastes_system_message or IMAGE_MARK in turns[0].text:
            turns = pasted(turns)
        question = Turn("user", with_options(checked_text(turns[-1].text), options))
        turns = marked_turns([*turns[:-1], question], len(images))
        answers = read_answers(fields, chat.reply)
        if not answers and "completion" in fields:
            answers = read_answers({}, read_completion(fields["completion"]))
        refuse_placeholders("\n".join([*(turn.text for turn in turns), *answers]))
        _refuse_indices(answers, options)
        crops = _stand_ins(fields, "teacher_images", len(images), folder)
        boxes = _boxes(fields, images, bool(crops), reading, where)
        has_multiple = len(turns) > 1 or len(answers) > 1 or (len(boxes) > 1 and not crops)
        if has_multiple and reading.dialect.multiple_values_error:
            raise ValueError(reading.dialect.multiple_values_error)
        return Row(
            index=index,
            where=where,
            problem=turns[-1].text,
            images=images,
            bbox=boxes[0] if boxes else None,
            teacher_images=crops,
            negative_images=_stand_ins(fields, "negative_images", len(images), folder),
            answer=answers[0] if answers else None,
            context=tuple(turns[:-1]),
            more_boxes=tuple(boxes[1:]),
            more_answers=tuple(answers[1:]),
            category=_label(fields, "category"),
            source=_source_file(fields),
            source_key=_label(fields, "source_key"),
        )
    except ValueError as error:
        hint = reading.columns.image_hint(record) if images == () and "`images`" in str(error) else None
        raise RowError(f"{where}: {error}" + f", or {hint}" * bool(hint)) from None
    except RecursionError:
        raise RowError(f"{where}: a field is nested too deeply; flatten it") from None


def _refuse_indices(answers: list[str], options: list[str]) -> None:
    for answer in answers if options else ():
        if answer.isdecimal() and not any(answer in re.findall(r"\d+", each) for each in options):
            raise ValueError(
                f"the answer {answer} is no option, and may count from 0 or from 1; write its letter"
            )


def _label(fields: dict[str, Any], name: str) -> str | None:
    """No training depends on it, so one of another shape is passed over."""
    value = fields.get(name)
    return (
        str(value).encode(errors="replace").decode().strip() if isinstance(value, str | int | float) else None
    )


def _source_file(fields: dict[str, Any]) -> str | None:
    """`source`, if it is a file's name. Often it names a whole data set instead."""
    source = _label(fields, "source")
    return source if source and _FILE_NAME.search(source) else None


def _boxes(
    fields: dict[str, Any], images: tuple[ImageSource, ...], has_crops: bool, reading: Reading, where: str
) -> list[Box]:
    try:
        return (
            read_boxes(fields, images, reading.box_format, reading.box_padding, where)
            if reading.box_format
            else []
        )
    except (ValueError, RowError):
        if has_crops:  # `teacher_images` are used instead, so a bad box does no harm
            return []
        raise


def _known_fields(record: dict[str, Any], columns: Columns) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in record.items():
        name = columns.meaning(key)
        if name and not is_blank(value) and fields.setdefault(name, value) != value:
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


def _chat(fields: dict[str, Any], record: Any) -> Chat:
    value = first_of(fields, "problem")
    if value is None:
        found = reprlib.Repr(maxlist=12).repr(list(record))
        if any(isinstance(item, list) and item and isinstance(item[0], dict) for item in record.values()):
            found += "; if the rows are a list inside this object, save that list alone"
        raise ValueError(
            "the question is missing or empty; put it in `problem`, "
            f"or name its column with --column problem=NAME (the row has {found})"
        )
    if isinstance(value, str):
        lists_objects = "problem" not in fields and re.match(r"""\s*\[\s*\{\s*["']""", value)
        if lists_objects or is_printed_chat(value):
            value = parse_printed_chat(value)
    if isinstance(value, list):
        return read_chat(value)
    if not isinstance(value, str):
        raise ValueError(f"the question must be text or a list of messages, not {reprlib.repr(value)}")
    if "instruction" in fields and value is fields["instruction"]:
        return read_instruction(value, fields)
    return Chat([Turn("user", value)], [], None)


def _stand_ins(fields: dict[str, Any], field: str, images: int, folder: Path) -> tuple[ImageSource, ...]:
    sources = _images(first_of(fields, field), folder)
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
