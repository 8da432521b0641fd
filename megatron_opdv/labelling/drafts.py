"""One photo's regions, each with its marked copy of the image: rows that lack only a question.

A row is one training example. A region is a place in a photo that is asked about: the student (the model in
training) sees the whole photo with a red box there, and the teacher sees a crop of it. A `Draft` holds a
photo's regions before they get questions. A `Remark` tells the user what was left out, or is worth noting. A
"bare" image has no annotations.
"""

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
from megatron_opdv.data.types import Box, TextLine
from megatron_opdv.errors import RowError
from megatron_opdv.labelling.boxes import labelled_boxes, orientation_of_boxes
from megatron_opdv.labelling.formats.files import LOSSY_SUFFIXES
from megatron_opdv.labelling.formats.pdf import render_page, text_lines
from megatron_opdv.labelling.marks import Frame, drawn_boxes, frame_around, grow_box, line_width, save_marked
from megatron_opdv.labelling.photos import MAX_FRACTION, UNREADABLE, Entry, Photo, Remark
from megatron_opdv.labelling.regions import propose_regions

# Regions are sampled from at least so many. With only the best, every form of one layout would give its
# heading.
_MIN_CANDIDATES = 10
_MAX_PNG_PIXELS = 2**20  # a larger PNG is slow to write
_MAX_JPEG_SIDE = 65_500  # JPEG holds no longer side
_HUGE_PIXELS = 50_000_000
_ONE_HUGE_IMAGE = threading.Lock()  # each takes gigabytes


@dataclass
class Region:
    """One place in a photo that questions are asked about."""

    image: Path  # the student's copy of the photo, with the red box unless that is left out
    bbox: Box
    margin: int  # the teacher sees this many pixels around `bbox`, and so the red line
    label: str | None  # its annotation's; None on a bare image
    where: str  # the photo and the box, for messages
    rows: list[dict[str, object]] = field(default_factory=list)  # each with a `problem`
    left_out: list[Remark] = field(default_factory=list)  # on questions that gave no row


@dataclass
class Draft:
    """The regions and remarks that one entry of a source (a photo, or a remark) has given."""

    photo: Photo | None  # None if the entry is a remark
    keys: list[str] = field(default_factory=list)  # hashes from `image_keys`; copies of a photo share one
    regions: list[Region] = field(default_factory=list)
    left_out: list[Remark] = field(default_factory=list)
    notes: list[Remark] = field(default_factory=list)
    text_lines: list[TextLine] = field(default_factory=list)  # of a PDF page's text layer


class _Placement(NamedTuple):
    """A region before its image is saved."""

    frame: Frame | None  # the red line to draw; None where the image has its red box already, or needs none
    bbox: Box
    margin: int = 0
    label: str | None = None


def load_photo(photo: Photo) -> Image.Image:
    """Decode an image file, or draw a PDF's page, as upright RGB."""
    return render_page(photo.path, photo.page) if photo.page else load_image(photo.path)


