"""Proposes regions on a bare image: small patches of fine detail that stand apart from their background."""

from itertools import batched

import numpy as np
from PIL import Image

from megatron_opdv.data.types import Box
from megatron_opdv.labelling.blobs import blobs, runs

MAX_SHARE = 0.1  # of the image's area, as in "Zooming without Zooming"
_SIDE = 2560  # larger images are reduced to this or less, at which a page still has gaps between its words
_LEVELS = (0.3, 0.5, 0.75)  # of the strongest edges. Faint print needs the first, a busy photo the last.
_NOISE = 24  # a smaller step of grey is no edge
_WEAKEST = 0.2  # of the best score; below it lie wood grain and specks
_MIN_SIDE = 8
_MAX_ASPECT = 8
_MIN_SPACE = 0.12  # between words, as a share of the height of their line


def propose(image: Image.Image, count: int) -> list[Box]:
    """Up to `count` boxes that do not overlap, the most detailed first. None on a blank image."""
    factor = -(-max(image.size) // _SIDE)
    edges = _edges(np.asarray(image.convert("L").reduce(factor)))
    if not (edges > _NOISE).any():
        return []
    strong = np.percentile(edges[edges > _NOISE], 95)
    boxes = np.concatenate([_patches(edges > max(_NOISE, level * strong)) for level in _LEVELS])
    scores = _scores(edges, boxes)
    order = np.argsort(-scores, kind="stable")
    boxes = boxes[order[scores[order] > _WEAKEST * scores.max(initial=0)]]
    chosen: list[Box] = []
    while len(boxes) and len(chosen) < count:
        best = boxes[0]
        chosen.append(tuple((best * factor).tolist()))
        boxes = boxes[((boxes[:, :2] >= best[2:]) | (boxes[:, 2:] <= best[:2])).any(1)]
    return chosen


def _edges(grey: np.ndarray) -> np.ndarray:
    """The range of grey among each pixel and its four neighbours."""
    wide = np.pad(grey, 1, "edge")
    near = np.stack([grey, wide[:-2, 1:-1], wide[2:, 1:-1], wide[1:-1, :-2], wide[1:-1, 2:]])
    return np.ptp(near, axis=0)


def _patches(mask: np.ndarray) -> np.ndarray:
    """The boxes of its blobs, with those that stand side by side joined, as letters are to a word."""
    parts = blobs(mask)
    heights = parts[:, 3] - parts[:, 1]
    if not (heights >= _MIN_SIDE).any():
        return parts[:0]
    reach = max(1, round(np.median(heights[heights >= _MIN_SIDE]) / 2.5))
    wide = np.pad(mask, ((0, 0), (reach, reach)))
    for _ in range(reach):
        wide[:, 1:] |= wide[:, :-1]
        wide[:, :-1] |= wide[:, 1:]
    boxes = blobs(wide) - (0, 0, 2 * reach, 0)
    too_long = boxes[:, 2] - boxes[:, 0] > _MAX_ASPECT * (boxes[:, 3] - boxes[:, 1])
    lines = boxes[too_long & (boxes[:, 3] - boxes[:, 1] >= _MIN_SIDE)]
    boxes = np.concatenate([boxes, *(_words(mask, line) for line in lines)])
    sides = boxes[:, 2:] - boxes[:, :2]
    whole = (boxes[:, :2] > 0).all(1) & (boxes[:, 2:] < mask.shape[::-1]).all(1)  # not cut by the border
    shaped = (sides.min(1) >= _MIN_SIDE) & (sides.max(1) <= _MAX_ASPECT * sides.min(1))
    return boxes[whole & shaped & (sides.prod(1) < MAX_SHARE * mask.size)]


def _words(mask: np.ndarray, line: np.ndarray) -> np.ndarray:
    """Split a line of running text at its wider gaps, and return the boxes of its words."""
    x1, y1, x2, y2 = line
    gaps = runs(~mask[y1:y2, x1:x2].any(axis=0))
    widest = max((end - start for start, end in gaps), default=0)
    space = max(0.6 * widest, _MIN_SPACE * (y2 - y1))
    cuts = [x1 + side for gap in gaps if gap[1] - gap[0] >= space for side in gap]
    words = []
    for left, right in batched([x1, *cuts, x2], 2):
        rows = np.flatnonzero(mask[y1:y2, left:right].any(axis=1))
        if len(rows):
            words.append((left, y1 + rows[0], right, y1 + rows[-1] + 1))
    return np.array(words, int).reshape(-1, 4)


def _scores(edges: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """How much denser the edges are in a box than around it, and more for a whole word than for its part."""
    table = np.pad(edges.cumsum(0, dtype=np.int64).cumsum(1), ((1, 0), (1, 0)))

    def totals(corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x1, y1, x2, y2 = corners.clip(0, edges.shape[::-1] * 2).T
        return table[y2, x2] - table[y1, x2] - table[y2, x1] + table[y1, x1], (x2 - x1) * (y2 - y1)

    margin = (boxes[:, 2:] - boxes[:, :2]).min(1, keepdims=True) // 3
    (inner, area), (outer, outer_area) = totals(boxes), totals(boxes + margin * (-1, -1, 1, 1))
    return (inner / area - (outer - inner) / (outer_area - area)) * area**0.5
