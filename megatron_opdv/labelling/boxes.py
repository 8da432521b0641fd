"""Puts a photo's annotations on its upright pixels, and leaves out those that can give no row.

A camera may store the pixels turned and say so in EXIF: "stored" is the image as in the file, and "upright"
is it after that turn. A row is one training example, and a `Remark` tells the user why something gives none.
"""

import math
from collections import defaultdict

from megatron_opdv.data.boxes import Size
from megatron_opdv.data.images import exif_orientation, image_size
from megatron_opdv.data.types import Box
from megatron_opdv.labelling.photos import Annotation, Photo, Remark, clean_name, looks_like_fractions
from megatron_opdv.labelling.regions import MAX_AREA_SHARE

UPRIGHT = "upright"
STORED = "stored"

# What each of EXIF's orientations does to the stored pixels: it may swap the axes, and then mirror either.
_UNCHANGED = 1
_SWAPS_AXES = (5, 6, 7, 8)
_MIRRORS_X = (2, 3, 6, 7)
_MIRRORS_Y = (3, 4, 7, 8)

_UNKNOWN_VIEW = (
    "images that EXIF turns, whose boxes may be on either view "
    "(pass --boxes-on upright if the labelling tool showed them upright, else --boxes-on stored)"
)
_OTHER_SIZE = "images of another size than their annotation states; use the annotated files"
_TWO_LABELS = "boxes that coincide with one of another label, so that one question fits both"


def orientation_of_boxes(photo: Photo, boxes_on: str | None) -> int | Remark:
    """Return the EXIF orientation (1 to 8) to apply to a photo's boxes, or why the photo is left out.

    A camera may store the pixels turned, and say so in EXIF. The boxes may then have been drawn on the stored
    pixels, or on the upright image.

    Args:
        boxes_on: UPRIGHT, STORED, or None if the user has not said.
    """
    upright = image_size(photo.path)
    orientation = exif_orientation(photo.path)
    stored = upright[::-1] if orientation in _SWAPS_AXES else upright
    detail = photo.where
    if photo.size:
        detail += (
            f" is {upright[0]} x {upright[1]}, and its annotation says {photo.size[0]} x {photo.size[1]}"
        )
    if photo.size not in (None, upright, stored):
        return Remark(_OTHER_SIZE, detail)

    # The upright size proves that the tool turned the photo. The stored size proves nothing: converters
    # read it from the file's header, whatever the boxes were drawn on.
    tool_turned_it = photo.size == upright and upright != stored
    if orientation == _UNCHANGED or boxes_on == UPRIGHT or tool_turned_it:
        return _UNCHANGED
    return orientation if boxes_on == STORED else Remark(_UNKNOWN_VIEW, detail)


def labelled_boxes(
    photo: Photo, size: Size, orientation: int, small_only: bool
) -> tuple[dict[Box, str], list[Remark]]:
    """Return each usable box, in upright pixels, with its label, and a remark on each of the others.

    Args:
        size: Of the upright image.
        orientation: As `orientation_of_boxes` gives it.
        small_only: Whether to leave out boxes over a tenth of the image, which need no zoom.
    """
    labels: dict[Box, list[str]] = defaultdict(list)
    left_out = []
    for annotation in photo.annotations or ():
        label = clean_name(annotation.label)
        box = _in_pixels(annotation.box, size, photo.fractions, orientation)
        x1, y1, x2, y2 = box
        area = (x2 - x1) * (y2 - y1)
        reason = _why_unusable(annotation, area, photo.fractions)
        if not reason and label in labels.get(box, ()):
            reason = "boxes that repeat another"
        if not reason and small_only and area > MAX_AREA_SHARE * math.prod(size):
            reason = "boxes over a tenth of their image, which need no zoom"
        if reason:
            shown = ", ".join(f"{value:g}" for value in annotation.box)
            left_out.append(Remark(reason, f"{photo.where}, box [{shown}]"))
        else:
            labels[box].append(label)

    usable = {}
    for box, names in labels.items():
        if len(names) == 1:
            usable[box] = names[0]
        else:
            left_out += [Remark(_TWO_LABELS, f"{photo.where}, box {list(box)}: {name!r}") for name in names]
    return usable, left_out


def _why_unusable(annotation: Annotation, area: float, fractions: bool) -> str | None:
    """Return why an annotation can give no row, or None if it can.

    `area` is that of its box within the image, in pixels. `fractions` says whether the format's boxes run
    from 0 to 1.
    """
    if annotation.crowd:
        return "boxes around a crowd"
    if not annotation.label:
        return "boxes whose class has no name"
    if not area:
        return "boxes that are empty or outside their image"
    if not fractions and looks_like_fractions(annotation.box):
        return "boxes that run from 0 to 1, among others in pixels"
    return None


def _in_pixels(box: Box, size: Size, fractions: bool, orientation: int) -> Box:
    """Convert an annotation's box to (x1, y1, x2, y2) in pixels of the upright image, clipped to it.

    `size` is the upright image's, `fractions` says whether `box` runs from 0 to 1, and `orientation` is the
    EXIF orientation to apply.
    """
    xs = box[0::2]
    ys = box[1::2]
    if orientation in _SWAPS_AXES:
        xs, ys = ys, xs
    x1, x2 = _span(xs, size[0], fractions, mirrored=orientation in _MIRRORS_X)
    y1, y2 = _span(ys, size[1], fractions, mirrored=orientation in _MIRRORS_Y)
    return x1, y1, x2, y2


def _span(ends: tuple[float, ...], length: int, fractions: bool, mirrored: bool) -> list[float]:
    """Return a box's two ends along one axis of `length` pixels: clipped, rounded and in order."""
    span = []
    for end in ends:
        pixels = end * length if fractions else end
        pixels = min(max(pixels, 0), length)
        if mirrored:
            pixels = length - pixels
        pixels = round(pixels, 2)  # removes the rounding error of YOLO's decimals
        span.append(int(pixels) if pixels == int(pixels) else pixels)  # so that rows say 10, not 10.0
    return sorted(span)
