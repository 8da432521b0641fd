"""One photo's regions, each with its marked copy of the image: rows that lack only a question."""

import math
import random
import threading
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from megatron_opdv.data.boxes import crop_box
from megatron_opdv.data.collection.image_identity import image_keys
from megatron_opdv.data.images import image_size, load_image, naming_memory_errors
from megatron_opdv.data.types import Box
from megatron_opdv.errors import RowError
from megatron_opdv.labelling.boxes import labelled_boxes, orientation_of_boxes
from megatron_opdv.labelling.formats.files import LOSSY_SUFFIXES
from megatron_opdv.labelling.formats.pdf import render_page
from megatron_opdv.labelling.marks import Frame, drawn_boxes, frame_around, grown, line_width, save_marked
from megatron_opdv.labelling.photos import UNREADABLE, Photo, Remark
from megatron_opdv.labelling.regions import propose

_CANDIDATES = 10  # regions are drawn from this many, or forms of one layout would all give their heading
_PNG_PIXELS = 2**20  # a larger PNG is slow to write
_JPEG_SIDE = 65_500  # JPEG holds no longer side
_HUGE_PIXELS = 50_000_000
_ONE_HUGE_IMAGE = threading.Lock()  # each takes gigabytes


@dataclass
class Region:
    image: Path  # with the red box
    bbox: Box
    margin: int  # the teacher sees this many pixels around `bbox`, and so the red line
    label: str | None
    where: str
    rows: list[dict[str, object]] = field(default_factory=list)  # each with a `problem`
    left_out: list[Remark] = field(default_factory=list)


@dataclass
class Draft:
    photo: Photo | None
    keys: list[str] = field(default_factory=list)  # copies of one photo share one
    regions: list[Region] = field(default_factory=list)
    left_out: list[Remark] = field(default_factory=list)
    notes: list[Remark] = field(default_factory=list)


class _Found(NamedTuple):
    """A region before its image is saved."""

    frame: Frame | None  # None where the image has its red box already
    bbox: Box
    margin: int = 0
    label: str | None = None


def load_photo(photo: Photo) -> Image.Image:
    return render_page(photo.path, photo.page) if photo.page else load_image(photo.path)


@dataclass(frozen=True)
class Drafter:
    folder: Path  # for the marked images
    regions: int  # to propose on a bare image
    seed: int
    for_model: bool  # whether a model will ask about the regions
    boxes_on: str | None  # as --boxes-on

    def __call__(self, index: int, photo: Photo | Remark) -> Draft:
        """Find the regions of the source's entry `index`, and save a marked image for each."""
        if isinstance(photo, Remark):
            return Draft(None, left_out=[photo])
        if photo.annotations == ():
            return Draft(photo, left_out=[Remark("images with no box", photo.where)])
        try:
            huge = not photo.page and math.prod(image_size(photo.path)) > _HUGE_PIXELS
            with _ONE_HUGE_IMAGE if huge else nullcontext(), naming_memory_errors(photo.path):
                return self._draft(index, photo)
        except RowError as error:
            return Draft(photo, left_out=[Remark(UNREADABLE, str(error))])

    def _draft(self, index: int, photo: Photo) -> Draft:
        orientation = orientation_of_boxes(photo, self.boxes_on) if photo.annotations else 1
        if isinstance(orientation, Remark):
            return Draft(photo, left_out=[orientation])
        image = load_photo(photo)
        draft = Draft(photo, image_keys(image, photo.path.name))
        if photo.annotations:
            regions = self._annotated(photo, image, orientation, draft)
        else:
            regions = self._bare(photo, image, draft)

        small = photo.path.suffix.lower() not in LOSSY_SUFFIXES and math.prod(image.size) <= _PNG_PIXELS
        suffix = "png" if small or max(image.size) > _JPEG_SIDE else "jpg"
        for number, found in enumerate(regions):
            path = self.folder / f"{index // 1000:03d}" / f"{index:06d}_{number}.{suffix}"
            path.parent.mkdir(parents=True, exist_ok=True)
            save_marked(image, found.frame, path)
            where = f"{photo.where}, box {list(found.bbox)}"
            draft.regions.append(Region(path, found.bbox, found.margin, found.label, where))
        return draft

    def _annotated(
        self, photo: Photo, image: Image.Image, orientation: int, draft: Draft
    ) -> Iterator[_Found]:
        labels, left_out = labelled_boxes(photo, image.size, orientation, small_only=self.for_model)
        draft.left_out += left_out
        for box, label in labels.items():
            cut = crop_box(box, image.size, photo.where)
            if self.for_model:
                yield _framed(image, cut)
                continue
            frame = frame_around(image, cut)
            bbox = cut if max(box) < 1.5 else box  # or it would be read as a box from 0 to 1
            yield _Found(frame, bbox, frame.margin(image.size), label)

    def _bare(self, photo: Photo, image: Image.Image, draft: Draft) -> Iterator[_Found]:
        drawn = drawn_boxes(image)
        if len(drawn) > 1:
            reason = "images that have several red boxes already, so that a question would fit several places"
            draft.left_out.append(Remark(reason, photo.where))
        elif drawn:
            note = "images that have a red box already, which is their region"
            draft.notes.append(Remark(note, photo.where))
            yield _Found(None, grown(drawn[0], line_width(image.size), image.size))
        elif boxes := propose(image, max(self.regions, _CANDIDATES)):
            rng = random.Random(f"{self.seed}/{draft.keys[0]}")
            for box in rng.sample(boxes, min(self.regions, len(boxes))):
                yield _framed(image, box)
        else:
            draft.left_out.append(Remark("images with no small detail that stands out", photo.where))


def _framed(image: Image.Image, box: Box) -> _Found:
    """Return a region with no label, whose `bbox` is the teacher's whole crop."""
    frame = frame_around(image, box)
    return _Found(frame, grown(frame.outer, line_width(image.size), image.size))
