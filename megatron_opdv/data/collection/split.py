"""--split: which rows are held out. Rows that share an image stay on one side."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from megatron_opdv.config.settings import split_shares
from megatron_opdv.data.check import Fault, map_rows
from megatron_opdv.data.collection.row_set import RowSet
from megatron_opdv.data.types import Row
from megatron_opdv.errors import UserError

type Keys = Sequence[bytes]  # one for each image of a row


def image_keys(rows: RowSet, indices: Sequence[int], quiet: bool = False) -> list[Keys]:
    # A box may need its image's size, and an image that goes missing must not move other rows.
    found = map_rows(_keys, rows.read_as(box_format=None), 1, 256, indices, quiet)
    return [() if isinstance(each, Fault) else each for each in found]


def split_rows(keys: Sequence[Keys], split: str) -> tuple[np.ndarray, np.ndarray]:
    """The training rows and the held-out ones. They depend on the rows alone, so all seeds share them."""
    _, held_out, unused = split_shares(split)
    groups = _groups(keys)
    names, sizes = np.unique(groups, return_counts=True)
    if len(names) < 1 + (held_out > 0) + (unused > 0):
        raise UserError(
            f"--split {split} keeps the rows of one image together, and there are too few images. "
            "Add some, or give --valid-data-path."
        )
    order = np.random.RandomState(0).permutation(len(names))
    sides, start = [], 0
    for share, reserved in (held_out, 1 + (unused > 0)), (unused, 1):
        # As many groups as come nearest to the share, but at least one, and some left for the other sides.
        totals = sizes[order[start : len(order) - reserved]].cumsum()
        count = int(np.abs(totals - share * len(keys)).argmin()) + 1 if share else 0
        sides.append(np.isin(groups, names[order[start : start + count]]))
        start += count
    return np.flatnonzero(~(sides[0] | sides[1])), np.flatnonzero(sides[0])


def _keys(row: Row) -> Keys:
    named = (os.fsencode(os.path.realpath(each)) if isinstance(each, Path) else each for each in row.images)
    source = [b"source:" + row.source.encode()] if row.source else []
    return [hashlib.blake2b(each, digest_size=12).digest() for each in (*named, *source)]


def _groups(keys: Iterable[Keys]) -> np.ndarray:
    """For each row, the first row that it is linked with by shared images."""
    parents: list[int] = []
    firsts: dict[bytes, int] = {}

    def root(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row

    for row, own in enumerate(keys):
        parents.append(row)
        for key in own:
            low, high = sorted((root(row), root(firsts.setdefault(key, row))))
            parents[high] = low
    return np.array([root(row) for row in range(len(parents))])
