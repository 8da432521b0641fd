"""A run folder's split.json: which rows the run holds out, and which images its weights are trained on.

An image is known by its keys, which its copies share; see data/collection/image_identity.py.

A run's "identity" is the record of its fixed flags and of the fingerprints (hashes) of its model and data.
Today a row's content decides its side of the split; earlier releases split "by order", shuffling the rows'
groups.
"""

from __future__ import annotations

from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

from megatron_opdv.config.topics import split_shares
from megatron_opdv.data.collection.row_set import RowSet, open_set
from megatron_opdv.data.collection.split import RowSplit, divide_rows, row_keys
from megatron_opdv.errors import OpdvError, UserError
from megatron_opdv.migrations.run_folder import read_run_config
from megatron_opdv.migrations.split import split_by_order
from megatron_opdv.storage import RUN_SPLIT, Record

FILE = "split.json"
BY_CONTENT = "split_by_content"  # the key in a run's identity; false if the run keeps a split by order


@dataclass(frozen=True)
class StoredSplit:
    """The content of split.json. Rows are indices into --data-path."""

    held_out: list[int]
    unused: list[int]  # rows that are neither trained on nor held out
    trained_keys: list[str]  # of the rows that this run can reach, and of those of the runs that it loaded
    rows_with_keys: list[int]  # the rows whose keys are among `trained_keys`

    @staticmethod
    def read(run: Path) -> StoredSplit | None:
        """Return a run folder's split, or None if it has stored none. Raise UserError if it is damaged."""
        path = run / FILE
        if not path.exists():
            return None
        record = RUN_SPLIT.read(path)
        values = {}
        for field in fields(StoredSplit):
            if not isinstance(record.get(field.name), list):
                raise UserError(f"{path} is damaged. Restore it from a copy of the run, or delete it.")
            values[field.name] = record[field.name]
        return StoredSplit(**values)

    def write(self, run: Path) -> None:
        """Write this split into a run folder."""
        RUN_SPLIT.write(run / FILE, vars(self))


def stored_row_split(run: Path, identity: Record, rows: RowSet, split: str | None) -> RowSplit | None:
    """Return the rows that a stored run trains on and holds out; None if it had other rows or shares.

    The split comes from the run's split.json. Without that file, it is computed as the run computed it.

    Args:
        run: Its folder.
        identity: Its identity, from a checkpoint or from its config.
        rows: Those of --data-path.
        split: The value of --split, such as "95,5": the shares of the training and the held-out rows.
    """
    if identity.get("data_path") != rows.fingerprint or not same_shares(identity["split"], split):
        return None
    if stored := StoredSplit.read(run):
        training = np.setdiff1d(np.arange(len(rows)), stored.held_out + stored.unused)
        return RowSplit(training, np.array(stored.held_out, dtype=int))
    if identity[BY_CONTENT]:
        return divide_rows(rows, split, lambda: row_keys(rows, range(len(rows))))
    return split_by_order(rows, split)


def same_shares(one: str | None, other: str | None) -> bool:
    """Return whether two values of --split mean the same, as "9,1" and "90,10" do, or both are unset."""
    if not one or not other:
        return not one and not other
    return np.allclose(split_shares(one), split_shares(other), rtol=0, atol=1e-12)


def trained_keys(run: Path, identity: Record, rows: RowSet) -> set[str] | None:
    """Return the hashes of the images that a stored run may have trained on, or None if they are unknown.

    A run with no split.json needs its data as it was: either `rows`, or the files that its config names.

    Args:
        run: Its folder.
        identity: Its identity.
        rows: Those of the --data-path at hand.
    """
    if stored := StoredSplit.read(run):
        return set(stored.trained_keys)
    if "data_path" not in identity:  # an imported model
        return set()
    own_rows = rows if rows.fingerprint == identity["data_path"] else _reopen_rows(run)
    if own_rows is None:
        return None
    row_split = stored_row_split(run, identity, own_rows, identity["split"])
    if row_split is None:  # its files have changed
        return None
    keys: set[str] = set()
    for keys_of_row in row_keys(own_rows, row_split.training.tolist()):
        keys.update(keys_of_row)
    return keys


def data_paths(run: Path) -> list[str]:
    """Return the --data-path of a run's latest start. Its config.json stores a single path as a string."""
    settings = read_run_config(run).get("settings", {})
    paths = settings.get("data_path", [])
    return [paths] if isinstance(paths, str) else paths


def _reopen_rows(run: Path) -> RowSet | None:
    """Open the files that a run's config names, as they are now. Return None if they cannot be opened."""
    paths = data_paths(run)
    if not paths:
        return None
    column = read_run_config(run)["settings"].get("column")
    try:
        return open_set(paths, column=column)
    except OpdvError:
        return None