@dataclass(frozen=True)
class Drafter:
    """Finds the regions of photos and saves their marked images. Threads may share one."""

    folder: Path  # for the marked images
    regions_per_image: int  # to propose on a bare image
    seed: int
    for_model: bool  # whether a model will ask about the regions
    boxes_on: str | None  # as --boxes-on
    draw_box: bool  # without it the regions and their crops are the same, but the images stay unmarked
    whole_images: bool = False  # whether a bare image is one region, with no mark

    def draft(self, index: int, entry: Entry) -> Draft:
        """Find the regions to ask about in a source's entry, and save a copy with a red box for each.

        An entry that is a remark, has no box or cannot be read gives a draft with only a remark.

        Args:
            index: The entry's position in the source, by which its images are named.
        """
        if isinstance(entry, Remark):
            return Draft(None, left_out=[entry])
        if entry.annotations == ():
            return Draft(entry, left_out=[Remark("images with no box", entry.where)])
        try:
            is_huge = not entry.page and math.prod(image_size(entry.path)) > _HUGE_PIXELS
            lock = _ONE_HUGE_IMAGE if is_huge else nullcontext()
            with lock, naming_memory_errors(entry.path):
                return self._draft_photo(index, entry)
        except RowError as error:
            return Draft(entry, left_out=[Remark(UNREADABLE, str(error))])

    def _draft_photo(self, index: int, photo: Photo) -> Draft:
        """Decode a photo, choose its regions, and save a copy of the image with a red box for each.

        `index` is the photo's position in the source, by which the copies are named.
        """
        # EXIF's orientation 1 changes nothing.
        orientation = orientation_of_boxes(photo, self.boxes_on) if photo.annotations else 1
        if isinstance(orientation, Remark):
            return Draft(photo, left_out=[orientation])
        image = load_photo(photo)
        draft = Draft(photo, image_keys(image, photo.path.name))
        if photo.page:
            draft.text_lines = text_lines(photo.path, photo.page)
        if photo.annotations:
            placements = self._place_annotations(photo, image, orientation, draft)
        elif self.whole_images:
            placements = iter([_Placement(None, (0, 0, *image.size))])
        else:
            placements = self._place_on_bare_image(photo, image, draft)

        folder = self.folder / f"{index // 1000:03d}"  # a subfolder for every 1,000 photos
        suffix = _copy_suffix(photo, image)
        for number, placement in enumerate(placements):
            path = folder / f"{index:06d}_{number}{suffix}"
            folder.mkdir(parents=True, exist_ok=True)
            save_marked(image, placement.frame if self.draw_box else None, path)
            where = f"{photo.where}, box {list(placement.bbox)}"
            draft.regions.append(Region(path, placement.bbox, placement.margin, placement.label, where))
        return draft

    def _place_annotations(
        self, photo: Photo, image: Image.Image, orientation: int, draft: Draft
    ) -> Iterator[_Placement]:
        """Yield a region for each of a photo's usable boxes, and add remarks on the others to `draft`.

        `image` is the upright photo, and `orientation` is the EXIF orientation to apply to the boxes.
        """
        labels, left_out = labelled_boxes(photo, image.size, orientation, small_only=self.for_model)
        draft.left_out += left_out
        for box, label in labels.items():
            # The box in whole pixels, as training would crop it.
            crop = crop_box(box, image.size, photo.where)
            # The labelling model is asked about "the red box" on the crop of `bbox` alone, with no margin. So
            # `bbox` itself must take in the line.
            if self.for_model:
                yield _place_with_line(image, crop, label)
                continue
            frame = frame_around(image, crop)
            # The trainer would take such small coordinates for a box from 0 to 1, so store the crop's.
            resembles_fractions = max(box) < MAX_FRACTION
            bbox = crop if resembles_fractions else box
            yield _Placement(frame, bbox, frame.margin(image.size), label)

    def _place_on_bare_image(self, photo: Photo, image: Image.Image, draft: Draft) -> Iterator[_Placement]:
        """Yield the regions of a photo that has no annotations, and add any remarks to `draft`.

        A red box that is already drawn on the image is its one region. Otherwise the regions are a random
        sample of its most detailed patches.
        """
        drawn = drawn_boxes(image)
        if len(drawn) > 1 and self.draw_box:
            reason = "images that have several red boxes already, so that a question would fit several places"
            draft.left_out.append(Remark(reason, photo.where))
            return
        if len(drawn) == 1:
            note = "images that have a red box already, which is their region"
            draft.notes.append(Remark(note, photo.where))
            yield _Placement(frame=None, bbox=grow_box(drawn[0], line_width(image.size), image.size))
            return

        candidates = propose_regions(image, max(self.regions_per_image, _MIN_CANDIDATES))
        if not candidates:
            draft.left_out.append(Remark("images with no small detail that stands out", photo.where))
            return
        rng = random.Random(f"{self.seed}/{draft.keys[0]}")
        for box in rng.sample(candidates, min(self.regions_per_image, len(candidates))):
            yield _place_with_line(image, box)


def _place_with_line(image: Image.Image, box: Box, label: str | None = None) -> _Placement:
    """Return a region whose `bbox` takes in its red line, and so is the teacher's whole crop."""
    frame = frame_around(image, box)
    bbox = grow_box(frame.outer, line_width(image.size), image.size)
    return _Placement(frame, bbox, label=label)


def _copy_suffix(photo: Photo, image: Image.Image) -> str:
    """Choose a copy's format: PNG for a small lossless original or an overlong image, and else JPEG."""
    is_lossless = photo.path.suffix.lower() not in LOSSY_SUFFIXES
    is_small = math.prod(image.size) <= _MAX_PNG_PIXELS
    if (is_lossless and is_small) or max(image.size) > _MAX_JPEG_SIDE:
        return ".png"
    return ".jpg"
