"""The column names that each field of a row may have, and --column, which adds one."""

import math
import re
import shlex
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from megatron_opdv.errors import UserError

# Each field's names; the first that a record fills is used.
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
NESTED_ANSWERS = {"reward_model": "ground_truth", "extra_info": "answer"}
BOX_COLUMNS = {
    ("x1", "y1", "x2", "y2"): "xyxy",
    ("xmin", "ymin", "xmax", "ymax"): "xyxy",
    ("x_min", "y_min", "x_max", "y_max"): "xyxy",
    ("x", "y", "w", "h"): "xywh",
    ("x", "y", "width", "height"): "xywh",
    ("cx", "cy", "w", "h"): "cxcywh",
    ("x_center", "y_center", "width", "height"): "cxcywh",
}
# One column for each option, or for each image.
OPTION_COLUMNS = [[f"{stem}{letter}" for letter in "abcdefghij"] for stem in ("", "option_", "choice_")]
IMAGE_COLUMNS = [[f"{stem}{number}" for number in range(1, 17)] for stem in ("image_", "image")]
OTHER_MEDIA = ("video", "videos", "video_path", "audio", "audios", "audio_path")
BOX_NAMES = frozenset([*NAMES["bbox"], "bbox_margin"]).union(*BOX_COLUMNS)
KNOWN_NAMES = BOX_NAMES.union(
    ("completion", "source_key", "split"),
    NESTED_ANSWERS,
    ALPACA,
    OTHER_MEDIA,
    *NAMES.values(),
    *OPTION_COLUMNS,
    *IMAGE_COLUMNS,
)


@lru_cache(maxsize=256)
def plain_name(name: str) -> str:
    """A column's name without its letter case and spacing: " Teacher Images" is teacher_images."""
    return re.sub(r"[\s_-]+", "_", name.replace("\ufeff", "").strip().lower())


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def first_of(fields: Mapping[str, Any], field: str) -> Any:
    return next((fields[name] for name in NAMES[field] if name in fields), None)


class Columns:
    """What each of a file's columns stands for, given the `FIELD=NAME` values of --column.

    In an image folder's metadata file, `file_name` holds the image and `FIELD_file_name` that field's.
    """

    def __init__(
        self, pairs: Iterable[str] = (), ignored: Iterable[str] = (), image_folder: bool = False
    ) -> None:
        self._image_folder = image_folder
        split = [pair.partition("=") for pair in pairs]
        for field, sign, name in split:
            if field not in NAMES or not name.strip():
                pair = field + sign + name
                raise UserError(f"--column {pair!r} is not FIELD=NAME, with a FIELD of {', '.join(NAMES)}")
        self.mapped = {plain_name(name): field for field, _, name in split}
        self._displaced = {name for field in self.mapped.values() for name in NAMES[field]}
        self._displaced.update(ignored)

    def meaning(self, column: str) -> str | None:
        """One of KNOWN_NAMES, or None for a column that is ignored."""
        name = plain_name(column)
        if name in self.mapped:
            return self.mapped[name]
        if self._image_folder and (match := re.fullmatch(r"(?:(.+)_)?file_names?", name)):
            name = match[1] or "image_path"
        return name if name in KNOWN_NAMES and name not in self._displaced else None

    def image_hint(self, record: Mapping[str, Any]) -> str | None:
        """Suggest a --column flag, if an ignored column seems to hold the image."""

        def by_value(name: str) -> bool:
            return bool(
                re.search(r"(?i)\.(jpe?g|png|webp|gif|bmp|tiff?|avif|hei[cf])\b", str(record[name])[:500])
            )

        ignored = [name for name in record if name and not self.meaning(name)]
        by_name = [name for name in ignored if re.search(r"(?i)im(a?ge?)|pic|photo|file|path", name)]
        likely = next(filter(by_value, [*by_name, *ignored]), next(iter(by_name), None))
        return (
            likely and f"if the column {likely!r} holds it, pass --column {shlex.quote(f'images={likely}')}"
        )
