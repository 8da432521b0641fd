"""`opdv eval --split`: the held-out rows that none of the models has trained on.

A "run" is the folder of a training run, and an "export" is a Hugging Face model made from one. A row's keys
are hashes of its content that copies of its images share. A run stores the keys of its training rows.
"""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from megatron_opdv.checkpoint.folders import Checkpoint, require_latest
from megatron_opdv.data.collection.row_set import RowSet
from megatron_opdv.data.collection.split import divide_rows, row_keys
from megatron_opdv.errors import UserError
from megatron_opdv.models.hub import find_model
from megatron_opdv.run.stored_split import same_shares, stored_row_split, trained_keys
from megatron_opdv.storage import EXPORT_SPLIT_KEY


def held_out_rows(rows: RowSet, split: str, models: Sequence[str], runs: Sequence[str]) -> list[int]:
    """Return the indices of the rows to score: the held-out ones, less any that one of the runs trained on.

    Args:
        rows: The rows of --data-path.
        split: The value of --split.
        models: Every value of --hf-model.
        runs: Those of them that are run folders.

    Raises:
        UserError: If no row is left, or if it cannot be known which rows a model has trained on.
    """
    for name in models:
        if name not in runs:
            _refuse_export_of_other_split(name, split)
    checkpoints = {name: require_latest(Path(name).resolve()) for name in runs}
    indices = _held_out_indices(rows, split, checkpoints.values())
    keys_by_row = dict(zip(indices, row_keys(rows, indices), strict=True))

    for name, checkpoint in checkpoints.items():
        trained = trained_keys(checkpoint.path.parent, checkpoint.identity, rows)
        if trained is None:
            raise UserError(
                f"--split: {name} does not list what it trained on, and its data has changed since. "
                "Give the --data-path as it was in training."
            )
        unseen = {index: keys for index, keys in keys_by_row.items() if trained.isdisjoint(keys)}
        num_seen = len(keys_by_row) - len(unseen)
        summary = f"{name} has trained on {num_seen:,} of the {len(keys_by_row):,} held-out rows"
        if not unseen:
            raise UserError(
                f"--split {split}: {summary}. Give the --split of its training, or rows with other images."
            )
        if num_seen:
            print(f"{summary}, or on copies of their images. Those are not scored.", file=sys.stderr)
        keys_by_row = unseen
    return list(keys_by_row)


def _held_out_indices(rows: RowSet, split: str, checkpoints: Iterable[Checkpoint]) -> list[int]:
    """Return the indices of the rows that --split holds out.

    If one of the checkpoints' runs has split these same rows by these shares, the first such split is used.
    """
    for checkpoint in checkpoints:
        row_split = stored_row_split(checkpoint.path.parent, checkpoint.identity, rows, split)
        if row_split:
            return row_split.held_out.tolist()
    row_split = divide_rows(rows, split, lambda: row_keys(rows, range(len(rows))))
    return row_split.held_out.tolist()


def _refuse_export_of_other_split(name: str, split: str) -> None:
    """Raise a UserError if the model `name` is the export of a run that had another --split.

    An export does not list what it was trained on, but its metadata says which --split is safe for it.
    """
    from safetensors import safe_open

    first_file = next(iter(find_model(name).tensor_files.values()))
    with safe_open(first_file, "pt") as file:
        metadata = file.metadata() or {}
    safe_split = metadata.get(EXPORT_SPLIT_KEY)  # empty if none is safe
    if safe_split is not None and not same_shares(safe_split, split):
        advice = f"Give --split {safe_split}, or name" if safe_split else "Name"
        raise UserError(
            f"--split {split} could score rows that {name} was trained on. {advice} its run folder instead, "
            "which lists them."
        )
