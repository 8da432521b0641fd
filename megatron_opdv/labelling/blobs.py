"""The connected parts of a boolean array."""

import numpy as np


def blob_boxes(mask: np.ndarray) -> np.ndarray:
    """Find each group of true pixels that touch at a side or a corner.

    Args:
        mask: [height, width], boolean.

    Returns:
        [groups, 4]: the box (x1, y1, x2, y2) around each, in the reading order of their first pixels.
    """
    from scipy import ndimage  # slow to import, and annotated photos never need it

    labels, _ = ndimage.label(mask, structure=np.ones((3, 3)))
    boxes = [(xs.start, ys.start, xs.stop, ys.stop) for ys, xs in ndimage.find_objects(labels)]
    return np.array(boxes, dtype=int).reshape(-1, 4)


def true_runs(flags: np.ndarray) -> list[list[int]]:
    """Return the start and end of each run of true values in a one-dimensional array."""
    changes = np.diff(flags, prepend=False, append=False)
    return np.flatnonzero(changes).reshape(-1, 2).tolist()
