"""Chooses a run's held-out rows, and makes sure that none that is scored has been trained on."""

import hashlib
import json
import logging
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megatron_opdv.checkpoint import folders
from megatron_opdv.checkpoint.folders import Checkpoint
from megatron_opdv.config.settings import Settings
from megatron_opdv.data.collection.image_identity import Keys
from megatron_opdv.data.collection.row_set import RowSet
from megatron_opdv.data.collection.split import RowSplit, divide_rows, row_keys
from megatron_opdv.distributed.world import World
from megatron_opdv.errors import UserError
from megatron_opdv.migrations.run_folder import read_run_config
from megatron_opdv.run.stale_scores import ScoredRows
from megatron_opdv.run.stored_split import BY_CONTENT, StoredSplit, data_paths, stored_sides, trained_keys
from megatron_opdv.storage import Record
from megatron_opdv.training.batches.schedule import CheckedRows, Schedule

log = logging.getLogger(__name__)


class KeyReader:
    """The keys of a set's rows, each read once. The ranks share the work, so every rank makes every call."""

    def __init__(self, rows: RowSet, world: World | None, by_source_name: bool = True) -> None:
        self.rows = rows
        self.known: dict[int, Keys] = {}
        self._world = world
        self._by_source_name = by_source_name

    def read(self, indices: Iterable[int]) -> dict[int, Keys]:
        wanted = sorted(indices)
        new = [index for index in wanted if index not in self.known]
        rank = self._world.rank if self._world else 0
        ranks = self._world.size if self._world else 1
        own = new[len(new) * rank // ranks : len(new) * (rank + 1) // ranks]
        with _together(self._world):
            found = row_keys(self.rows, own, by_source_name=self._by_source_name, quiet=rank > 0)
        shares = self._world.all_gather(found) if self._world else [found]
        self.known.update(zip(new, (keys for share in shares for keys in share), strict=True))
        return {index: self.known[index] for index in wanted}


class Split(NamedTuple):
    sides: RowSplit
    by_content: bool  # False where an earlier run's split by order is kept
    keys: KeyReader  # of the rows of --data-path


class Separation(NamedTuple):
    """What a run knows once its held-out rows are compared with all that it trains on."""

    stored: StoredSplit
    scored: ScoredRows | None  # None if no held-out row is left
    split_is_safe: bool = False  # whether none of the rows that --split picks by content was trained on


def choose_split(settings: Settings, rows: RowSet, world: World | None) -> Split:
    """A run that goes on from another with the same rows and --split keeps that one's sides."""
    keys = KeyReader(rows, world)
    for run, identity in _earlier_runs(settings):
        with _together(world):
            sides = stored_sides(run, identity, rows, settings.split)
        if sides:
            return Split(sides, identity[BY_CONTENT], keys)
    sides = divide_rows(rows, settings.split, lambda: list(keys.read(range(len(rows))).values()))
    return Split(sides, True, keys)


def separate(
    settings: Settings,
    split: Split,
    schedule: Schedule,
    held_out: CheckedRows | None,
    start: Checkpoint | None,
    world: World | None,
) -> Separation:
    """List as faults the held-out rows that share an image with a training row, of this run or an earlier.

    Raises:
        UserError: If a new run has no held-out row left.
    """
    rows = split.keys.rows
    resumes = start is not None and start.belongs_to(settings.save)
    with _together(world):
        stored = StoredSplit.read(start.path.parent) if start else None
        trained = set(stored.trained_keys) if stored else set()
        if start and held_out and not stored and not resumes:
            trained = _keys_of_loaded_run(settings, start, rows)
    same_rows = start is not None and start.identity.get("data_path") == rows.fingerprint
    rows_with_keys = set(stored.rows_with_keys) if stored and same_rows else set()
    reachable = _reachable_rows(settings, schedule, compared=held_out is not None)
    reachable |= split.keys.known.keys() & set(split.sides.training.tolist())
    for keys in split.keys.read(reachable - rows_with_keys).values():
        trained.update(keys)
    unused = np.setdiff1d(np.arange(len(rows)), np.concatenate(split.sides))
    record = StoredSplit(
        split.sides.held_out.tolist(), unused.tolist(), sorted(trained), sorted(rows_with_keys | reachable)
    )
    if not held_out:
        return Separation(record, None)
    reader = split.keys if held_out.rows is rows else KeyReader(held_out.rows, world, by_source_name=False)
    held_out_keys = reader.read(held_out.lengths)
    seen = [index for index, keys in held_out_keys.items() if not trained.isdisjoint(keys)]
    _leave_unscored(held_out, seen, settings, resumes)
    if not held_out.lengths:
        return Separation(record, None)
    files = [file.path for file in held_out.rows.files if settings.valid_data_path and file.path.exists()]
    modified = max((path.stat().st_mtime for path in files), default=0)
    fingerprint = _fingerprint(held_out, held_out_keys)
    scored = ScoredRows(held_out.rows, sorted(held_out.lengths), fingerprint, modified)
    return Separation(record, scored, split_is_safe=bool(settings.split and split.by_content and not seen))


def _earlier_runs(settings: Settings) -> Iterator[tuple[Path, Record]]:
    """Yield the folder and the identity of each run that this one goes on from, or replays."""
    for folder in (settings.save, settings.load):
        if folder and (checkpoint := folders.latest(folder)):
            yield checkpoint.path.resolve().parent, checkpoint.identity
            break
    if settings.replay_rollouts:
        path = settings.replay_rollouts.resolve()
        for folder in (path, *path.parents[:2]):
            if (folder / "rollouts").is_dir() and (config := read_run_config(folder)):
                yield folder, config["identity"]


def _keys_of_loaded_run(settings: Settings, start: Checkpoint, rows: RowSet) -> set[str]:
    run = start.path.parent
    keys = trained_keys(run, start.identity, rows)
    if keys is not None:
        return keys
    unknown = f"--load: {run} does not list what it trained on, and its --data-path has changed or is gone"
    if settings.split and set(data_paths(run)) & set(settings.data_path):
        raise UserError(
            f"{unknown}, so --split could hold out rows that it has trained on. Restore that file and give "
            "the new rows as another, or hold out new images with --valid-data-path."
        )
    log.warning("%s. Take care that it has not trained on the held-out rows.", unknown)
    return set()


def _reachable_rows(settings: Settings, schedule: Schedule, compared: bool) -> set[int]:
    """With held-out rows, all that were checked, so that a longer run mostly scores the same ones."""
    checked = schedule.checked.lengths
    if settings.dry_run and not compared:
        return set()
    draws = settings.train_iters * settings.global_batch_size
    if compared or settings.replay_rollouts or draws >= len(checked):
        return set(checked)
    return {row for step in range(1, settings.train_iters + 1) for _, row in schedule.rows(step)}


def _leave_unscored(held_out: CheckedRows, seen: list[int], settings: Settings, resumes: bool) -> None:
    if not seen:
        return
    trainers = f"--data-path, or --load {settings.load}," if settings.load else "--data-path"
    first = held_out.rows[seen[0]].where
    summary = (
        f"{len(seen):,} of {len(held_out.lengths):,} held-out rows have an image that {trainers} "
        f"trains on, or a copy of one (first: {first})"
    )
    if len(seen) == len(held_out.lengths) and not resumes:
        raise UserError(f"{summary}. Give --valid-data-path other images, or use --split 90,10.")
    log.warning("%s. They are not scored.", summary)
    for index in seen:
        del held_out.lengths[index], held_out.good[index]
        held_out.faults[index] = f"{held_out.rows[index].where}: its image, or a copy of it, is trained on"


def _fingerprint(held_out: CheckedRows, keys: dict[int, Keys]) -> str:
    digest = hashlib.sha256()
    for index in sorted(held_out.lengths):
        row = held_out.rows[index]
        digest.update(json.dumps([index, row.view().turns, row.answers, keys[index]]).encode())
    return digest.hexdigest()[:16]


def _together(world: World | None) -> AbstractContextManager[None]:
    return world.failing_together() if world else nullcontext()
