"""`opdv eval --split`: the held-out rows that none of the models has trained on."""

import sys
from collections.abc import Sequence
from pathlib import Path

from megatron_opdv.checkpoint import folders
from megatron_opdv.data.collection.row_set import RowSet
from megatron_opdv.data.collection.split import divide_rows, row_keys
from megatron_opdv.errors import UserError
from megatron_opdv.models.hub import find_model
from megatron_opdv.run.stored_split import same_shares, stored_sides, trained_keys
from megatron_opdv.storage import EXPORT_SPLIT_KEY


def held_out_rows(rows: RowSet, split: str, models: Sequence[str], runs: Sequence[str]) -> list[int]:
    """Return the indices of the rows to score.

    Args:
        rows: Those of --data-path.
        split: The value of --split.
        models: Every --hf-model.
        runs: Those of them that are run folders. The first that split these rows so decides the sides.
    """
    for name in models:
        if name not in runs:
            _refuse_export_of_other_split(name, split)
    checkpoints = {name: folders.require_latest(Path(name).resolve()) for name in runs}
    stored = (stored_sides(run.path.parent, run.identity, rows, split) for run in checkpoints.values())
    sides = next(filter(None, stored), None)
    if sides is None:
        sides = divide_rows(rows, split, lambda: row_keys(rows, range(len(rows))))
    indices = sides.held_out.tolist()
    keys = dict(zip(indices, row_keys(rows, indices), strict=True))
    for name, checkpoint in checkpoints.items():
        trained = trained_keys(checkpoint.path.parent, checkpoint.identity, rows)
        if trained is None:
            raise UserError(
                f"--split: {name} does not list what it trained on, and its data has changed since. "
                "Give the --data-path as it was in training."
            )
        unseen = {index: own for index, own in keys.items() if trained.isdisjoint(own)}
        summary = f"{name} has trained on {len(keys) - len(unseen):,} of the {len(keys):,} held-out rows"
        if not unseen:
            raise UserError(
                f"--split {split}: {summary}. Give the --split of its training, or rows with other images."
            )
        if len(unseen) < len(keys):
            print(f"{summary}, or on copies of their images. Those are not scored.", file=sys.stderr)
        keys = unseen
    return list(keys)


def _refuse_export_of_other_split(name: str, split: str) -> None:
    """An export does not list what it was trained on, but says which --split is safe for it."""
    from safetensors import safe_open

    with safe_open(next(iter(find_model(name).tensor_files.values())), "pt") as file:
        own = (file.metadata() or {}).get(EXPORT_SPLIT_KEY)
    if own is not None and not same_shares(own, split):
        advice = f"Give --split {own}, or name" if own else "Name"
        raise UserError(
            f"--split {split} could score rows that {name} was trained on. {advice} its run folder instead, "
            "which lists them."
        )
