"""COCO's JSON, streamed into a temporary database: its boxes come in any order, and can be millions.

A `Remark` is yielded in place of a photo, and tells the user why something is left out.
"""

import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path, PureWindowsPath
from typing import Any

from megatron_opdv.data.types import Box
from megatron_opdv.errors import UserError
from megatron_opdv.labelling.formats.coco_json import LISTS, list_items
from megatron_opdv.labelling.formats.files import Folders
from megatron_opdv.labelling.formats.splits import split_of_file, split_of_folders
from megatron_opdv.labelling.photos import (
    MAX_BOXES,
    Annotation,
    Entry,
    Photo,
    Remark,
    box_around_rotated,
    image_not_found,
    parse_number,
    stated_size,
)

_CREATE_TABLES = """
    CREATE TABLE images (id PRIMARY KEY, name, width, height);
    CREATE TABLE categories (id PRIMARY KEY, name);
    CREATE TABLE annotations (image, category, crowd, x1, y1, x2, y2);
    CREATE INDEX by_image ON annotations (image);
"""
_IMAGES_BY_NAME = "SELECT * FROM images ORDER BY name, rowid"
_BOXES_OF_IMAGE = """
    SELECT name, crowd, x1, y1, x2, y2 FROM annotations LEFT JOIN categories ON category = id
    WHERE image = ? ORDER BY annotations.rowid LIMIT ?
"""
_BOXES_OF_UNLISTED_IMAGES = "SELECT image FROM annotations WHERE image NOT IN (SELECT id FROM images)"
# Counts all boxes, those that would fit their image if `bbox` held two corners, and those that overflow it.
_COUNT_BOXES_THAT_FIT = """
    SELECT count(*),
        total(x2 - x1 > x1 AND x2 - x1 <= width AND y2 - y1 > y1 AND y2 - y1 <= height),
        total(x2 > 1.05 * width OR y2 > 1.05 * height)
    FROM annotations JOIN images ON image = id
"""


def read_coco(path: Path, folders: Folders) -> Iterator[Entry]:
    """Yield the photos of one COCO file in the order of their names, and a remark on what is missing."""
    with closing(sqlite3.connect("")) as database:  # "" opens a temporary database on the disk
        _load(path, database)
        _refuse_corners(path, database)
        for (image_id,) in database.execute(_BOXES_OF_UNLISTED_IMAGES):
            yield Remark("boxes of an image that the file does not list", f"{path}: image_id {image_id}")

        bases = _image_folders(path, folders)
        split = split_of_file(path.stem) or split_of_folders(folders, path)
        for image_id, name, width, height in database.execute(_IMAGES_BY_NAME):
            image = folders.find(name, bases, path)
            if image is None:
                yield image_not_found(name, path)
                continue
            listed_parts = PureWindowsPath(name.strip()).parts
            yield Photo(
                path=image,
                annotations=_annotations_of(image_id, database),
                size=stated_size(width, height, path),
                split=split,
                listed_as="/".join(listed_parts),
                # True if the file that was found does not end in the whole path that is listed.
                guessed=image.parts[-len(listed_parts) :] != listed_parts,
            )


def _annotations_of(image_id: str, database: sqlite3.Connection) -> tuple[Annotation, ...]:
    """Return an image's labelled boxes from the database, in the order of the COCO file."""
    rows = database.execute(_BOXES_OF_IMAGE, (image_id, MAX_BOXES + 1))  # one more, so that Photo refuses it
    return tuple(Annotation(tuple(box), label or "", bool(crowd)) for label, crowd, *box in rows)


def _load(path: Path, database: sqlite3.Connection) -> None:
    """Copy a COCO file's `images`, `annotations` and `categories` into new tables of those names.

    It raises UserError for an item that lacks a field or repeats an id, and for a file that lacks a list that
    it needs.
    """
    database.executescript(_CREATE_TABLES)
    counts = dict.fromkeys(LISTS, 0)
    for table, item in list_items(path):
        counts[table] += 1
        where = f"{path}, item {counts[table]:,} of `{table}`"
        try:
            row = _table_row(table, item, where)
            placeholders = ",".join("?" * len(row))
            database.execute(f"INSERT INTO {table} VALUES ({placeholders})", row)
        except KeyError as error:
            raise UserError(f"{where} has no `{error.args[0]}`; export the boxes as COCO again") from None
        except sqlite3.IntegrityError:
            raise UserError(f"{where} repeats the id {item['id']}; give each its own") from None

    fix = f"give a COCO file with {', '.join(LISTS)}"
    # A split may have no boxes, as Roboflow's `test` often has not.
    is_empty_split = counts["categories"] and not counts["annotations"]
    if not counts["images"] and not is_empty_split:
        raise UserError(f"{path} lists no `images`; {fix}")
    if counts["annotations"] and not counts["categories"]:
        raise UserError(f"{path} lists no `categories`; {fix}")


def _refuse_corners(path: Path, database: sqlite3.Connection) -> None:
    """Raise UserError if a COCO file's `bbox` seems to be [x1, y1, x2, y2], not [x, y, width, height].

    That is so if every box fits its image when read as two corners, while at least three boxes, and a quarter
    of all, overflow it when read as COCO defines.
    """
    count, fit_as_corners, overflow = database.execute(_COUNT_BOXES_THAT_FIT).fetchone()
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
    parents = []
    for root in dict.fromkeys(roots):
        parents += [root, root / "images", root / "data"]

    # instances_val2017.json goes with val2017/ or images/val2017/, and so does val2017.json.
    after_task = path.stem.partition("_")[2]
    words = re.split(r"[_.-]", path.stem)
    subsets = [name for name in dict.fromkeys([after_task, *words]) if name]
    subset_folders = []
    for parent in parents:
        subset_folders += [parent / subset for subset in subsets]
    return [beside, *filter(Path.is_dir, subset_folders + parents)]


def is_annotations_folder(folder: Path) -> bool:
    """Whether a folder is named `annotations`, as the COCO data set and CVAT name that of their labels."""
    return folder.absolute().name.lower() in ("annotations", "annotation")


def _table_row(table: str, item: dict[str, Any], where: str) -> tuple[object, ...]:
    """Turn an item of a list into a row of that list's table. A missing field is a KeyError."""
    if table == "categories":
        return _id(item["id"]), str(item["name"]).strip()
    if table == "images":
        width, height = stated_size(item.get("width"), item.get("height"), where) or (0, 0)
        return _id(item["id"]), str(item["file_name"]), float(width), float(height)
    box = _box(item, where)
    is_crowd = item.get("iscrowd", 0) not in (0, "0")
    return _id(item["image_id"]), _id(item["category_id"]), is_crowd, *box


def _id(value: object) -> str:
    """Return an id as text, so that 7, 7.0 and "7" are one id."""
    return str(value).removesuffix(".0")


def _box(annotation: dict[str, Any], where: str) -> Box:
    """Return the corners of an annotation's `bbox`, or of the upright box around it if CVAT rotated it."""
    values = annotation["bbox"]
    if values == []:  # as tools write a shape with no box
        values = [0, 0, 0, 0]
    if not isinstance(values, list) or len(values) != 4:
        raise UserError(f"{where}: `bbox` must be four numbers: x, y, width and height")
    x, y, width, height = (parse_number(value, "a value of `bbox`", where) for value in values)

    attributes = annotation.get("attributes")
    rotation = attributes.get("rotation") if isinstance(attributes, dict) else None
    degrees = parse_number(rotation or 0, "`rotation`", where)
    return box_around_rotated((x, y, x + width, y + height), degrees)
