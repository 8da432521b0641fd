"""YOLO's label files: a text file for each photo, with a line for each box."""

from collections.abc import Mapping
from pathlib import Path

from megatron_opdv.errors import UserError
from megatron_opdv.labelling.formats.files import Folders
from megatron_opdv.labelling.photos import MAX_FRACTION, Annotation, box_around, box_from_centre, parse_number

MAX_BYTES = 4 * 2**20
NO_IMAGE = "label files with no listed image"


def find_label_file(image: Path, folders: Folders) -> Path | None:
    """Find an image's label file: in the folder with `labels` in place of the last `images`, or beside it."""
    parts = list(folders.relative_parts(image)[:-1])
    image_depths = [depth for depth, part in enumerate(parts) if part.lower() == "images"]
    if image_depths:
        parts[image_depths[-1]] = "labels"
    else:
        parts.insert(0, "labels")
    for folder in (folders.source.joinpath(*parts), folders.images.joinpath(*parts), image.parent):
        if label_file := folders.find_in_folder(folder, f"{image.stem}.txt"):
            return label_file
    return None


def read_label_file(
    path: Path, folders: Folders, class_names: Mapping[str, str], has_keypoints: bool = False
) -> tuple[Annotation, ...]:
    """Return a label file's boxes, which run from 0 to 1.

    Args:
        class_names: Each class's name, by its number as text.
        has_keypoints: Whether a pose follows each box.
    """
    lines = folders.read_lines(path, MAX_BYTES)
    return tuple(_parse_line(line, class_names, has_keypoints, where) for where, line in lines if line)


def _parse_line(line: str, class_names: Mapping[str, str], has_keypoints: bool, where: str) -> Annotation:
    """Parse a line of a YOLO label file, such as "3 0.5 0.5 0.1 0.2", into a labelled box from 0 to 1.

    With `has_keypoints`, all that follows the box is ignored. `where` names the line in an error.
    """
    class_number, *values = (parse_number(word, "a value", where) for word in line.split())
    has_confidence = len(values) == 5 and 0 <= values[4] <= 1  # any other fifth value may be an angle
    if has_confidence or has_keypoints:
        values = values[:4]
    if len(values) < 4 or len(values) % 2 or max(map(abs, values)) > MAX_FRACTION:
        raise UserError(f"{where}: write a class number, then the centre, width and height, each from 0 to 1")

    # More than four values are an outline, or a rotated box's corners.
    box = box_from_centre(*values) if len(values) == 4 else box_around(values[0::2], values[1::2])
    label = class_names.get(f"{class_number:g}", "")
    return Annotation(box, label.strip())
