"""Builds a Row from one record, accepting the many names and shapes that users' files have.

A record is one row as its file holds it, and `fields` are its filled columns under their known names.
`problem` is the question, and a "mark" is its `<image>` placeholder. A "dialect" holds the narrower rules by
which an earlier release read records, for the runs that it began.
"""

import re
import reprlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_opdv.data.dialect import Dialect
from megatron_opdv.data.records.answers import read_answers, refuse_option_indices
from megatron_opdv.data.records.bbox import read_boxes, read_text_lines
from megatron_opdv.data.records.chat import (
    Chat,
    mark_images,
    merge_system_message,
    read_chat,
    read_completion,
    with_system_message,
)
from megatron_opdv.data.records.columns import OTHER_MEDIA, Columns, Fields, field_value, is_blank
from megatron_opdv.data.records.image_sources import read_images, read_replacements
from megatron_opdv.data.records.question import checked_text, read_options, refuse_placeholders, with_options
from megatron_opdv.data.types import IMAGE_MARK, Box, ImageSource, Row, Turn
from megatron_opdv.errors import RowError

_FILE_NAME = re.compile(r"(?i)\.(jpe?g|jfif|png|webp|gif|bmp|tiff?|p[pg]m|jp2|avif|hei[cf]|pdf)$")


@dataclass(frozen=True)
class ReadOptions:
    """How a file's records are turned into rows.

    Attributes:
        folder: Where relative image paths start.
        columns: What each column stands for.
        box_format: The value of --box-format; None leaves the boxes unread.
        box_padding: The value of --box-padding.
        dialect: Restrictions that a stored run needs in order to keep its prompts.
    """

    folder: Path
    columns: Columns
    box_format: str | None
    box_padding: float
    dialect: Dialect


def make_row(record: object, index: int, where: str, options: ReadOptions) -> Row:
    """Turn one record of a file into a Row.

    Args:
        record: The record as its file format gives it, which should be a dict of columns.
        index: The row's index in its file.
        where: The row's location, for messages.
        options: How the file's records are read.

    Raises:
        RowError: If the record is bad. The message gives the cause and the fix.
    """
    if not isinstance(record, dict):
        raise RowError(f"{where}: a row is an object with `problem` and `images`, not {reprlib.repr(record)}")
    images = None  # until they are read; () then means that the row has none
    try:
        fields = _known_fields(record, options.columns)
        chat = read_chat(fields, record)
        images = read_images(fields, chat.images, options.folder)
        return _build_row(fields, chat, images, index, where, options)
    except ValueError as error:
        message = f"{where}: {error}"
        is_about_missing_images = images == () and "`images`" in str(error)
        if is_about_missing_images:  # they may be in a column of another name
            hint = options.columns.image_hint(record)
            if hint:
                message += f", or {hint}"
        raise RowError(message) from None
    except RecursionError:
        raise RowError(f"{where}: a field is nested too deeply; flatten it") from None


def _known_fields(record: dict[str, Any], columns: Columns) -> Fields:
    """Return the record's filled columns under their known names. Two that mean the same must be equal."""
    fields: Fields = {}
    for column, value in record.items():
        name = columns.meaning(column)
        if not name or is_blank(value):
            continue
        if fields.setdefault(name, value) != value:
            raise ValueError(f"`{name}` is given twice; keep one")
    return fields


def _build_row(
    fields: Fields, chat: Chat, images: tuple[ImageSource, ...], index: int, where: str, options: ReadOptions
) -> Row:
    """Read a record's options, answers, boxes and teachers' images, and return the whole Row.

    Its `chat` and the student's `images` are already read. Raises ValueError or RowError if it is bad.
    """
    if not images:
        _refuse_other_media(fields)
    choices = read_options(fields)
    turns = _build_turns(fields, chat, choices, len(images), options.dialect)

    answers = read_answers(fields, chat.reply)
    if not answers and "completion" in fields:
        answers = read_answers(fields={}, reply=read_completion(fields["completion"]))
    texts = [turn.text for turn in turns] + answers
    refuse_placeholders("\n".join(texts))
    refuse_option_indices(answers, choices)

    teacher_images = read_replacements(fields, "teacher_images", len(images), options.folder)
    # `teacher_images` are shown in place of crops of the boxes, so a bad box then does no harm.
    boxes = _boxes(fields, images, where, options, ignore_errors=bool(teacher_images))
    uses_several_boxes = len(boxes) > 1 and not teacher_images
    has_multiple = len(turns) > 1 or len(answers) > 1 or uses_several_boxes
    if has_multiple and options.dialect.multiple_values_error:
        raise ValueError(options.dialect.multiple_values_error)

    return Row(
        index=index,
        where=where,
        problem=turns[-1].text,
        images=images,
        bbox=boxes[0] if boxes else None,
        teacher_images=teacher_images,
        negative_images=read_replacements(fields, "negative_images", len(images), options.folder),
        answer=answers[0] if answers else None,
        context=tuple(turns[:-1]),
        more_boxes=tuple(boxes[1:]),
        more_answers=tuple(answers[1:]),
        category=_label(fields, "category"),
        source=_source_file(fields),
        source_key=_label(fields, "source_key"),
        text_lines=read_text_lines(fields),
    )


def _refuse_other_media(fields: Fields) -> None:
    """Raise ValueError if the record has a video or audio column. It is called for rows with no image."""
    for name in OTHER_MEDIA:
        if name in fields:
            raise ValueError(f"`{name}` is not supported, only images are; remove the row, or give a frame")


def _build_turns(
    fields: Fields, chat: Chat, choices: list[str], image_count: int, dialect: Dialect
) -> list[Turn]:
    """Return the chat as the model sees it: with its system message, the options and the image marks."""
    turns = with_system_message(chat.turns, field_value(fields, "system"))
    # Chat templates take no image in a system turn.
    if dialect.pastes_system_message or IMAGE_MARK in turns[0].text:
        turns = merge_system_message(turns)
    question = with_options(checked_text(turns[-1].text), choices)
    return mark_images([*turns[:-1], Turn("user", question)], image_count)


def _boxes(
    fields: Fields, images: tuple[ImageSource, ...], where: str, options: ReadOptions, ignore_errors: bool
) -> list[Box]:
    """Return the boxes. `ignore_errors` is for a row that will not use them: bad ones then give none."""
    if not options.box_format:
        return []
    try:
        return read_boxes(fields, images, options.box_format, options.box_padding, where)
    except (ValueError, RowError):
        if ignore_errors:
            return []
        raise


def _label(fields: Fields, name: str) -> str | None:
    """Return a label, such as `category`, as text. Training needs none, so a list or dict gives None."""
    value = fields.get(name)
    if not isinstance(value, str | int | float):
        return None
    return str(value).encode(errors="replace").decode().strip()  # a lone surrogate becomes "?"


def _source_file(fields: Fields) -> str | None:
    """Return `source` if it is a file's name. Often it names a whole data set instead."""
    source = _label(fields, "source")
    if source and _FILE_NAME.search(source):
        return source
    return None
