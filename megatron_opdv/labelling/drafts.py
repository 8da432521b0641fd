"""One photo's regions, each with its marked copy of the image: rows that lack only a question."""

import hashlib
import math
import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from megatron_opdv.data.boxes import Size, crop_box
from megatron_opdv.data.images import image_size, is_turned, load_image
from megatron_opdv.data.types import Box
from megatron_opdv.errors import RowError
from megatron_opdv.labelling.formats.pdf import render_page
from megatron_opdv.labelling.marks import drawn_boxes, grown, line_width, save_marked
from megatron_opdv.labelling.photos import UNREADABLE, Photo, Remark
from megatron_opdv.labelling.regions import MAX_SHARE, propose

_CANDIDATES = 10  # regions are drawn from this many, or forms of one layout would all give their heading
_LOSSY = (".jpg", ".jpeg", ".jfif", ".webp", ".avif")
_PNG_PIXELS, _JPEG_SIDE = 2**20, 65_500  # a larger PNG is slow to write; JPEG holds no longer side


@dataclass
class Region:
    image: Path  # with the red box
    bbox: Box  # what the teacher sees of it
    label: str | None
    where: str
    rows: list[dict[str, object]] = field(default_factory=list)  # each with a `problem`
    left_out: list[Remark] = field(default_factory=list)


@dataclass
class Draft:
    photo: Photo | None
    identity: str = ""  # the same for copies of one photo
    regions: list[Region] = field(default_factory=list)
    left_out: list[Remark] = field(default_factory=list)
    notes: list[Remark] = field(default_factory=list)


@dataclass(frozen=True)
class Drafter:
    folder: Path  # for the marked images
    regions: int  # to propose on a bare image
    seed: int
    for_model: bool  # whether a model will ask about the regions

    def __call__(self, index: int, photo: Photo | Remark) -> Draft:
        if isinstance(photo, Remark):
            return Draft(None, left_out=[photo])
        if photo.annotations == ():
            return Draft(photo, left_out=[Remark("images with no box", photo.where)])
        try:
            if fault := _size_fault(photo):
                return Draft(photo, left_out=[fault])
            image = render_page(photo.path, photo.page) if photo.page else load_image(photo.path)
        except RowError as error:
            return Draft(photo, left_out=[Remark(UNREADABLE, str(error))])
        draft = Draft(photo, _identity(photo, image))
        small = photo.path.suffix.lower() not in _LOSSY and math.prod(image.size) <= _PNG_PIXELS
        suffix = "png" if small or max(image.size) > _JPEG_SIDE else "jpg"
        found = (
            self._annotated(photo, image.size, draft)
            if photo.annotations
            else self._bare(photo, image, draft)
        )
        for place, (mark, bbox, label) in enumerate(found):
            path = self.folder / f"{index // 1000:03d}" / f"{index:06d}_{place}.{suffix}"
            path.parent.mkdir(parents=True, exist_ok=True)
            save_marked(image, mark, path)
            draft.regions.append(Region(path, bbox, label, f"{photo.where}, box {list(bbox)}"))
        return draft

    def _annotated(
        self, photo: Photo, size: Size, draft: Draft
    ) -> Iterator[tuple[Box | None, Box, str | None]]:
        if is_turned(photo.path):
            note = "images that EXIF turns; their boxes are taken as drawn on the upright image"
            draft.notes.append(Remark(note, photo.where))
        labels: dict[Box, list[str]] = defaultdict(list)
        for box, label, crowd in photo.annotations or ():
            where = f"{photo.where}, box [{', '.join(f'{value:g}' for value in box)}]"
            clipped = _in_pixels(box, size, photo.fractions)
            reasons = {
                "boxes around a crowd": crowd,
                "boxes whose class has no name": not label,
                "boxes that are empty or outside their image": clipped[0] == clipped[2]
                or clipped[1] == clipped[3],
                "boxes that repeat another": label in labels.get(clipped, ()),
                "boxes over a tenth of their image, which need no zoom": self.for_model
                and _is_large(clipped, size),
            }
            if reason := next(filter(reasons.get, reasons), None):
                draft.left_out.append(Remark(reason, where))
            else:
                labels[clipped].append(label)
        for box, names in labels.items():
            if len(names) > 1:
                reason = "boxes that coincide with one of another label, so that one question fits both"
                draft.left_out += [
                    Remark(reason, f"{photo.where}, box {list(box)}: {name!r}") for name in names
                ]
                continue
            cut = crop_box(box, size, photo.where)
            if self.for_model:  # which must see the line to ask about "the red box"
                box = grown(cut, 2 * line_width(size), size)
            elif max(box) < 1.5:  # would be read as a box from 0 to 1
                box = cut
            yield cut, box, names[0]

    def _bare(
        self, photo: Photo, image: Image.Image, draft: Draft
    ) -> Iterator[tuple[Box | None, Box, str | None]]:
        width, drawn = line_width(image.size), drawn_boxes(image)
        if len(drawn) > 1:
            reason = "images that have several red boxes already, so that a question would fit several places"
            draft.left_out.append(Remark(reason, photo.where))
        elif drawn:
            draft.notes.append(
                Remark("images that have a red box already, which is their region", photo.where)
            )
            yield None, grown(drawn[0], width, image.size), None
        elif boxes := propose(image, max(self.regions, _CANDIDATES)):
            for box in random.Random(f"{self.seed}/{draft.identity}").sample(
                boxes, min(self.regions, len(boxes))
            ):
                yield grown(box, width, image.size), grown(box, 3 * width, image.size), None
        else:
            draft.left_out.append(Remark("images with no small detail that stands out", photo.where))


def _size_fault(photo: Photo) -> Remark | None:
    if photo.size is None or (size := image_size(photo.path)) == photo.size:
        return None
    detail = (
        f"{photo.where} is {size[0]} x {size[1]}, and its annotation says {photo.size[0]} x {photo.size[1]}"
    )
    if size == photo.size[::-1] and is_turned(photo.path):
        return Remark("images annotated before EXIF turned them; remove their EXIF orientation", detail)
    return Remark("images of another size than their annotation states; use the annotated files", detail)


def _identity(photo: Photo, image: Image.Image) -> str:
    original, found, _ = photo.path.name.partition(".rf.")  # as Roboflow names a photo's augmented copies
    return hashlib.sha256(ascii(original).encode() if found else image.tobytes()).hexdigest()[:16]


def _in_pixels(box: Box, size: Size, fractions: bool) -> Box:
    """Corners in order, within the image, without the rounding error of YOLO's decimals."""

    def span(axis: int) -> list[float]:
        values = (value * size[axis] if fractions else value for value in box[axis::2])
        rounded = sorted(round(min(max(value, 0), size[axis]), 2) for value in values)
        return [int(value) if value == int(value) else value for value in rounded]

    (x1, x2), (y1, y2) = span(0), span(1)
    return x1, y1, x2, y2


def _is_large(box: Box, size: Size) -> bool:
    return (box[2] - box[0]) * (box[3] - box[1]) > MAX_SHARE * math.prod(size)
