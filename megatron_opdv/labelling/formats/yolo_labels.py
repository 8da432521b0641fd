"""YOLO's label files: a text file for each photo, with a line for each box."""

from collections.abc import Mapping
from pathlib import Path

from megatron_opdv.errors import UserError
from megatron_opdv.labelling.formats.files import Folders
from megatron_opdv.labelling.photos import Annotation, box_around, box_from_centre, number

MAX_BYTES = 4 * 2**20
NO_IMAGE = "label files with no listed image"


def find_label_file(image: Path, folders: Folders) -> Path | None:
    """Look in the folder that has `labels` in place of the last `images`, and beside the image."""
    parts = folders.parts(image)[:-1]
    depths = [depth for depth, part in enumerate(parts) if part.lower() == "images"]
    mirrored = ("labels", *parts)
    if depths:
        mirrored = (*parts[: depths[-1]], "labels", *parts[depths[-1] + 1 :])
    for folder in (folders.source.joinpath(*mirrored), folders.images.joinpath(*mirrored), image.parent):
        if found := folders.in_folder(folder, f"{image.stem}.txt"):
            return found
    return None


def read_label_file(
    path: Path, folders: Folders, names: Mapping[str, str], keypoints: bool = False
) -> tuple[Annotation, ...]:
    """Return its boxes, which run from 0 to 1.

    Args:
        names: Each class's name, by its number as text.
        keypoints: Whether a pose follows each box.
    """
    lines = folders.lines(path, MAX_BYTES)
    return tuple(_annotation(line, names, keypoints, where) for where, line in lines if line)


def _annotation(line: str, names: Mapping[str, str], keypoints: bool, where: str) -> Annotation:
    class_number, *values = (number(word, "a value", where) for word in line.split())
    has_confidence = len(values) == 5 and 0 <= values[4] <= 1  # any other fifth value may be an angle
    if has_confidence or keypoints:
        values = values[:4]
    if len(values) < 4 or len(values) % 2 or max(map(abs, values)) > 1.5:
        raise UserError(f"{where}: write a class number, then the centre, width and height, each from 0 to 1")
    # More than four values are an outline, or a rotated box's corners.
    box = box_from_centre(*values) if len(values) == 4 else box_around(values[0::2], values[1::2])
    return Annotation(box, names.get(f"{class_number:g}", "").strip())
