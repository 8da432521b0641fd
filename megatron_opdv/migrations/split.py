"""The --split of runs that were begun before rows were split by content. Such a run keeps its split.

Today a hash of each row's images decides its side. Those runs shuffled groups of rows with a fixed seed.
"""

import os
from pathlib import Path

import numpy as np

from megatron_opdv.config.topics import split_shares
from megatron_opdv.data.check import Fault, map_rows
from megatron_opdv.data.collection.image_identity import Keys, group_by_keys, make_key
from megatron_opdv.data.collection.row_set import RowSet
from megatron_opdv.data.collection.split import RowSplit
from megatron_opdv.data.types import Row


def split_by_order(rows: RowSet, split: str | None) -> RowSplit:
    """Return the training rows and the held-out rows as earlier releases chose them.

    Rows that name one image form a group. The groups are shuffled; the first are held out, the next are
    unused, and the rest are trained on. Each part ends where its size is nearest to its share.

    Args:
        rows: Those of --data-path.
        split: The value of --split. Without one, every row is trained on.
    """
    if not split:
        return RowSplit(np.arange(len(rows)), np.arange(0))
    _, held_out_share, unused_share = split_shares(split)
    group_of_row = _group_rows(rows)
    groups, sizes = np.unique(group_of_row, return_counts=True)
    order = np.random.RandomState(0).permutation(len(groups))
    groups = groups[order]
    sizes = sizes[order]

    # Each later part must be left at least one group.
    later_parts = 2 if unused_share else 1
    held_out_end = _count_groups(sizes[:-later_parts], held_out_share * len(rows))
    unused_end = held_out_end + _count_groups(sizes[held_out_end:-1], unused_share * len(rows))

    is_training = np.isin(group_of_row, groups[unused_end:])
    is_held_out = np.isin(group_of_row, groups[:held_out_end])
    return RowSplit(np.flatnonzero(is_training), np.flatnonzero(is_held_out))


def _count_groups(sizes: np.ndarray, wanted_rows: float) -> int:
    """Return how many leading groups to take, so that their `sizes` sum most nearly to `wanted_rows`.

    It is at least one, unless no rows are wanted.
    """
    if not wanted_rows:
        return 0
    distances = np.abs(sizes.cumsum() - wanted_rows)
    return int(distances.argmin()) + 1


def _group_rows(rows: RowSet) -> np.ndarray:
    """Return [rows]: a group number that rows share if they name the same image or the same `source`.

    A row that cannot be read is a group of its own.
    """
    found = map_rows(_name_keys, rows.read_as(box_format=None), threads=1, batch=256, quiet=True)
    keys_of_rows = (() if isinstance(keys, Fault) else keys for keys in found)
    return np.array(group_by_keys(keys_of_rows))


def _name_keys(row: Row) -> Keys:
    """Return keys for the row's `source`, and for each image's path, or its bytes if it is embedded."""
    keys = []
    if row.source:
        keys.append(make_key("source", row.source.encode()))
    for image in row.images:
        content = os.fsencode(os.path.realpath(image)) if isinstance(image, Path) else image
        keys.append(make_key("image", content))
    return keys
