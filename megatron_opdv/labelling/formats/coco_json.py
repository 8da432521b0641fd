"""Streams a COCO file, which may be too large to hold in memory."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ijson

from megatron_opdv.errors import UserError

MAX_BYTES = 4 * 2**30
MAX_DEPTH = 100
LISTS = ("images", "annotations", "categories")

_OPENING_EVENTS = ("start_map", "start_array")
_CLOSING_EVENTS = ("end_map", "end_array")
# The depths of nesting in {"images": [{"id": 1}]}.
_ROOT_DEPTH = 1
_LIST_DEPTH = 2
_ITEM_DEPTH = 3
_NESTED_FIELDS = ("bbox", "attributes")  # an item's other lists and objects, such as outlines, are skipped


def top_level_keys(path: Path) -> Iterator[str]:
    """Yield the keys of a JSON file's outermost object, reading no further than is asked for."""
    depth = 0
    for event, value in _events(path):
        if event in _OPENING_EVENTS:
            depth += 1
        elif event in _CLOSING_EVENTS:
            depth -= 1
        root_is_array = depth == _ROOT_DEPTH and event == "start_array"
        if root_is_array or depth > MAX_DEPTH:
            return
        if depth == _ROOT_DEPTH and event == "map_key":
            yield value


def list_items(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each item of the three LISTS: its list's name, and its fields without nulls and outlines."""
    depth = 0
    list_name = ""
    field = ""
    builder = ijson.ObjectBuilder()
    # Not ijson.items: it keeps a path for each level, and so a deeply nested file would fill the memory.
    for event, value in _events(path):
        if event in _OPENING_EVENTS:
            depth += 1
            if depth > MAX_DEPTH:
                raise UserError(f"{path} is nested over {MAX_DEPTH} levels deep; give a COCO file")
        elif event == "map_key" and depth == _ROOT_DEPTH:
            list_name = value
            field = ""
        elif event == "map_key" and depth == _ITEM_DEPTH:
            field = value

        is_kept = depth == _ITEM_DEPTH or (depth > _ITEM_DEPTH and field in _NESTED_FIELDS)
        if is_kept and list_name in LISTS:
            builder.event(event, value)

        if event in _CLOSING_EVENTS:
            depth -= 1
            if depth == _LIST_DEPTH and list_name in LISTS:
                yield list_name, _without_nulls(builder.value)
                builder = ijson.ObjectBuilder()


def _without_nulls(item: Any) -> dict[str, Any]:
    """Return a JSON object without its null fields. Any other JSON value gives an empty one."""
    if not isinstance(item, dict):
        return {}
    return {name: value for name, value in item.items() if value is not None}


def _events(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield ijson's events and their values, such as ("map_key", "images")."""
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES // 2**30} GiB; split it by image")
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.peek(4)[:4])  # as json.loads does
        recoder = codecs.EncodedFile(file, "utf-8", encoding)
        stream = SimpleNamespace(read=recoder.read)  # ijson prefers `readinto`, which would not recode
        try:
            yield from ijson.basic_parse(stream)
        except (ijson.JSONError, ValueError, ArithmeticError) as error:
            message = str(error).partition("(right here)")[0]  # with the text around the fault
            cause = " ".join(message.split())
            raise UserError(f"{path} is not whole JSON in UTF-8 ({cause}); export it again") from None
