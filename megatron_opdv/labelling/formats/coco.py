"""COCO's JSON, streamed into a temporary database: its boxes come in any order, and can be millions."""

import codecs
import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ijson

from megatron_opdv.errors import UserError
from megatron_opdv.labelling.formats.files import Folders
from megatron_opdv.labelling.photos import MAX_BOXES, Annotation, Photo, Remark, missing, number, stated_size

MAX_BYTES, MAX_DEPTH = 4 * 2**30, 100
_LISTS = ("images", "annotations", "categories")
_TABLES = """
    CREATE TABLE images (id PRIMARY KEY, name, width, height);
    CREATE TABLE categories (id PRIMARY KEY, name);
    CREATE TABLE annotations (image, category, crowd, x1, y1, x2, y2);
    CREATE INDEX by_image ON annotations (image);
"""
_BOXES = """
    SELECT name, crowd, x1, y1, x2, y2 FROM annotations LEFT JOIN categories ON category = id
    WHERE image = ? ORDER BY annotations.rowid LIMIT ?
"""


def read_coco(path: Path, folders: Folders) -> Iterator[Photo | Remark]:
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES // 2**30} GiB; split it by image")
    with closing(sqlite3.connect("")) as database:
        database.executescript(_TABLES)
        counts = dict.fromkeys(_LISTS, 0)
        for kind, item in _items(path):
            counts[kind] += 1
            where = f"{path}, item {counts[kind]:,} of `{kind}`"
            try:
                values = _values(kind, item, where)
                database.execute(f"INSERT INTO {kind} VALUES ({','.join('?' * len(values))})", values)
            except KeyError as error:
                raise UserError(f"{where} has no `{error.args[0]}`; export the boxes as COCO again") from None
            except sqlite3.IntegrityError:
                raise UserError(f"{where} repeats the id {item['id']}; give each its own") from None
        for kind in _LISTS:
            if not counts[kind]:
                raise UserError(f"{path} lists no `{kind}`; give a COCO file with {', '.join(_LISTS)}")
        for (image,) in database.execute(
            "SELECT image FROM annotations WHERE image NOT IN (SELECT id FROM images)"
        ):
            yield Remark("boxes of an image that the file does not list", f"{path}: image_id {image}")
        bases = [folders.images, folders.images / "images", folders.images / "data"]
        for image, name, width, height in database.execute("SELECT * FROM images ORDER BY name, rowid"):
            boxes = database.execute(_BOXES, (image, MAX_BOXES + 1))
            annotations = tuple(
                Annotation(tuple(box), label or "", bool(crowd)) for label, crowd, *box in boxes
            )
            found = folders.find(name, bases, path)
            yield (
                Photo(found, annotations, stated_size(width, height, path)) if found else missing(name, path)
            )


def _values(kind: str, item: dict[str, Any], where: str) -> tuple[object, ...]:
    def key(name: str) -> str:
        return str(item[name]).removesuffix(".0")  # 7, 7.0 and "7" are one id

    if kind == "categories":
        return key("id"), str(item["name"]).strip()
    if kind == "images":
        size = stated_size(item.get("width"), item.get("height"), where) or (0, 0)
        return key("id"), str(item["file_name"]), *map(float, size)
    box = item["bbox"] if item["bbox"] != [] else [0] * 4  # as tools write a shape with no box
    if not isinstance(box, list) or len(box) != 4:
        raise UserError(f"{where}: `bbox` must be four numbers: x, y, width and height")
    x, y, width, height = (number(value, "a value of `bbox`", where) for value in box)
    crowd = item.get("iscrowd", 0) not in (0, "0")
    return key("image_id"), key("category_id"), crowd, x, y, x + width, y + height


def _items(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object of the three lists, less its nulls and its outline."""
    depth, kind, field = 0, "", ""
    builder = ijson.ObjectBuilder()
    # Not ijson.items: it keeps a path for each level, and so a deeply nested file would fill the memory.
    for event, value in _events(path):
        if event in ("start_map", "start_array"):
            depth += 1
            if depth > MAX_DEPTH:
                raise UserError(f"{path} is nested over {MAX_DEPTH} levels deep; give a COCO file")
        elif event == "map_key" and depth in (1, 3):
            kind, field = (value, "") if depth == 1 else (kind, value)
        if kind in _LISTS and (depth == 3 or (depth > 3 and field == "bbox")):
            builder.event(event, value)
        if event in ("end_map", "end_array"):
            depth -= 1
            if kind in _LISTS and depth == 2:
                item = builder.value if isinstance(builder.value, dict) else {}
                yield kind, {name: each for name, each in item.items() if each is not None}
                builder = ijson.ObjectBuilder()


def _events(path: Path) -> Iterator[tuple[str, Any]]:
    with path.open("rb") as file:
        text = codecs.EncodedFile(file, "utf-8", json.detect_encoding(file.peek(4)[:4]))
        try:
            yield from ijson.basic_parse(SimpleNamespace(read=text.read))  # its `readinto` would not recode
        except (ijson.JSONError, ValueError, ArithmeticError) as error:
            why = " ".join(str(error).partition("(right here)")[0].split())  # with the text around the fault
            raise UserError(f"{path} is not whole JSON in UTF-8 ({why}); export it again") from None
