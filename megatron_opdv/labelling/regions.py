"""Proposes regions on a bare image: small patches of fine detail that stand apart from their background.

An array of boxes is [boxes, 4], with x1, y1, x2, y2 in pixels.

A "bare" image has no annotations. A region is a box that a question will be asked about.
"""

import math
from itertools import batched

import numpy as np
from PIL import Image

from megatron_opdv.data.types import Box
from megatron_opdv.labelling.blobs import blob_boxes, true_runs

MAX_AREA_SHARE = 0.1  # of the image's area, as in "Zooming without Zooming"

_MAX_IMAGE_SIDE = 2560  # larger images are reduced to this or less; a page still has gaps between its words
_EDGE_LEVELS = (0.3, 0.5, 0.75)  # of the strongest edges. Faint print needs the first, a busy photo the last.
_NOISE = 24  # a smaller step of grey is no edge
_MIN_RELATIVE_SCORE = 0.2  # of the best score; below it lie wood grain and specks
_MIN_SIDE = 8
_MAX_ASPECT = 8
_MIN_SPACE = 0.12  # between words, as a share of the height of their line


def propose_regions(image: Image.Image, count: int) -> list[Box]:
    """Return up to `count` boxes that do not overlap, the most detailed first. A blank image has none.

    Candidates are found at three thresholds of edge strength and ranked by `_scores`. The boxes are in pixels
    of `image`, though a large one is searched at a reduced size.
    """
    reduction = math.ceil(max(image.size) / _MAX_IMAGE_SIDE)
    grey = np.asarray(image.convert("L").reduce(reduction))
    edges = _edge_strength(grey)
    above_noise = edges[edges > _NOISE]
    if not above_noise.size:
        return []

    # A percentile, so that a few extreme pixels do not set the thresholds.
    strongest = np.percentile(above_noise, 95)
    thresholds = [max(_NOISE, level * strongest) for level in _EDGE_LEVELS]
    boxes = np.concatenate([_patches(edges > threshold) for threshold in thresholds])
    scores = _scores(edges, boxes)
    best_first = np.argsort(-scores, kind="stable")
    is_good = scores[best_first] > _MIN_RELATIVE_SCORE * scores.max(initial=0)
    chosen = _without_overlaps(boxes[best_first[is_good]], count)
    return [tuple((box * reduction).tolist()) for box in chosen]


def _without_overlaps(boxes: np.ndarray, count: int) -> list[np.ndarray]:
    """Take up to `count` boxes in their order, and skip each that overlaps one that was taken."""
    chosen: list[np.ndarray] = []
    while len(boxes) and len(chosen) < count:
        best = boxes[0]
        chosen.append(best)
        starts_after = boxes[:, :2] >= best[2:]
        ends_before = boxes[:, 2:] <= best[:2]
        boxes = boxes[(starts_after | ends_before).any(axis=1)]
    return chosen


def _edge_strength(grey: np.ndarray) -> np.ndarray:
    """Return [height, width]: the range of grey among each pixel and its four neighbours."""
    padded = np.pad(grey, 1, "edge")
    above = padded[:-2, 1:-1]
    below = padded[2:, 1:-1]
    left = padded[1:-1, :-2]
    right = padded[1:-1, 2:]
    return np.ptp(np.stack([grey, above, below, left, right]), axis=0)


def _sizes(boxes: np.ndarray) -> np.ndarray:
    """Return [boxes, 2]: each box's width and height."""
    return boxes[:, 2:] - boxes[:, :2]


