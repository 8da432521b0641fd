"""The column names that each field of a row may have, and --column, which adds one.

A column's "plain name" is its name in lower case with underscores. `problem` is the field of the question,
and `teacher_images` are ready-made crops that the teacher sees in place of a crop of `bbox`.
"""

import math
import re
import shlex
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from megatron_opdv.errors import UserError

# The column names of each field; the first that a record fills is used.
NAMES = {
    "problem": ("problem", "messages", "conversations", "prompt", "question", "instruction"),
    "images": ("images", "image", "image_path"),
    "teacher_images": ("teacher_images", "teacher_image", "bbox_images"),
    "negative_images": ("negative_images", "negative_image"),
    "bbox": ("bbox", "box"),
    "answer": ("answer", "ground_truth", "solution", "answers"),
    "options": ("options", "choices"),
    "system": ("system", "system_prompt"),
    "category": ("category",),
    "source": ("source",),
}
ALPACA = ("input", "output", "history")  # read only beside `instruction`
IMAGE_KEYS = ("bytes", "image", "path", "image_url", "url", "value")  # of an image given as an object
NESTED_ANSWERS = {"reward_model": "ground_truth", "extra_info": "answer"}  # a column, and the key inside it
# The names of a box's four numbers, and the layout that they imply.
BOX_COLUMNS = {
    ("x1", "y1", "x2", "y2"): "xyxy",
    ("xmin", "ymin", "xmax", "ymax"): "xyxy",
    ("x_min", "y_min", "x_max", "y_max"): "xyxy",
    ("x", "y", "w", "h"): "xywh",
    ("x", "y", "width", "height"): "xywh",
    ("cx", "cy", "w", "h"): "cxcywh",
    ("x_center", "y_center", "width", "height"): "cxcywh",
}
# Series of columns with one option each.
OPTION_COLUMNS = [
    list("abcdefghij"),
    [f"option_{letter}" for letter in "abcdefghij"],
    [f"choice_{letter}" for letter in "abcdefghij"],
]
# Series of columns with one image each.
IMAGE_COLUMNS = [
    [f"image_{number}" for number in range(1, 17)],
    [f"image{number}" for number in range(1, 17)],
]
OTHER_MEDIA = ("video", "videos", "video_path", "audio", "audios", "audio_path")
BOX_NAMES = frozenset([*NAMES["bbox"], "bbox_margin"]).union(*BOX_COLUMNS)
KNOWN_NAMES = BOX_NAMES.union(
    ("completion", "source_key", "split", "text_lines"),
    NESTED_ANSWERS,
    ALPACA,
    OTHER_MEDIA,
    *NAMES.values(),
    *OPTION_COLUMNS,
    *IMAGE_COLUMNS,
)

_IMAGE_FOLDER_COLUMN = re.compile(r"(?:(?P<field>.+)_)?file_names?")
_IMAGE_EXTENSION = re.compile(r"(?i)\.(jpe?g|png|webp|gif|bmp|tiff?|avif|hei[cf])\b")
IMAGE_LIKE_NAME = re.compile(r"(?i)im(a?ge?)|pic|photo|file|path")
BOX_LIKE_NAME = re.compile(r"(?i)box|bbx|(?<![a-z])(rect|region|coord|bound|crop|roi)")
_CROP_LIKE_NAME = re.compile(r"(?i)crop|zoom|teacher")
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
_BRACKETED_NUMBERS = re.compile(r"[\[(][\[\]()\d\s.,;-]+")
_SIDE_COLUMNS = {"left", "top", "right", "bottom"}

type Fields = dict[str, Any]  # a record's filled columns, under their names in KNOWN_NAMES


@lru_cache(maxsize=256)
def plain_name(name: str) -> str:
    """Return a column's name without its letter case and spacing: " Teacher Images" is teacher_images."""
    lowered = name.replace("\ufeff", "").strip().lower()
    return re.sub(r"[\s_-]+", "_", lowered)


def is_blank(value: object) -> bool:
    """Return whether a cell counts as empty: None, NaN, an empty list, or white space."""
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or value == []


