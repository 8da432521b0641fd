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
    Entry,
    Photo,
    box_around_rotated,
    clean_name,
    image_not_found,
    parse_number,
    stated_size,
)

MAX_BYTES = 4 * 2**20


def read_voc(files: list[Path], folders: Folders) -> Iterator[Entry]:
    """Yield the photo of each XML file, or a remark if its image is missing."""
    read_image_sets = cache(partial(_read_image_sets, folders))
    for path in files:
        root = _parse(path, folders)
        annotations = []
        for position, element in enumerate(root.findall("object"), 1):
            annotations.append(_annotation(element, f"{path}, object {position}"))
        size = stated_size(_text(root, "size/width"), _text(root, "size/height"), path)

        filename = _text(root, "filename")
        stated_names = [name for name in (filename, _text(root, "path")) if name]
        image = folders.find_image_of(path, stated_names)
        if image is None:
            yield image_not_found(filename or path.stem, path)
            continue

        # The lists in ImageSets/, beside Annotations/, take precedence over the names of folders.
        split = split_of_folders(folders, path)
        for folder in path.parents:
            if folder.name.lower() == "annotations" and folder.parent.is_relative_to(folders.source):
                name = path.relative_to(folder).with_suffix("").as_posix()
                split = read_image_sets(folder.parent).get(clean_name(name), split)
        yield Photo(
            path=image,
            annotations=tuple(annotations),
            size=size,
            split=split,
            listed_as=str(path),
            # True unless the image lies beside this file, under the same name.
            guessed=image.with_suffix("") != path.with_suffix(""),
        )


def is_voc(path: Path, folders: Folders) -> bool:
    """Whether it is a whole Pascal VOC file, and no other XML."""
    try:
        _parse(path, folders)
    except UserError:
        return False
    return True


def _read_image_sets(folders: Folders, root: Path) -> dict[str, str]:
    """Return the split of each image that ImageSets/Main lists, by its name without a suffix."""
    listed: dict[str, set[str]] = defaultdict(set)
    for path in sorted([*root.glob("ImageSets/*.txt"), *root.glob("ImageSets/Main/*.txt")]):
        if split := split_named_strictly(path.stem):
            lines = folders.read_lines(path, MAX_LIST_BYTES)
            listed[split].update(clean_name(name) for _, name in lines if name)
    return splits_by_member(listed)


def _parse(path: Path, folders: Folders) -> Element:
    """Return a file's <annotation>. Any other XML is a UserError."""
    try:
        root = ElementTree.fromstring(folders.read_bytes(path, MAX_BYTES))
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
    """Return an <object>'s name and box, or the upright box around it if CVAT rotated it."""
    x1, y1, x2, y2 = (
        parse_number(element.findtext(f"bndbox/{name}"), f"<{name}>", where)
        for name in ("xmin", "ymin", "xmax", "ymax")
    )
    rotation = 0.0
    for attribute in element.findall("attributes/attribute"):
        if _text(attribute, "name") == "rotation":
            rotation = parse_number(_text(attribute, "value"), "the rotation", where)
    box = box_around_rotated((x1, y1, x2, y2), rotation)
    return Annotation(box, _text(element, "name"))
