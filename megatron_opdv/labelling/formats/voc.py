"""Pascal VOC: one XML file a photo."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from megatron_opdv.data.split_names import split_named_strictly
from megatron_opdv.errors import UserError
from megatron_opdv.labelling.formats.files import Folders
from megatron_opdv.labelling.formats.splits import MAX_LIST_BYTES, split_of_folders, splits_by_member
from megatron_opdv.labelling.photos import (
    Annotation,
    Photo,
    Remark,
    box_around_rotated,
    missing,
    number,
    stated_size,
)

MAX_BYTES = 4 * 2**20


def read_voc(files: list[Path], folders: Folders) -> Iterator[Photo | Remark]:
    """Yield the photo of each XML file."""
    image_sets = cache(partial(_image_sets, folders))
    for path in files:
        root = _parse(path, folders)
        annotations = tuple(
            _annotation(element, f"{path}, object {position}")
            for position, element in enumerate(root.findall("object"), 1)
        )
        size = stated_size(_text(root, "size/width"), _text(root, "size/height"), path)
        names = [name for tag in ("filename", "path") if (name := _text(root, tag))]
        image = folders.image_of(path, names)
        if image is None:
            yield missing(_text(root, "filename") or path.stem, path)
            continue

        split = split_of_folders(folders, path)
        for folder in path.parents:
            if folder.name.lower() == "annotations" and folder.parent.is_relative_to(folders.source):
                name = path.relative_to(folder).with_suffix("").as_posix()
                split = image_sets(folder.parent).get(name, split)
        guessed = image.with_suffix("") != path.with_suffix("")
        yield Photo(image, annotations, size, split=split, listed_as=str(path), guessed=guessed)


def is_voc(path: Path, folders: Folders) -> bool:
    """Whether it is a whole Pascal VOC file, and no other XML."""
    try:
        _parse(path, folders)
    except UserError:
        return False
    return True


def _image_sets(folders: Folders, root: Path) -> dict[str, str]:
    """Return the split of each image that ImageSets/Main lists, by its name without a suffix."""
    listed: dict[str, set[str]] = defaultdict(set)
    for path in sorted([*root.glob("ImageSets/*.txt"), *root.glob("ImageSets/Main/*.txt")]):
        if split := split_named_strictly(path.stem):
            listed[split].update(line for _, line in folders.lines(path, MAX_LIST_BYTES) if line)
    return splits_by_member(listed)


def _parse(path: Path, folders: Folders) -> Element:
    try:
        root = ElementTree.fromstring(folders.read(path, MAX_BYTES))
    except DefusedXmlException:
        raise UserError(f"{path} declares XML entities, which are not read; remove its <!DOCTYPE>") from None
    except (ParseError, ValueError, LookupError) as error:
        raise UserError(f"{path} is not whole XML in UTF-8 ({error}); correct or remove it") from None
    if root.tag != "annotation":
        raise UserError(
            f"{path} is no Pascal VOC file: it starts with <{root.tag[:80]}>, not <annotation>. "
            "Export the boxes as Pascal VOC, move this file away, or pass --ignore-labels."
        )
    return root


def _text(element: Element, name: str) -> str:
    return element.findtext(name, "").strip()


def _annotation(element: Element, where: str) -> Annotation:
    x1, y1, x2, y2 = (
        number(element.findtext(f"bndbox/{name}"), f"<{name}>", where)
        for name in ("xmin", "ymin", "xmax", "ymax")
    )
    rotation = 0.0
    for attribute in element.findall("attributes/attribute"):
        if _text(attribute, "name") == "rotation":
            rotation = number(_text(attribute, "value"), "the rotation", where)
    return Annotation(box_around_rotated((x1, y1, x2, y2), rotation), _text(element, "name"))
