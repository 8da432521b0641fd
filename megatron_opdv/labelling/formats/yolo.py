"""YOLO with a data.yaml, which names the classes and each split's images."""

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
from megatron_opdv.labelling.photos import Photo, Remark, missing

MAX_BYTES = 256 * 2**10


def read_yolo(path: Path, folders: Folders) -> Iterator[Photo | Remark]:
    """Yield each photo that a data.yaml lists, once."""
    settings = read_settings(path, folders)
    names = settings["names"]
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    if not all(isinstance(name, str) for name in names.values()):
        raise UserError(f"{path}: each of `names` must be one text")

    # Hashes take less memory than paths.
    listed: dict[str, set[int]] = defaultdict(set)
    for split, image in _images(path, settings, folders):
        listed[split].add(hash(image))
    splits = splits_by_member(listed)

    seen: set[int] = set()
    label_folders = set()
    for _, image in _images(path, settings, folders):
        if hash(image) in seen:
            continue
        seen.add(hash(image))
        if isinstance(image, Remark):
            yield image
            continue
        labels = find_label_file(image, folders)
        if labels:
            seen.add(hash(labels))
            label_folders.add(labels.parent)
        boxes = read_label_file(labels, folders, names, "kpt_shape" in settings) if labels else ()
        yield Photo(folders.inside(image), boxes, fractions=True, split=splits[hash(image)])

    # labels/val is looked at too where only labels/train is listed.
    for folder in list(label_folders):
        if folder.parent.name == "labels":
            label_folders.update(filter(Path.is_dir, folder.parent.iterdir()))
    for folder in sorted(label_folders):
        for file in sorted(folder.glob("[!.]*.txt")):
            if file.name != "classes.txt" and hash(file) not in seen:
                yield Remark(NO_IMAGE, str(file))


def read_settings(path: Path, folders: Folders) -> dict[str, Any]:
    """Return what a data.yaml holds. Any other file is a UserError."""
    try:
        # This loader runs nothing and leaves every value as text, so a class named `no` or `007` stays so.
        content = yaml.load(folders.read(path, MAX_BYTES), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not YAML in UTF-8 ({' '.join(str(error).split())}); correct it") from None
    if not isinstance(content, dict) or not isinstance(content.get("names"), list | dict):
        raise UserError(
            f"{path} lists no `names`; give YOLO's data.yaml, with `train` and the classes' `names`"
        )
    return content


def _entries(path: Path, settings: dict[str, Any]) -> list[tuple[str, str]]:
    """Return each folder or list of images with its split, those for training first."""
    entries = []
    for key, value in settings.items():
        split = split_named_strictly(key)
        if split is None and value == f"{key}.txt":  # how CVAT lists a subset of any other name
            split = "train"
        if split is None:
            continue
        for entry in value if isinstance(value, list) else [value]:
            if not isinstance(entry, str):
                raise UserError(f"{path}: `{key}` must hold paths")
            if entry not in ("", "null", "~"):
                entries.append((split, entry))
    if not entries:
        raise UserError(f"{path} names no images; add a line such as `train: images/train`")
    return sorted(entries, key=lambda entry: SPLITS.index(entry[0]))


def _images(path: Path, settings: dict[str, Any], folders: Folders) -> Iterator[tuple[str, Path | Remark]]:
    """Yield each listed image with its split."""
    root = settings.get("path", "")
    if not isinstance(root, str):
        raise UserError(f"{path}: `path` must hold a path")
    bases = [folders.images, folders.source]
    with suppress(UserError):  # `path` often names where its author kept the data
        if found := folders.find(root, bases, path):
            bases.insert(0, found)

    for split, entry in _entries(path, settings):
        found = bases[0] if entry.strip("/\\") == "." else folders.find(entry, bases, path)
        if found is None:
            reason = "folders that were not found (--images names their parent)"
            yield split, Remark(reason, f"{path}: {entry[:200]!r}")
        elif found.is_dir():
            for image in filter(is_image, folders.walk(found)):
                yield split, image
        else:
            for where, name in folders.lines(found, MAX_LIST_BYTES):
                if name:
                    yield split, folders.find(name, [found.parent, *bases], where) or missing(name, where)
