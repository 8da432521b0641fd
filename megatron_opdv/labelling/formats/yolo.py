"""YOLO: a data.yaml with the classes and the image folders, and a text file of boxes for each photo."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from megatron_opdv.errors import UserError
from megatron_opdv.labelling.formats.files import Folders, is_image
from megatron_opdv.labelling.photos import Annotation, Photo, Remark, missing, number

MAX_YAML_BYTES, MAX_LABEL_BYTES, MAX_LIST_BYTES = 256 * 2**10, 4 * 2**20, 256 * 2**20


def read_yolo(path: Path, folders: Folders) -> Iterator[Photo | Remark]:
    settings = _settings(path, folders)
    names = settings["names"]
    names = {str(place): name for place, name in enumerate(names)} if isinstance(names, list) else names
    if not all(isinstance(name, str) for name in names.values()):
        raise UserError(f"{path}: each of `names` must be one text")
    seen: set[int] = set()  # `val` often repeats `train`. Hashes take less memory than paths.
    label_folders = set()
    for image in _images(path, settings, folders):
        if isinstance(image, Remark):
            yield image
        elif hash(image) not in seen:
            seen.add(hash(image))
            labels = _label_file(image, folders)
            if labels:
                seen.add(hash(labels))
                label_folders.add(labels.parent)
            lines = _lines(labels, folders, MAX_LABEL_BYTES) if labels else ()
            boxes = (_annotation(line, names, "kpt_shape" in settings, where) for where, line in lines)
            yield Photo(folders.inside(image), tuple(boxes), fractions=True)
    for folder in sorted(label_folders):
        for name in sorted(os.listdir(folder)):  # noqa: PTH208
            if name.endswith(".txt") and name != "classes.txt" and hash(folder / name) not in seen:
                yield Remark("label files with no listed image", str(folder / name))


def _settings(path: Path, folders: Folders) -> dict[str, Any]:
    try:
        # This loader runs nothing and leaves every value as text, so a class named `no` or `007` stays so.
        settings = yaml.load(folders.read(path, MAX_YAML_BYTES), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not YAML in UTF-8 ({' '.join(str(error).split())}); correct it") from None
    if not isinstance(settings, dict) or not isinstance(settings.get("names"), list | dict):
        raise UserError(
            f"{path} lists no `names`; give YOLO's data.yaml, with `train` and the classes' `names`"
        )
    return settings


def _images(path: Path, settings: dict[str, Any], folders: Folders) -> Iterator[Path | Remark]:
    entries = []
    for split in ("train", "val", "valid", "test"):
        value = settings.get(split, "")
        entries += value if isinstance(value, list) else [value]
    root = settings.get("path", "")
    if not all(isinstance(entry, str) for entry in (root, *entries)):
        raise UserError(f"{path}: `path`, `train`, `val` and `test` must hold paths")
    entries = [entry for entry in dict.fromkeys(entries) if entry not in ("", "null", "~")]
    if not entries:
        raise UserError(f"{path} names no images; add a line such as `train: images/train`")
    bases = [folders.images, folders.source]
    with suppress(UserError):  # `path` often names where its author kept the data
        bases[:0] = filter(None, [folders.find(root, bases, path)])
    for entry in entries:
        found = bases[0] if entry.strip("/\\") == "." else folders.find(entry, bases, path)
        if found is None:
            yield Remark(
                "folders that were not found (--images names their parent)", f"{path}: {entry[:200]!r}"
            )
        elif found.is_dir():
            yield from filter(is_image, folders.walk(found))
        else:
            for where, name in _lines(found, folders, MAX_LIST_BYTES):
                yield folders.find(name, [found.parent, *bases], where) or missing(name, where)


def _label_file(image: Path, folders: Folders) -> Path | None:
    """In the folder with `labels` in place of the last `images`, or beside the image."""
    homes = (folders.images, folders.source, image.parent)
    parts = image.parent.relative_to(next(filter(image.is_relative_to, homes))).parts
    places = [place for place, part in enumerate(parts) if part.lower() == "images"]
    mirrored = (*parts[: places[-1]], "labels", *parts[places[-1] + 1 :]) if places else ("labels", *parts)
    for folder in (folders.source.joinpath(*mirrored), folders.images.joinpath(*mirrored), image.parent):
        if found := folders.in_folder(folder, f"{image.stem}.txt"):
            return found
    return None


def _lines(path: Path, folders: Folders, limit: int) -> Iterator[tuple[str, str]]:
    try:
        text = folders.read(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    return (
        (f"{path}, line {place}", line) for place, line in enumerate(text.splitlines(), 1) if line.strip()
    )


def _annotation(line: str, names: dict[str, str], keypoints: bool, where: str) -> Annotation:
    kind, *values = (number(word, "a value", where) for word in line.split())
    if len(values) == 5 or keypoints:  # a confidence, or a pose, follows the box
        values = values[:4]
    if len(values) < 4 or len(values) % 2 or max(map(abs, values)) > 1.5:
        raise UserError(f"{where}: write a class number, then the centre, width and height, each from 0 to 1")
    if len(values) == 4:
        x, y, width, height = values
        box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    else:  # an outline, or a rotated box's corners
        box = min(values[0::2]), min(values[1::2]), max(values[0::2]), max(values[1::2])
    return Annotation(box, names.get(f"{kind:g}", "").strip())
