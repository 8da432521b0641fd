"""The red box that shows the student where to look.

The student is the model in training, which sees the whole photo with this box drawn on it. "Ink" is any pixel
that stands out from the background's colour, such as text. A background is "plain" if little of it is ink.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageChops

from megatron_opdv.data.boxes import Size
from megatron_opdv.data.types import Box
from megatron_opdv.labelling.blobs import blob_boxes, true_runs

type PixelBox = tuple[int, int, int, int]

_RED = (255, 0, 0)
_MIN_SIDE = 12  # of a red box that someone has drawn
_MIN_REDNESS = 120  # a pixel is red if its red exceeds both other channels by more
_INK_CONTRAST = 32  # a pixel is ink if a channel differs this much from the background
_MAX_INK_SHARE = 0.4  # surroundings with more are no plain background, and have no gaps to find
_MAX_CROSSED_SHARE = 0.25  # of a side. A table's rule may cross a gap.
_BACKGROUND_SAMPLE = (48, 48)  # the size at which a box's surroundings are sampled for their colour


@dataclass(frozen=True)
class Frame:
    """A red line around `box`. It covers what is inside `outer` and outside `inner`."""

    box: PixelBox
    inner: PixelBox
    outer: PixelBox
    background: np.ndarray | None  # the background's colour, if it is plain

    def margin(self, size: Size) -> int:
        """Return the pixels by which a crop must exceed the box to show the line and a little beyond."""
        farthest = max(abs(line - side) for line, side in zip(self.outer, self.box, strict=True))
        return farthest + line_width(size)


def line_width(size: Size) -> int:
    """Return the red line's width in pixels on an image of this size: at least 3.

    It grows with the image, so that it is still two pixels once the longer side is scaled down to 512.
    """
    return max(3, round(max(size) / 256))


def grow_box(box: Box, margin: int, size: Size) -> PixelBox:
    """Return the box with `margin` pixels more on each side, as far as the image goes."""
    x1, y1, x2, y2 = map(round, box)
    width, height = size
    return (
        max(x1 - margin, 0),
        max(y1 - margin, 0),
        min(x2 + margin, width),
        min(y2 + margin, height),
    )


def frame_around(image: Image.Image, box: Box) -> Frame:
    """Place a line around a box so that it covers no text.

    "Ink" is any pixel that stands out from the background's colour.

    The line stands a little off the box, so that a letter such as "l" cannot merge with it. On a plain
    background each side moves into the blank gap before the next word or line, and gets thinner if that is
    narrow. Nothing is drawn here: `draw_line` does that.
    """
    box = grow_box(box, 0, image.size)  # only rounds it, and clips it to the image
    x1, y1, x2, y2 = box
    width = line_width(image.size)
    short_side = min(x2 - x1, y2 - y1)
    placer = _SidePlacer(
        width=width,
        thinnest=min(width, max(2, width // 3, short_side // 6)),
        slack=min(3 * width, short_side // 3),
    )
    surroundings = grow_box(box, placer.slack + 3 * width, image.size)
    left, top, right, bottom = surroundings
    sample = image.resize(_BACKGROUND_SAMPLE, Image.Resampling.NEAREST, surroundings)
    background = np.median(np.asarray(sample), axis=(0, 1))

    def ink_in(area: PixelBox) -> np.ndarray:
        return _ink_mask(image.crop(area), background)

    left_ink = ink_in((left, y1, x1, y2))
    right_ink = ink_in((x2, y1, right, y2))
    strips = [left_ink, right_ink, ink_in((x1, top, x2, y1)), ink_in((x1, y2, x2, bottom))]
    ink_pixels = sum(strip.sum() for strip in strips)
    all_pixels = sum(strip.size for strip in strips)
    is_plain = ink_pixels < _MAX_INK_SHARE * all_pixels

    # Each strip is turned so that its first axis leads away from the box.
    # `near` and `far` are the distances from the box at which a side of the line begins and ends.
    left_near, left_far = placer.place(left_ink.T[::-1], is_plain)
    right_near, right_far = placer.place(right_ink.T, is_plain)
    # The top and the bottom run on to the corners, where they meet the sides.
    top_ink = ink_in((x1 - left_far, top, x2 + right_far, y1))
    bottom_ink = ink_in((x1 - left_far, y2, x2 + right_far, bottom))
    top_near, top_far = placer.place(top_ink[::-1], is_plain)
    bottom_near, bottom_far = placer.place(bottom_ink, is_plain)
    return Frame(
        box=box,
        inner=(x1 - left_near, y1 - top_near, x2 + right_near, y2 + bottom_near),
        outer=(x1 - left_far, y1 - top_far, x2 + right_far, y2 + bottom_far),
        background=background if is_plain else None,
    )


@dataclass(frozen=True)
class _SidePlacer:
    """Chooses how far from a box, and how thick, each side of its line is. All lengths are in pixels."""

    width: int  # of the line, where the gap is wide enough
    thinnest: int  # of the line, in a narrow gap
    slack: int  # how far ink may stick out of the box and still be taken in

    def place(self, ink: np.ndarray, is_plain: bool) -> tuple[int, int]:
        """Return the distances from the box at which one side of the line begins and ends.

        Args:
            ink: [distance from the box, length of the side], true where there is ink.
            is_plain: Whether to look for a gap in the ink.
        """
        gap = self._gap(ink) if is_plain else None
        if gap is None:
            end = min(2 * self.width, len(ink))
            return end - self.width, end  # it begins inside the box where the image ends too soon
        start, length = gap
        thickness = min(self.width, max(self.thinnest, length - 2))  # leaves a pixel free on each side
        start += min(self.width, (length - thickness) // 2)  # centred in the gap, but near the box
        return start, start + thickness

    def _gap(self, ink: np.ndarray) -> tuple[int, int] | None:
        """Find a blank gap beside the box for the line. Return its distance and its width, or None.

        `ink` is [distance from the box, length of the side], true where a pixel is not background. Gaps with
        less ink win. Among those, the nearest that is wide enough wins, or else the widest.
        """
        ink_counts = ink.sum(axis=1)
        tolerable = ink_counts[ink_counts <= _MAX_CROSSED_SHARE * ink.shape[1]]
        for tolerance in np.unique(tolerable):  # ascending
            gaps = []
            for start, end in true_runs(ink_counts <= tolerance):
                if start <= self.slack and end - start >= self.thinnest:
                    gaps.append((start, end - start))
            if gaps:
                # The full line, and a free pixel on each side. Of equal gaps, `max` takes the first and
                # nearest.
                wide_enough = self.width + 2
                return max(gaps, key=lambda gap: min(gap[1], wide_enough))
        return None


def save_marked(image: Image.Image, frame: Frame | None, path: Path) -> None:
    """Save the image to `path` with the red line of `frame`, if any. `image` is left as it was."""
    covered = []  # put back below, which is cheaper than a copy of the whole photo
    if frame:
        covered = draw_line(image, frame)
    # JPEG's usual halving of the colours would smear a thin red line.
    image.save(path, quality=92, subsampling=0, compress_level=1)
    for side, pixels in covered:
        image.paste(pixels, side)


def draw_line(image: Image.Image, frame: Frame) -> list[tuple[PixelBox, Image.Image]]:
    """Draw a frame's red line on `image` in place. Return each side's box, with the pixels it covered."""
    covered = [(side, image.crop(side)) for side in _sides(frame)]
    for side, pixels in covered:
        image.paste(_RED, side, _paint_mask(frame, side, pixels))
    return covered


def _sides(frame: Frame) -> list[PixelBox]:
    """Return the four rectangles that make up a frame's red line: left, right, top and bottom."""
    left, top, right, bottom = frame.outer
    x1, y1, x2, y2 = frame.inner
    return [
        (left, top, x1, bottom),
        (x2, top, right, bottom),
        (left, top, right, y1),
        (left, y2, right, bottom),
    ]


