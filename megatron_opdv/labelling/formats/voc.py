"""Pascal VOC: one XML file a photo."""

from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from megatron_opdv.errors import UserError
from megatron_opdv.labelling.formats.files import IMAGE_SUFFIXES, Folders, is_image
from megatron_opdv.labelling.photos import Annotation, Photo, Remark, missing, number, stated_size

MAX_BYTES = 4 * 2**20


def read_voc(folders: Folders) -> Iterator[Photo | Remark]:
    used = set()
    for path in folders.walk(folders.source):
        if path.suffix.lower() != ".xml":
            continue
        root = _parse(path, folders)
        annotations = tuple(
            _annotation(each, f"{path}, object {place}")
            for place, each in enumerate(root.findall("object"), 1)
        )
        size = stated_size(_text(root, "size/width"), _text(root, "size/height"), path)
        if image := _image(path, root, folders):
            used.add(hash(image))
            yield Photo(image, annotations, size)
        else:
            yield missing(_text(root, "filename") or path.stem, path)
    for path in folders.walk(folders.images):
        if is_image(path) and hash(path) not in used:
            yield Photo(path, ())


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
            "Export the boxes as Pascal VOC, or move this file away."
        )
    return root


def _text(element: Element, name: str) -> str:
    return element.findtext(name, "").strip()


def _annotation(element: Element, where: str) -> Annotation:
    x1, y1, x2, y2 = (
        number(element.findtext(f"bndbox/{name}"), f"<{name}>", where)
        for name in ("xmin", "ymin", "xmax", "ymax")
    )
    return Annotation((x1, y1, x2, y2), _text(element, "name"))


def _image(path: Path, root: Element, folders: Folders) -> Path | None:
    """The image named like the XML file comes first: renaming a pair leaves <filename> stale."""
    parts = path.parent.relative_to(folders.source).parts
    bases = [folders.images.joinpath(*parts)]
    for place in range(len(parts)):  # Annotations/a/1.xml goes with JPEGImages/a/1.jpg
        bases += [
            folders.images.joinpath(*parts[:place], name, *parts[place + 1 :])
            for name in ("JPEGImages", "images")
        ]
    bases += [bases[0] / "JPEGImages", bases[0] / "images", folders.images]
    names = [name for tag in ("filename", "path") if (name := _text(root, tag))]
    stated = [suffix for name in names if (suffix := PureWindowsPath(name).suffix).lower() in IMAGE_SUFFIXES]
    for base in filter(Path.is_dir, bases):
        for suffix in (*stated, *IMAGE_SUFFIXES):
            if found := folders.in_folder(base, path.stem + suffix):
                return found
    return next(filter(None, (folders.find(name, bases, path) for name in names)), None)
