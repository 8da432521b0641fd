"""LabelMe, and the tools that save as it does: one JSON file a photo."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_opdv.errors import UserError
from megatron_opdv.labelling.formats.files import Folders
from megatron_opdv.labelling.formats.splits import split_of_folders
from megatron_opdv.labelling.photos import (
    Annotation,
    Entry,
    Photo,
    Remark,
    box_around,
    box_from_centre,
    image_not_found,
    parse_number,
    stated_size,
)

MAX_BYTES = 256 * 2**20  # a file may hold a copy of its image
_OPEN_SHAPES = ("point", "points", "line", "linestrip")


def read_labelme(files: list[Path], folders: Folders) -> Iterator[Entry]:
    """Yield the photo of each JSON file. Every closed shape gives the upright box around it.

    A point, a line or a missing image gives a `Remark`, which tells the user that it is left out.
    """
    for path in files:
        content = _parse(path, folders)
        annotations = []
        for position, shape in enumerate(content["shapes"], 1):
            where = f"{path}, shape {position}"
            if shape.get("shape_type") in _OPEN_SHAPES:
                yield Remark("points and lines, which enclose nothing", where)
            else:
                annotations.append(_annotation(shape, where))

        name = str(content.get("imagePath") or path.stem)
        image = folders.find_image_of(path, [name])
        if image is None:
            yield image_not_found(name, path)
            continue
        yield Photo(
            path=image,
            annotations=tuple(annotations),
            size=stated_size(content.get("imageWidth"), content.get("imageHeight"), path),
            split=split_of_folders(folders, path),
            listed_as=str(path),
            # True unless the image lies beside this file, under the same name.
            guessed=image.with_suffix("") != path.with_suffix(""),
        )


def _parse(path: Path, folders: Folders) -> dict[str, Any]:
    """Return a file's content, whose `shapes` is sure to be a list of objects."""
    try:
        content = json.loads(folders.read_bytes(path, MAX_BYTES))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not whole JSON in UTF-8 ({error}); correct or remove it") from None
    shapes = content.get("shapes") if isinstance(content, dict) else None
    if not isinstance(shapes, list) or not all(isinstance(shape, dict) for shape in shapes):
        raise UserError(f"{path} has no list of `shapes`, as a LabelMe file has; correct or remove it")
    return content


def _is_pair(point: object) -> bool:
    return isinstance(point, list) and len(point) == 2


def _annotation(shape: dict[str, Any], where: str) -> Annotation:
    """Return a closed shape's label, with the upright box around it."""
    points = shape.get("points")
    if not points or not isinstance(points, list) or not all(map(_is_pair, points)):
        raise UserError(f"{where}: `points` must be a list of [x, y]")
    xs = [parse_number(x, "a value of `points`", where) for x, _ in points]
    ys = [parse_number(y, "a value of `points`", where) for _, y in points]

    if shape.get("shape_type") == "circle":  # its centre, then a point on its rim
        diameter = 2 * math.hypot(xs[-1] - xs[0], ys[-1] - ys[0])
        box = box_from_centre(xs[0], ys[0], diameter, diameter)
    else:
        box = box_around(xs, ys)
    label = shape.get("label")
    return Annotation(box, "" if label is None else str(label).strip())
