"""YOLO with a data.yaml, which names the classes and each split's images.

A `Remark` is yielded in place of a photo, and tells the user why something is left out.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from megatron_opdv.data.split_names import SPLITS, split_named_strictly
from megatron_opdv.errors import UserError
from megatron_opdv.labelling.formats.files import Folders, is_image
from megatron_opdv.labelling.formats.splits import MAX_LIST_BYTES, splits_by_member
from megatron_opdv.labelling.formats.yolo_labels import NO_IMAGE, find_label_file, read_label_file
from megatron_opdv.labelling.photos import Annotation, Entry, Photo, Remark, image_not_found

MAX_BYTES = 256 * 2**10
_YAML_NULLS = ("", "null", "~")


def read_yolo(path: Path, folders: Folders) -> Iterator[Entry]:
    """Yield each photo that a data.yaml lists, once, with the boxes of its label file, if it has one.

    Remarks are yielded for images and folders that are missing, and for label files of no listed image.
    """
    settings = read_settings(path, folders)
    class_names = _class_names(path, settings)
    has_keypoints = "kpt_shape" in settings

    # The images are listed twice and held as hashes, which take less memory than paths.
    listed: dict[str, set[int]] = defaultdict(set)
    for split, image in _listed_images(path, settings, folders):
        listed[split].add(hash(image))
    splits = splits_by_member(listed)

    seen: set[int] = set()  # of images and of label files
    label_folders = set()
    for _, image in _listed_images(path, settings, folders):
        if hash(image) in seen:
            continue
        seen.add(hash(image))
        if isinstance(image, Remark):
            yield image
            continue
        annotations: tuple[Annotation, ...] = ()
        label_file = find_label_file(image, folders)
        if label_file:
            seen.add(hash(label_file))
            label_folders.add(label_file.parent)
            annotations = read_label_file(label_file, folders, class_names, has_keypoints)
        yield Photo(folders.require_inside(image), annotations, fractions=True, split=splits[hash(image)])

    for label_file in _all_label_files(label_folders):
        if hash(label_file) not in seen:
            yield Remark(NO_IMAGE, str(label_file))


def read_settings(path: Path, folders: Folders) -> dict[str, Any]:
    """Return what a data.yaml holds. Any other file is a UserError."""
    data = folders.read_bytes(path, MAX_BYTES)
    try:
        # This loader runs nothing and leaves every value as text, so a class named `no` or `007` stays so.
        content = yaml.load(data, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).split())
        fix = "correct it"
        if "\N{NO-BREAK SPACE}".encode() in data:  # no editor shows it, and YAML's message does not either
            fix += ", and replace its no-break spaces by plain ones"
        raise UserError(f"{path} is not YAML in UTF-8 ({cause}); {fix}") from None
    if not isinstance(content, dict) or not isinstance(content.get("names"), list | dict):
        raise UserError(
            f"{path} lists no `names`; give YOLO's data.yaml, with `train` and the classes' `names`"
        )
    return content


def _class_names(path: Path, settings: dict[str, Any]) -> dict[str, str]:
    """Return each class's name, by its number as text."""
    names = settings["names"]
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    if not all(isinstance(name, str) for name in names.values()):
        raise UserError(f"{path}: each of `names` must be one text")
    return names


def _all_label_files(label_folders: set[Path]) -> Iterator[Path]:
    """Yield the .txt label files in these folders, and in their siblings below a folder named `labels`."""
    with_siblings = set(label_folders)
    for folder in label_folders:
        if folder.parent.name == "labels":
            with_siblings.update(filter(Path.is_dir, folder.parent.iterdir()))
    for folder in sorted(with_siblings):
        for file in sorted(folder.glob("[!.]*.txt")):
            if file.name != "classes.txt":
                yield file


def _split_paths(path: Path, settings: dict[str, Any]) -> list[tuple[str, str]]:
    """Return each split with the path of a folder or a list of its images, those for training first."""
    split_paths = []
    for key, value in settings.items():
        split = split_named_strictly(key)
        if split is None and value == f"{key}.txt":  # how CVAT lists a subset of any other name
            split = "train"
        if split is None:
            continue
        names = value if isinstance(value, list) else [value]
        for name in names:
            if not isinstance(name, str):
                raise UserError(f"{path}: `{key}` must hold paths")
            if name not in _YAML_NULLS:
                split_paths.append((split, name))
    if not split_paths:
        raise UserError(f"{path} names no images; add a line such as `train: images/train`")
    return sorted(split_paths, key=lambda pair: SPLITS.index(pair[0]))


def _listed_images(
    path: Path, settings: dict[str, Any], folders: Folders
) -> Iterator[tuple[str, Path | Remark]]:
    """Yield each image of a data.yaml with its split. A remark stands for what was not found."""
    bases = _base_folders(path, settings, folders)
    for split, name in _split_paths(path, settings):
        is_base_itself = name.strip("/\\") == "."
        target = bases[0] if is_base_itself else folders.find(name, bases, path)
        if target is None:
            reason = "folders that were not found (--images names their parent)"
            yield split, Remark(reason, f"{path}: {name[:200]!r}")
        elif target.is_dir():
            for image in filter(is_image, folders.walk(target)):
                yield split, image
        else:
            for entry in _images_in_list(target, bases, folders):
                yield split, entry


def _base_folders(path: Path, settings: dict[str, Any], folders: Folders) -> list[Path]:
    """Return the folders that a data.yaml's paths may be relative to, the likeliest first."""
    root_name = settings.get("path", "")
    if not isinstance(root_name, str):
        raise UserError(f"{path}: `path` must hold a path")
    bases = [folders.images, folders.source]
    with suppress(UserError):  # `path` often names where its author kept the data
        if root := folders.find(root_name, bases, path):
            bases.insert(0, root)
    return bases


def _images_in_list(list_file: Path, bases: list[Path], folders: Folders) -> Iterator[Path | Remark]:
    """Yield the image that each line of a file such as train.txt names, or a remark if it is missing.

    A line's path may be relative to the file's own folder, or to one of `bases`.
    """
    for where, name in folders.read_lines(list_file, MAX_LIST_BYTES):
        if name:
            image = folders.find(name, [list_file.parent, *bases], where)
            yield image or image_not_found(name, where)
