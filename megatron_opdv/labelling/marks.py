"""The red box that shows the student where to look."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageChops

from megatron_opdv.data.boxes import Size
from megatron_opdv.data.types import Box
from megatron_opdv.labelling.blobs import blobs, runs

type PixelBox = tuple[int, int, int, int]

_RED = (255, 0, 0)
_MIN_SIDE = 12  # of a red box that someone has drawn
_INK_CONTRAST = 32  # a pixel is ink if a channel differs this much from the background
_MAX_INK_SHARE = 0.4  # surroundings with more are no plain background, and have no gaps to find
_MAX_CROSSED_SHARE = 0.25  # of a side. A table's rule may cross a gap.
_PAPER_SAMPLE = (48, 48)


@dataclass(frozen=True)
class Frame:
    """A red line around `box`. It fills `outer`, less `inner`."""

    box: PixelBox
    inner: PixelBox
    outer: PixelBox
    paper: np.ndarray | None  # the background's colour, if it is plain

    def margin(self, size: Size) -> int:
        """Return the pixels by which a crop must exceed the box to show the line and a little beyond."""
        farthest = max(abs(line - side) for line, side in zip(self.outer, self.box, strict=True))
        return farthest + line_width(size)


def line_width(size: Size) -> int:
    """Still two pixels once a model has scaled the image down to 512."""
    return max(3, round(max(size) / 256))


def grown(box: Box, margin: int, size: Size) -> PixelBox:
    """Return the box with `margin` pixels more on each side, as far as the image goes."""
    x1, y1, x2, y2 = map(round, box)
    return max(x1 - margin, 0), max(y1 - margin, 0), min(x2 + margin, size[0]), min(y2 + margin, size[1])


def frame_around(image: Image.Image, box: Box) -> Frame:
    """Place a line around a box so that it covers no text.

    The line stands a little off the box, or a last `l` would pass for a part of it. On a plain background
    each side moves into the blank gap before the next word or line, and gets thinner if that is narrow.
    """
    x1, y1, x2, y2 = box = grown(box, 0, image.size)
    width = line_width(image.size)
    short_side = min(x2 - x1, y2 - y1)
    placer = _SidePlacer(
        width=width,
        thinnest=min(width, max(2, width // 3, short_side // 6)),
        slack=min(3 * width, short_side // 3),
    )
    left, top, right, bottom = around = grown(box, placer.slack + 3 * width, image.size)
    sample = np.asarray(image.resize(_PAPER_SAMPLE, Image.Resampling.NEAREST, around))
    paper = np.median(sample, axis=(0, 1))

    def ink(*area: int) -> np.ndarray:
        return _ink(image.crop((area[0], area[1], area[2], area[3])), paper)

    # The first axis of each strip leads away from the box.
    to_left = ink(left, y1, x1, y2).T[::-1]
    to_right = ink(x2, y1, right, y2).T
    strips = [to_left, to_right, ink(x1, top, x2, y1), ink(x1, y2, x2, bottom)]
    plain = sum(strip.sum() for strip in strips) < _MAX_INK_SHARE * sum(strip.size for strip in strips)

    left_near, left_far = placer.place(to_left, plain)
    right_near, right_far = placer.place(to_right, plain)
    top_near, top_far = placer.place(ink(x1 - left_far, top, x2 + right_far, y1)[::-1], plain)
    bottom_near, bottom_far = placer.place(ink(x1 - left_far, y2, x2 + right_far, bottom), plain)
    return Frame(
        box=box,
        inner=(x1 - left_near, y1 - top_near, x2 + right_near, y2 + bottom_near),
        outer=(x1 - left_far, y1 - top_far, x2 + right_far, y2 + bottom_far),
        paper=paper if plain else None,
    )


@dataclass(frozen=True)
class _SidePlacer:
    width: int  # of the line, where there is room
    thinnest: int
    slack: int  # how far ink may stick out of the box and still be taken in

    def place(self, ink: np.ndarray, plain: bool) -> tuple[int, int]:
        """Return the distances from the box at which one side of the line begins and ends.

        Args:
            ink: [distance from the box, length of the side], true where there is ink.
            plain: Whether to look for a gap in the ink.
        """
        gap = self._gap(ink) if plain else None
        if gap is None:
            end = min(2 * self.width, len(ink))
            return end - self.width, end  # it begins inside the box where the image ends too soon
        start, length = gap
        thickness = min(self.width, max(self.thinnest, length - 2))
        start += min(self.width, (length - thickness) // 2)
        return start, start + thickness

    def _gap(self, ink: np.ndarray) -> tuple[int, int] | None:
        """Return the start and length of the emptiest gap: the nearest wide one, or else the widest."""
        counts = ink.sum(axis=1)
        for most in np.unique(counts[counts <= _MAX_CROSSED_SHARE * ink.shape[1]]):
            gaps = [
                (start, end - start)
                for start, end in runs(counts <= most)
                if start <= self.slack and end - start >= self.thinnest
            ]
            if gaps:
                return max(gaps, key=lambda gap: min(gap[1], self.width + 2))
        return None


def save_marked(image: Image.Image, frame: Frame | None, path: Path) -> None:
    """Save the image with the line, if any. The image itself is left as it was."""
    covered = []  # put back below, which is cheaper than a copy of the whole photo
    for side in _sides(frame) if frame else []:
        covered.append((side, image.crop(side)))
    for side, pixels in covered:
        assert frame
        image.paste(_RED, side, _paintable(frame, side, pixels))
    # JPEG's usual halving of the colours would smear a thin red line.
    image.save(path, quality=92, subsampling=0, compress_level=1)
    for side, pixels in covered:
        image.paste(pixels, side)


def _sides(frame: Frame) -> list[PixelBox]:
    left, top, right, bottom = frame.outer
    x1, y1, x2, y2 = frame.inner
    return [
        (left, top, x1, bottom),
        (x2, top, right, bottom),
        (left, top, right, y1),
        (left, y2, right, bottom),
    ]


def _paintable(frame: Frame, side: PixelBox, pixels: Image.Image) -> Image.Image | None:
    """Along the image's border the line runs inside the box. Return a mask that spares the ink there."""
    if frame.paper is None:
        return None
    x1, y1, x2, y2 = np.maximum(np.subtract(frame.box, side[:2] * 2), 0)
    mask = np.ones((pixels.height, pixels.width), bool)
    mask[y1:y2, x1:x2] = ~_ink(pixels, frame.paper)[y1:y2, x1:x2]
    return Image.fromarray(mask)


def _ink(image: Image.Image, paper: np.ndarray) -> np.ndarray:
    pixels = np.asarray(image).reshape(image.height, image.width, 3)
    return (np.abs(pixels - paper) > _INK_CONTRAST).any(axis=2)


def drawn_boxes(image: Image.Image) -> list[Box]:
    """Return the red boxes that the image has already, with their lines."""
    other_channels = ImageChops.lighter(image.getchannel("G"), image.getchannel("B"))
    mask = np.asarray(ImageChops.subtract(image.getchannel("R"), other_channels)) > 120
    boxes = blobs(mask)
    found: list[Box] = []
    for x1, y1, x2, y2 in boxes[(boxes[:, 2:] - boxes[:, :2]).min(1) >= _MIN_SIDE].tolist():
        patch = mask[y1:y2, x1:x2]
        sides = patch[:3], patch[-3:], patch.T[:3], patch.T[-3:]
        middle = patch[len(patch) // 3 : -len(patch) // 3, len(patch.T) // 3 : -len(patch.T) // 3]
        if all(side.any(0).mean() > 0.95 for side in sides) and middle.mean() < 0.1:
            found.append((x1, y1, x2, y2))
    return found