def _paint_mask(frame: Frame, side: PixelBox, pixels: Image.Image) -> Image.Image | None:
    """Return which of a side's `pixels` to paint red, or None for all.

    Along the image's border the line runs inside the box, and the mask spares the ink there.
    """
    if frame.background is None:
        return None
    left, top, _, _ = side
    box_within_side = np.subtract(frame.box, (left, top, left, top))
    x1, y1, x2, y2 = np.maximum(box_within_side, 0)
    mask = np.ones((pixels.height, pixels.width), bool)
    mask[y1:y2, x1:x2] = ~_ink_mask(pixels, frame.background)[y1:y2, x1:x2]
    return Image.fromarray(mask)


def _ink_mask(image: Image.Image, background: np.ndarray) -> np.ndarray:
    """Return [height, width], true where a pixel stands out from the background's colour."""
    pixels = np.asarray(image).reshape(image.height, image.width, 3)  # an empty crop has no shape of its own
    return (np.abs(pixels - background) > _INK_CONTRAST).any(axis=2)


def drawn_boxes(image: Image.Image) -> list[Box]:
    """Find the red rectangles that are already drawn on an image. Each box includes its red line."""
    other_channels = ImageChops.lighter(image.getchannel("G"), image.getchannel("B"))
    redness = ImageChops.subtract(image.getchannel("R"), other_channels)
    is_red = np.asarray(redness) > _MIN_REDNESS
    boxes: list[Box] = []
    for x1, y1, x2, y2 in blob_boxes(is_red).tolist():
        if min(x2 - x1, y2 - y1) >= _MIN_SIDE and _is_outline(is_red[y1:y2, x1:x2]):
            boxes.append((x1, y1, x2, y2))
    return boxes


def _is_outline(mask: np.ndarray) -> bool:
    """Whether a boolean [height, width] mask is true along all four sides, and hardly in its middle."""
    height, width = mask.shape
    sides = (mask[:3], mask[-3:], mask.T[:3], mask.T[-3:])  # the three outermost pixels of each side
    is_closed = all(side.any(axis=0).mean() > 0.95 for side in sides)
    middle = mask[height // 3 : -height // 3, width // 3 : -width // 3]
    return is_closed and bool(middle.mean() < 0.1)
