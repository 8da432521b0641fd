"""COCO's JSON, streamed into a temporary database: its boxes come in any order, and can be millions."""

import codecs
import json
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace
from typing import Any

import ijson

from megatron_opdv.errors import UserError
from megatron_opdv.labelling.formats.files import Folders
from megatron_opdv.labelling.formats.splits import split_of_file, split_of_folders
from megatron_opdv.labelling.photos import (
    MAX_BOXES,
    Annotation,
    Photo,
    Remark,
    box_around_rotated,
    missing,
    number,
    stated_size,
)

MAX_BYTES = 4 * 2**30
MAX_DEPTH = 100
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
_UNLISTED = "SELECT image FROM annotations WHERE image NOT IN (SELECT id FROM images)"
_CORNERS = """
    SELECT count(*),
        total(x2 - x1 > x1 AND x2 - x1 <= width AND y2 - y1 > y1 AND y2 - y1 <= height),
        total(x2 > 1.05 * width OR y2 > 1.05 * height)
    FROM annotations JOIN images ON image = id
"""


def read_coco(path: Path, folders: Folders) -> Iterator[Photo | Remark]:
    """Yield the photos of one COCO file, in the order of their names."""
    with closing(sqlite3.connect("")) as database:
        _load(path, database)
        _refuse_corners(path, database)
        for (image,) in database.execute(_UNLISTED):
            yield Remark("boxes of an image that the file does not list", f"{path}: image_id {image}")

        bases = _image_folders(path, folders)
        for image, name, width, height in database.execute("SELECT * FROM images ORDER BY name, rowid"):
            found = folders.find(name, bases, path)
            if found is None:
                yield missing(name, path)
                continue
            boxes = database.execute(_BOXES, (image, MAX_BOXES + 1))
            parts = PureWindowsPath(name.strip()).parts
            yield Photo(
                found,
                tuple(Annotation(tuple(box), label or "", bool(crowd)) for label, crowd, *box in boxes),
                stated_size(width, height, path),
                split=split_of_file(path.stem) or split_of_folders(folders, path),
                listed_as="/".join(parts),
                guessed=found.parts[-len(parts) :] != parts,
            )


def top_level_keys(path: Path) -> Iterator[str]:
    """Yield the keys of a JSON file's outermost object, reading no further than is asked for."""
    depth = 0
    for event, value in _events(path):
        depth += (event in ("start_map", "start_array")) - (event in ("end_map", "end_array"))
        if depth > MAX_DEPTH or (depth, event) == (1, "start_array"):
            return
        if (depth, event) == (1, "map_key"):
            yield value


def _load(path: Path, database: sqlite3.Connection) -> None:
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
    # A split may have no boxes, as Roboflow's `test` often has not.
    if not counts["images"] and (counts["annotations"] or not counts["categories"]):
        raise UserError(f"{path} lists no `images`; give a COCO file with {', '.join(_LISTS)}")
    if counts["annotations"] and not counts["categories"]:
        raise UserError(f"{path} lists no `categories`; give a COCO file with {', '.join(_LISTS)}")


def _refuse_corners(path: Path, database: sqlite3.Connection) -> None:
    """Refuse a file whose boxes all fit their images as two corners, while many overflow as COCO's."""
    count, fit_as_corners, overflow = database.execute(_CORNERS).fetchone()
    if fit_as_corners == count and overflow >= max(3, count / 4):
        raise UserError(
            f"{path}: `bbox` seems to hold two corners, as {overflow:,.0f} of {count:,} boxes overflow their "
            "image otherwise. COCO's is x, y, width and height; convert them."
        )


def _image_folders(path: Path, folders: Folders) -> list[Path]:
    """Return the folders in which this file's images may lie, the likeliest first."""
    parts = path.parent.relative_to(folders.source).parts
    beside = folders.images.joinpath(*parts)
    roots = [beside, folders.images]
    if parts and is_annotations_folder(path.parent):
        roots.insert(1, beside.parent)
    parents = [root / name for root in dict.fromkeys(roots) for name in ("", "images", "data")]

    # instances_val2017.json goes with val2017/ or images/val2017/, and so does val2017.json.
    subsets = dict.fromkeys([path.stem.partition("_")[2], *re.split(r"[_.-]", path.stem)])
    named = [parent / subset for parent in parents for subset in subsets if subset]
    return [beside, *filter(Path.is_dir, named + parents)]


def is_annotations_folder(folder: Path) -> bool:
    """Whether this is where the COCO data set, CVAT and others keep their files, apart from the images."""
    return folder.absolute().name.lower() in ("annotations", "annotation")


def _values(kind: str, item: dict[str, Any], where: str) -> tuple[object, ...]:
    """Return one item of the list `kind` as a row of its table."""

    def key(name: str) -> str:
        return str(item[name]).removesuffix(".0")  # 7, 7.0 and "7" are one id

    if kind == "categories":
        return key("id"), str(item["name"]).strip()
    if kind == "images":
        size = stated_size(item.get("width"), item.get("height"), where) or (0, 0)
        return key("id"), str(item["file_name"]), *map(float, size)

    values = item["bbox"] if item["bbox"] != [] else [0] * 4  # as tools write a shape with no box
    if not isinstance(values, list) or len(values) != 4:
        raise UserError(f"{where}: `bbox` must be four numbers: x, y, width and height")
    x, y, width, height = (number(value, "a value of `bbox`", where) for value in values)
    attributes = item.get("attributes")
    rotation = attributes.get("rotation") if isinstance(attributes, dict) else None
    box = box_around_rotated((x, y, x + width, y + height), number(rotation or 0, "`rotation`", where))
    crowd = item.get("iscrowd", 0) not in (0, "0")
    return key("image_id"), key("category_id"), crowd, *box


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
        if kind in _LISTS and (depth == 3 or (depth > 3 and field in ("bbox", "attributes"))):
            builder.event(event, value)
        if event in ("end_map", "end_array"):
            depth -= 1
            if kind in _LISTS and depth == 2:
                item = builder.value if isinstance(builder.value, dict) else {}
                yield kind, {name: content for name, content in item.items() if content is not None}
                builder = ijson.ObjectBuilder()


def _events(path: Path) -> Iterator[tuple[str, Any]]:
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES // 2**30} GiB; split it by image")
    with path.open("rb") as file:
        text = codecs.EncodedFile(file, "utf-8", json.detect_encoding(file.peek(4)[:4]))
        try:
            yield from ijson.basic_parse(SimpleNamespace(read=text.read))  # its `readinto` would not recode
        except (ijson.JSONError, ValueError, ArithmeticError) as error:
            why = " ".join(str(error).partition("(right here)")[0].split())  # with the text around the fault
            raise UserError(f"{path} is not whole JSON in UTF-8 ({why}); export it again") from None
