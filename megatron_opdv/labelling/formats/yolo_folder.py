"""YOLO with no data.yaml, as Label Studio, LabelImg, CVAT and Darknet keep it."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

from megatron_opdv.data.split_names import split_named_strictly
from megatron_opdv.errors import UserError
from megatron_opdv.labelling.formats.files import Folders, is_image
from megatron_opdv.labelling.formats.splits import MAX_LIST_BYTES, split_of_folders, splits_by_member
from megatron_opdv.labelling.formats.yolo_labels import MAX_BYTES, NO_IMAGE, find_label_file, read_label_file
from megatron_opdv.labelling.photos import Entry, Photo, Remark

_NAMES_FILE = re.compile(r"classes\.txt|labels\.txt|.+\.names|.+\.labels", re.IGNORECASE)
# "3 0.5 0.5 0.1 0.2"
_BOX_LINE = re.compile(
    rb"""
    (\xef\xbb\xbf)? \s*                 # a byte order mark, blank lines
    \d+ (\.0+)?                         # the class
    ( [ \t]+ -?[\d.][\d.eE+-]* ){4}     # the box
    """,
    re.VERBOSE,
)


def is_label_file(path: Path) -> bool:
    """Whether it is a text file that starts with a class number and a box."""
    if path.suffix.lower() != ".txt" or not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(_BOX_LINE.match(file.read(256)))


def read_yolo_folder(files: list[Path], folders: Folders) -> Iterator[Entry]:
    """Yield each image with the boxes of its label file. `files` are all those of the source folder.

    An image with no label file has no boxes. A label file with no image gives a `Remark`, which tells the
    user that it is left out.
    """
    images = list(filter(is_image, folders.walk(folders.images)))
    label_files = list(filter(is_label_file, files))
    names_files = [file for file in files if _NAMES_FILE.fullmatch(file.name)]
    read_names = cache(partial(_read_names, folders))
    splits = _listed_splits(files, images, folders)
    by_stem = _label_files_by_unique_stem(label_files, images)

    used = set()
    for image in images:
        label_file = find_label_file(image, folders) or by_stem.get(image.stem)
        if label_file is None:
            yield Photo(folders.require_inside(image), annotations=())
            continue
        used.add(label_file)
        class_names = read_names(_nearest_names_file(label_file, names_files))
        annotations = read_label_file(label_file, folders, class_names)
        split = splits.get(image) or split_of_folders(folders, label_file)
        yield Photo(folders.require_inside(image), annotations, fractions=True, split=split)
    for file in label_files:
        if file not in used:
            yield Remark(NO_IMAGE, str(file))


def _label_files_by_unique_stem(label_files: list[Path], images: list[Path]) -> dict[str, Path]:
    """Return, by stem, each label file whose stem belongs to exactly one label file and one image.

    This pairs labels and images that lie in folders of any names.
    """
    image_stems = Counter(image.stem for image in images)
    label_stems = Counter(file.stem for file in label_files)
    return {file.stem: file for file in label_files if label_stems[file.stem] == image_stems[file.stem] == 1}


def _nearest_names_file(label_file: Path, names_files: list[Path]) -> Path:
    """Return the list of classes that is nearest above a label file, or else the source's only one."""
    for folder in label_file.parents:
        for file in names_files:
            if file.parent == folder:
                return file
    if len(names_files) == 1:
        return names_files[0]
    raise UserError(
        f"{label_file} holds YOLO boxes, but no file beside or above it names their classes. "
        "Add a classes.txt with one name a line, or pass --ignore-labels to read the images alone."
    )


def _read_names(folders: Folders, path: Path) -> dict[str, str]:
    """Return each class's name by its number as text, from a file with one name a line.

    Label Studio's notes.json, if it lies beside that file, is read in its place. A blank line before the last
    name is a UserError.
    """
    notes = path.with_name("notes.json")
    if notes.exists():
        return _read_label_studio_notes(folders, notes)

    lines = list(folders.read_lines(path, MAX_BYTES))
    while lines and not lines[-1][1]:  # blank lines at the end
        lines.pop()
    for where, name in lines:
        if not name:
            raise UserError(
                f"{where} is empty, and tools differ on whether that is a class; remove or name it"
            )
    return {str(index): name for index, (_, name) in enumerate(lines)}


def _read_label_studio_notes(folders: Folders, path: Path) -> dict[str, str]:
    """Read the classes from Label Studio's notes.json, which alone shows the gaps in their numbers."""
    try:
        categories = json.loads(folders.read_bytes(path, MAX_BYTES))["categories"]
        return {str(category["id"]): str(category["name"]) for category in categories}
    except (ValueError, LookupError, TypeError, RecursionError):
        raise UserError(f"{path} has no `categories` with `id` and `name`; correct or remove it") from None


def _listed_splits(files: list[Path], images: list[Path], folders: Folders) -> dict[Path, str]:
    """Return the split of each image that a train.txt, valid.txt or test.txt lists."""
    image_folders = list(dict.fromkeys(image.parent for image in images))
    listed: dict[str, set[Path]] = defaultdict(set)
    for file in files:
        split = split_named_strictly(file.stem) if file.suffix == ".txt" else None
        if split is None or is_label_file(file):
            continue
        for where, name in folders.read_lines(file, MAX_LIST_BYTES):
            image = folders.find(name, [file.parent, folders.images], where)
            if image is None and len(image_folders) == 1:
                image = folders.find(name, image_folders, where)
            if image:
                listed[split].add(image)
    return splits_by_member(listed)
