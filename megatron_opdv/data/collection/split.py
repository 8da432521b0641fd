"""--split: which rows are held out. A row's content decides, and rows that share an image stay together."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megatron_opdv.config.settings import split_shares
from megatron_opdv.data.check import Fault, map_rows
from megatron_opdv.data.collection.image_identity import (
    Keys,
    group_by_keys,
    image_keys,
    make_key,
    original_keys,
    split_position,
)
from megatron_opdv.data.collection.row_set import RowSet
from megatron_opdv.data.images import load_image
from megatron_opdv.data.split_names import HELD_OUT
from megatron_opdv.data.types import ImageSource, Row
from megatron_opdv.errors import RowError, UserError

_THREADS = min(8, os.cpu_count() or 1)  # each holds a decoded image


class RowSplit(NamedTuple):
    """Ascending row indices. The rows of --split's third share are in neither."""

    training: np.ndarray
    held_out: np.ndarray


def row_keys(
    rows: RowSet, indices: Sequence[int], *, by_source_name: bool = True, quiet: bool = False
) -> list[Keys]:
    """Return the keys of these rows, decoding each of their images once.

    Args:
        rows: All rows.
        indices: Those that are wanted, ascending.
        by_source_name: Whether an equal `source` makes rows the same. Between two data sets it does not,
            as each may have a `0.jpg`.
        quiet: Show no progress bar.

    Returns:
        For each row its keys, the broadest first; none if the row cannot be parsed.
    """
    seen: dict[Path | str, Keys] = {}

    def keys_of(row: Row) -> Keys:
        keys = _source_keys(row, by_source_name)
        for image in row.images:
            name = image if isinstance(image, Path) else make_key("bytes", image)
            if name not in seen:
                seen[name] = _decoded_keys(image)
            keys.extend(seen[name])
        return keys or [make_key("text", json.dumps(row.view().turns).encode())]

    # A box may need its image's size, and an image that is missing must not hide its row's other keys.
    found = map_rows(keys_of, rows.read_as(box_format=None), _THREADS, 32, indices, quiet)
    return [() if isinstance(keys, Fault) else keys for keys in found]


def divide_rows(rows: RowSet, split: str | None, read_keys: Callable[[], Sequence[Keys]]) -> RowSplit:
    """Divide the rows of --data-path. Where the data names held-out rows of its own, those decide.

    Args:
        rows: All rows.
        split: The value of --split. Without it no row is scored.
        read_keys: Gives the keys of every row, which takes a while.
    """
    every_row = np.arange(len(rows))
    by_source = rows.held_out_by_source()
    if by_source:
        training = np.setdiff1d(every_row, np.concatenate(list(by_source.values())))
        scored = next(by_source[name] for name in HELD_OUT if name in by_source)
        return RowSplit(training, np.array(scored if split and split_shares(split)[1] else [], dtype=int))
    if split:
        return split_rows(read_keys(), split)
    return RowSplit(every_row, every_row[:0])


def split_rows(keys: Sequence[Keys], split: str) -> RowSplit:
    """Divide rows by their keys, so that neither the seed nor rows that are added later move one.

    Args:
        keys: Those of every row. Rows with none go to training, whose check reports them.
        split: The value of --split.
    """
    _, held_out_share, unused_share = split_shares(split)
    group_of_row = np.array(group_by_keys(keys))
    positions = {first: split_position(keys[first][0]) for first in np.unique(group_of_row) if keys[first]}
    groups = sorted(positions, key=positions.__getitem__)
    if len(groups) < 1 + (held_out_share > 0):
        raise UserError(
            f"--split {split} keeps the rows of one image together, and there are too few images. "
            "Add some, or give --valid-data-path."
        )

    def count_below(share: float) -> int:
        count = sum(position < share for position in positions.values())
        # In a small set no group may fall on a side. The nearest one then goes there.
        return min(max(count, int(held_out_share > 0)), len(groups) - 1)

    held_out = np.isin(group_of_row, groups[: count_below(held_out_share)])
    not_trained = np.isin(group_of_row, groups[: count_below(held_out_share + unused_share)])
    return RowSplit(np.flatnonzero(~not_trained), np.flatnonzero(held_out))


def _source_keys(row: Row, by_source_name: bool) -> list[str]:
    keys = original_keys(row.source or "")
    if row.source_key:
        return [make_key("source key", ascii(row.source_key).encode()), *keys]
    if row.source and by_source_name:
        keys.append(make_key("source", ascii(row.source).encode()))
    return keys


def _decoded_keys(image: ImageSource) -> Keys:
    name = str(image) if isinstance(image, Path) else ""
    try:
        return image_keys(load_image(image), name)
    except RowError:  # the row's check reports it
        content = os.fsencode(os.path.realpath(image)) if isinstance(image, Path) else image
        return [*original_keys(name), make_key("unreadable", content)]
