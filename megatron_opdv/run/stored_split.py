"""A run folder's split.json: which rows the run holds out, and which images its weights are trained on."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

from megatron_opdv.config.settings import split_shares
from megatron_opdv.data.collection.row_set import RowSet, open_set
from megatron_opdv.data.collection.split import RowSplit, divide_rows, row_keys
from megatron_opdv.errors import UserError
from megatron_opdv.migrations.run_folder import read_run_config
from megatron_opdv.migrations.split import split_by_order
from megatron_opdv.storage import RUN_SPLIT, Record

FILE = "split.json"
# In a run's identity. False or absent where a run keeps the split by order that it began with.
BY_CONTENT = "split_by_content"


@dataclass(frozen=True)
class StoredSplit:
    held_out: list[int]  # rows of --data-path
    unused: list[int]
    trained_keys: list[str]  # of the rows that this run can reach, and of those of the runs that it loaded
    rows_with_keys: list[int]  # the rows of --data-path whose keys are among those

    @staticmethod
    def read(run: Path) -> StoredSplit | None:
        if not (run / FILE).exists():
            return None
        record = RUN_SPLIT.read(run / FILE)
        names = [field.name for field in fields(StoredSplit)]
        if not all(isinstance(record.get(name), list) for name in names):
            raise UserError(f"{run / FILE} is damaged. Restore it from a copy of the run, or delete it.")
        return StoredSplit(**{name: record[name] for name in names})

    def write(self, run: Path) -> None:
        RUN_SPLIT.write(run / FILE, vars(self))


def stored_sides(run: Path, identity: Record, rows: RowSet, split: str | None) -> RowSplit | None:
    """Return the sides that a run made of these rows with this --split; None if it had others.

    Args:
        run: Its folder.
        identity: Its identity, from a checkpoint or from its config.
        rows: Those of --data-path.
        split: The value of --split.
    """
    if identity.get("data_path") != rows.fingerprint or not same_shares(identity.get("split"), split):
        return None
    if stored := StoredSplit.read(run):
        training = np.setdiff1d(np.arange(len(rows)), stored.held_out + stored.unused)
        return RowSplit(training, np.array(stored.held_out, dtype=int))
    if identity[BY_CONTENT]:
        return divide_rows(rows, split, lambda: row_keys(rows, range(len(rows))))
    return split_by_order(rows, split) if split else RowSplit(np.arange(len(rows)), np.arange(0))


def same_shares(one: str | None, other: str | None) -> bool:
    if not one or not other:
        return not one and not other
    return np.allclose(split_shares(one), split_shares(other), rtol=0, atol=1e-12)


def trained_keys(run: Path, identity: Record, rows: RowSet) -> set[str] | None:
    """Return the keys of the rows that a run may have trained on.

    A run with no split.json needs its data as it was: either `rows`, or the files that its config names.
    If that is gone, the result is None.
    """
    if stored := StoredSplit.read(run):
        return set(stored.trained_keys)
    if "data_path" not in identity:  # an imported model
        return set()
    for candidate in _possible_rows(run, rows):
        if candidate.fingerprint == identity["data_path"]:
            sides = stored_sides(run, identity, candidate, identity.get("split"))
            assert sides
            training = sides.training.tolist()
            return {key for keys in row_keys(candidate, training) for key in keys}
    return None


def data_paths(run: Path) -> list[str]:
    """Return the --data-path of a run's latest start."""
    paths = read_run_config(run).get("settings", {}).get("data_path", [])
    return [paths] if isinstance(paths, str) else paths


def _possible_rows(run: Path, rows: RowSet) -> Iterator[RowSet]:
    yield rows
    if paths := data_paths(run):
        with suppress(UserError):
            yield open_set(paths, column=read_run_config(run)["settings"].get("column"))
