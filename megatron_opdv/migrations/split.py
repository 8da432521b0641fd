"""The split of runs that were begun before rows were split by content. Such a run keeps it."""

import os
from pathlib import Path

import numpy as np

from megatron_opdv.config.settings import split_shares
from megatron_opdv.data.check import Fault, map_rows
from megatron_opdv.data.collection.image_identity import Keys, group_by_keys, make_key
from megatron_opdv.data.collection.row_set import RowSet
from megatron_opdv.data.collection.split import RowSplit
from megatron_opdv.data.types import Row


def split_by_order(rows: RowSet, split: str) -> RowSplit:
    """Shuffle the groups of rows that name one image, and give each side those nearest to its share."""
    _, held_out_share, unused_share = split_shares(split)
    found = map_rows(_name_keys, rows.read_as(box_format=None), threads=1, batch=256, quiet=True)
    group_of_row = np.array(group_by_keys(() if isinstance(keys, Fault) else keys for keys in found))
    groups, sizes = np.unique(group_of_row, return_counts=True)
    order = np.random.RandomState(0).permutation(len(groups))

    def take(share: float, start: int, spare: int) -> int:
        if not share:
            return start
        totals = sizes[order[start : len(order) - spare]].cumsum()
        return start + int(np.abs(totals - share * len(rows)).argmin()) + 1

    held_out_end = take(held_out_share, start=0, spare=2 if unused_share else 1)
    unused_end = take(unused_share, start=held_out_end, spare=1)
    training = np.isin(group_of_row, groups[order[unused_end:]])
    held_out = np.isin(group_of_row, groups[order[:held_out_end]])
    return RowSplit(np.flatnonzero(training), np.flatnonzero(held_out))


def _name_keys(row: Row) -> Keys:
    keys = [make_key("source", row.source.encode())] if row.source else []
    for image in row.images:
        content = os.fsencode(os.path.realpath(image)) if isinstance(image, Path) else image
        keys.append(make_key("image", content))
    return keys