def field_value(fields: Fields, field: str) -> Any:
    """Return the value of the first of `field`'s column names that is filled, or None."""
    for name in NAMES[field]:
        if name in fields:
            return fields[name]
    return None


class Columns:
    """Says what each of a file's columns stands for.

    Attributes:
        mapped: The field of each column that --column names, by the column's plain name.
    """

    def __init__(
        self, pairs: Iterable[str] = (), ignored: Iterable[str] = (), image_folder: bool = False
    ) -> None:
        """Parse the values of --column. Raises UserError for a malformed one.

        Args:
            pairs: The `FIELD=NAME` values of --column. Such a field's usual names are then ignored.
            ignored: Further known names to ignore.
            image_folder: Whether the file is an image folder's metadata, in which `file_name` holds the
                image, and `FIELD_file_name` that field's image.
        """
        self._image_folder = image_folder
        self.mapped: dict[str, str] = {}
        for pair in pairs:
            field, _, name = pair.partition("=")
            if field not in NAMES or not name.strip():
                raise UserError(f"--column {pair!r} is not FIELD=NAME, with a FIELD of {', '.join(NAMES)}")
            self.mapped[plain_name(name)] = field
        self._ignored = set(ignored)
        for field in self.mapped.values():
            self._ignored.update(NAMES[field])

    def meaning(self, column: str) -> str | None:
        """Return the one of KNOWN_NAMES that a column stands for, or None if the column is ignored."""
        name = plain_name(column)
        if name in self.mapped:
            return self.mapped[name]
        if self._image_folder:
            match = _IMAGE_FOLDER_COLUMN.fullmatch(name)
            if match:
                name = match["field"] or "image_path"
        if name in KNOWN_NAMES and name not in self._ignored:
            return name
        return None

    def has_question(self, columns: Iterable[str]) -> bool:
        """Return whether one of these columns holds the question."""
        return any(self.meaning(column) in NAMES["problem"] for column in columns)

    def image_hint(self, record: Mapping[str, Any]) -> str | None:
        """Return advice to pass --column, if an ignored column of the record seems to hold the image."""
        column = self._likely_image_column(record)
        if column is None:
            return None
        argument = shlex.quote(f"images={column}")
        return f"if the column {column!r} holds it, pass --column {argument}"

    def box_hint(self, record: Mapping[str, Any]) -> str | None:
        """Return advice to pass --column, if an ignored column of the record seems to hold boxes or crops."""
        ignored = [name for name in record if name and not self.meaning(name)]
        for name in ignored:
            field = _field_for_zooming(name, str(record[name])[:500])
            if field:
                flag = "--column " + shlex.quote(f"{field}={name}")
                return f"the column {name!r} is ignored, but seems to say where to zoom; pass {flag}"
        if _SIDE_COLUMNS.issubset(map(plain_name, ignored)):
            return "the columns left, top, right and bottom are ignored; name them x1, y1, x2 and y2"
        return None

    def _likely_image_column(self, record: Mapping[str, Any]) -> str | None:
        """Return an ignored column whose value looks like an image's path, or else one whose name does."""
        ignored = [name for name in record if name and not self.meaning(name)]
        named_like_images = [name for name in ignored if IMAGE_LIKE_NAME.search(name)]
        for name in named_like_images + ignored:
            if _IMAGE_EXTENSION.search(str(record[name])[:500]):
                return name
        return named_like_images[0] if named_like_images else None


def _field_for_zooming(name: str, text: str) -> str | None:
    """Return "bbox" or "teacher_images" if a column of this name, with this value as text, plainly is one."""
    if _IMAGE_EXTENSION.search(text):
        return "teacher_images" if _CROP_LIKE_NAME.search(name) else None
    numbers = _NUMBER.findall(text)
    if BOX_LIKE_NAME.search(name) and len(numbers) >= 4:
        return "bbox"
    if _BRACKETED_NUMBERS.fullmatch(text) and len(numbers) == 4:
        return "bbox"
    return None
