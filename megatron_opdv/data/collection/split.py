"""--split: which rows are held out. A row's content decides, and rows that share an image stay together.

A row's "keys" are hashes of its images' pixels and of the photo that it was made from. Rows that share a key
count as the same. A row's "side" is whether it is trained on or held out.
"""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megatron_opdv.config.topics import split_shares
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
from megatron_opdv.data.types import ImageSource, Row
from megatron_opdv.errors import RowError, UserError

_THREADS = min(8, os.cpu_count() or 1)  # each holds a decoded image


class RowSplit(NamedTuple):
    """The ascending indices of the training and the held-out rows. --split's third share is in neither."""

    training: np.ndarray
    held_out: np.ndarray


def row_keys(
    rows: RowSet, indices: Sequence[int], *, by_source_name: bool = True, quiet: bool = False
) -> list[Keys]:
    """Return the keys that identify these rows' content, decoding each of their images once.

    Rows that share a key show the same image; or, if they have no image, the same text.

    Args:
        rows: All rows.
        indices: The rows whose keys are wanted, ascending.
        by_source_name: Whether an equal `source` makes rows the same. Between two data sets it does not,
            as each may have a `0.jpg`.
        quiet: Show no progress bar.

    Returns:
        For each row its keys (hashes), those of its original photo first; none if the row cannot be parsed.
    """
    keys_by_image: dict[Path | str, Keys] = {}  # by the image's path, or by a hash of its bytes

    def keys_of(row: Row) -> Keys:
        """Return the keys of a row's source photo and images; if it has neither, a hash of its chat."""
        keys = _source_keys(row, by_source_name)
        for image in row.images:
            path_or_hash = image if isinstance(image, Path) else make_key("bytes", image)
            if path_or_hash not in keys_by_image:
                keys_by_image[path_or_hash] = _decode_image_keys(image)
            keys.extend(keys_by_image[path_or_hash])
        if keys:
            return keys
        chat = json.dumps(row.view().turns)
        return [make_key("text", chat.encode())]

    # A box may need its image's size, and an image that is missing must not hide its row's other keys.
    rows_without_boxes = rows.read_as(box_format=None)
    results = map_rows(keys_of, rows_without_boxes, _THREADS, batch=32, only=indices, quiet=quiet)
    return [() if isinstance(result, Fault) else result for result in results]


def divide_rows(rows: RowSet, split: str | None, read_keys: Callable[[], Sequence[Keys]]) -> RowSplit:
    """Divide the rows of --data-path into training and held-out rows.

    Where the data names held-out rows of its own, those decide. Otherwise the rows' content does.

    Args:
        rows: All rows.
        split: The value of --split. Without it no row is used for validation.
        read_keys: Returns the keys of every row. That takes a while, so it is called only if need be.
    """
    all_rows = np.arange(len(rows))
    no_rows = np.arange(0)
    by_source = rows.held_out_by_source()  # the rows that the data's own columns or file names hold out
    if not by_source:
        return split_rows(read_keys(), split) if split else RowSplit(all_rows, no_rows)

    training = np.setdiff1d(all_rows, np.concatenate(list(by_source.values())))
    held_out_share = split_shares(split)[1] if split else 0
    if not held_out_share:
        return RowSplit(training, no_rows)
    scored = by_source.get("validation") or by_source["test"]
    return RowSplit(training, np.array(scored, dtype=int))


def split_rows(keys: Sequence[Keys], split: str) -> RowSplit:
    """Divide rows by their content's hashes, so that no seed and no added row changes a row's side.

    Rows that share a key form a group. Each group has a position from 0 to 1, and the lowest are held out.

    Args:
        keys: Those of every row. Rows with none go to training, whose check reports them.
        split: The value of --split.
    """
    _, held_out_share, unused_share = split_shares(split)
    group_of_row = np.array(group_by_keys(keys))  # a group is known by the index of its first row
    positions = {}
    for group in np.unique(group_of_row):
        if keys[group]:
            positions[group] = split_position(keys[group][0])
    groups = sorted(positions, key=lambda group: positions[group])
    min_held_out = 1 if held_out_share > 0 else 0
    if len(groups) < 1 + min_held_out:
        raise UserError(
            f"--split {split} keeps the rows of one image together, and there are too few images. "
            "Add some, or give --valid-data-path."
        )

    def is_below(share: float) -> np.ndarray:
        """Return for each row whether its group's position is below `share`."""
        count = sum(position < share for position in positions.values())
        # In a small set, training or validation may get no group. The nearest one then goes there.
        count = min(max(count, min_held_out), len(groups) - 1)
        return np.isin(group_of_row, groups[:count])

    is_held_out = is_below(held_out_share)
    is_trained = ~is_below(held_out_share + unused_share)
    return RowSplit(np.flatnonzero(is_trained), np.flatnonzero(is_held_out))


def _source_keys(row: Row, by_source_name: bool) -> list[str]:
    """Return the keys of the photo that a row was made from; none if the row does not name one.

    They come from its `source_key`, or else, with `by_source_name`, from the file name in `source`. A
    `source` that is named as Roboflow names its augmented copies also gives the key of their original.
    """
    keys = original_keys(row.source or "")
    if row.source_key:
        return [make_key("source key", ascii(row.source_key).encode()), *keys]
    if row.source and by_source_name:
        keys.append(make_key("source", ascii(row.source).encode()))
    return keys


def _decode_image_keys(image: ImageSource) -> Keys:
    """Decode an image and return its keys. One that cannot be decoded is known by its path or its bytes."""
    name = str(image) if isinstance(image, Path) else ""
    try:
        return image_keys(load_image(image), name)
    except RowError:  # the row's check reports it
        content = os.fsencode(os.path.realpath(image)) if isinstance(image, Path) else image
        return [*original_keys(name), make_key("unreadable", content)]
