"""Connected parts of a mask. SciPy has this too, but where it is installed transformers starts slower."""

import numpy as np


def blobs(mask: np.ndarray) -> np.ndarray:
    """The box (x1, y1, x2, y2) around each group of true pixels that touch at a side or a corner."""
    stride = mask.shape[1] + 2
    # A run is a stretch of true pixels in one line; the padding ends it there.
    changes = np.flatnonzero(np.diff(np.pad(mask, ((0, 0), (1, 1))).ravel()))
    starts, ends = changes[0::2], changes[1::2]
    first, last = np.searchsorted(ends, starts + stride), np.searchsorted(starts, ends + stride, "right")
    counts = last - first  # of the runs that each touches in the next line
    upper = np.repeat(np.arange(len(starts)), counts)
    lower = np.arange(len(upper)) + np.repeat(last - counts.cumsum(), counts)

    # Union-find: each run points to the earliest run of its blob.
    root = np.arange(len(starts))
    while ((a := root[upper]) != (b := root[lower])).any():
        np.minimum.at(root, np.maximum(a, b), np.minimum(a, b))
        while (root[root] != root).any():
            root = root[root]

    boxes = np.stack([starts % stride, starts // stride, ends % stride, starts // stride + 1], 1)
    np.minimum.at(boxes[:, :2], root, boxes[:, :2].copy())
    np.maximum.at(boxes[:, 2:], root, boxes[:, 2:].copy())
    return boxes[root == np.arange(len(root))]


def runs(flags: np.ndarray) -> list[list[int]]:
    """Return the start and end of each run of true values in a one-dimensional array."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).tolist()