def _patches(mask: np.ndarray) -> np.ndarray:
    """Return [boxes, 4]: the word-sized boxes around the edges that a boolean [height, width] mask marks.

    Lines of text are split into words. Boxes that are tiny, thin, large or at the border are dropped.
    """
    boxes = _joined_blobs(mask)
    widths, heights = _sizes(boxes).T
    is_text_line = (widths > _MAX_ASPECT * heights) & (heights >= _MIN_SIDE)
    words = [_split_into_words(mask, line) for line in boxes[is_text_line]]
    boxes = np.concatenate([boxes, *words])

    height, width = mask.shape
    x1, y1, x2, y2 = boxes.T
    is_clear_of_border = (x1 > 0) & (y1 > 0) & (x2 < width) & (y2 < height)
    sizes = _sizes(boxes)
    short_sides = sizes.min(axis=1)
    long_sides = sizes.max(axis=1)
    is_compact = (short_sides >= _MIN_SIDE) & (long_sides <= _MAX_ASPECT * short_sides)
    is_small = sizes.prod(axis=1) < MAX_AREA_SHARE * mask.size
    return boxes[is_clear_of_border & is_compact & is_small]


def _joined_blobs(mask: np.ndarray) -> np.ndarray:
    """Return the boxes of a mask's blobs, with those side by side joined, as letters are to a word.

    A blob is a connected group of true pixels. There are no boxes if all are under `_MIN_SIDE` pixels high.
    """
    letters = blob_boxes(mask)
    heights = _sizes(letters)[:, 1]
    heights = heights[heights >= _MIN_SIDE]
    if not heights.size:
        return letters[:0]

    # Widen each blob by `reach` pixels to both sides, so that neighbours touch.
    reach = max(1, round(np.median(heights) / 2.5))  # 0.4 of a typical letter's height
    widened = np.pad(mask, ((0, 0), (reach, reach)))
    for _ in range(reach):
        widened[:, 1:] |= widened[:, :-1]
        widened[:, :-1] |= widened[:, 1:]
    return blob_boxes(widened) - (0, 0, 2 * reach, 0)  # undoes the padding and the widening


def _split_into_words(mask: np.ndarray, line: np.ndarray) -> np.ndarray:
    """Split the box of a line of running text at its wider gaps, and return the boxes of its words."""
    x1, y1, x2, y2 = line
    is_blank_column = ~mask[y1:y2, x1:x2].any(axis=0)
    gaps = true_runs(is_blank_column)
    widest = max((end - start for start, end in gaps), default=0)
    min_space = max(0.6 * widest, _MIN_SPACE * (y2 - y1))  # a narrower gap is between letters
    cuts = []
    for start, end in gaps:
        if end - start >= min_space:
            cuts += [x1 + start, x1 + end]

    words = []
    for left, right in batched([x1, *cuts, x2], 2):
        inked_rows = y1 + np.flatnonzero(mask[y1:y2, left:right].any(axis=1))
        if len(inked_rows):
            words.append((left, inked_rows[0], right, inked_rows[-1] + 1))
    return np.array(words, int).reshape(-1, 4)


def _scores(edges: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Score each box by how much denser the edges are in it than around it.

    The score grows with the box's size, so that a whole word beats its part.
    """
    height, width = edges.shape
    summed_area_table = np.pad(edges.cumsum(0, dtype=np.int64).cumsum(1), ((1, 0), (1, 0)))

    def sums_and_areas(corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the sum of `edges` in each box of `corners` [boxes, 4], and the box's area."""
        x1, y1, x2, y2 = corners.clip(0, (width, height, width, height)).T
        up_to_bottom = summed_area_table[y2, x2] - summed_area_table[y2, x1]
        up_to_top = summed_area_table[y1, x2] - summed_area_table[y1, x1]
        return up_to_bottom - up_to_top, (x2 - x1) * (y2 - y1)

    # "Around" is a ring outside the box, a third as wide as the box's shorter side.
    margins = _sizes(boxes).min(axis=1, keepdims=True) // 3
    inner_sums, inner_areas = sums_and_areas(boxes)
    outer_sums, outer_areas = sums_and_areas(boxes + margins * (-1, -1, 1, 1))
    density = inner_sums / inner_areas
    density_around = (outer_sums - inner_sums) / (outer_areas - inner_areas)
    return (density - density_around) * inner_areas**0.5
