"""Chooses a run's held-out rows, and makes sure that none that is scored has been trained on.

A key is a hash that identifies an image, so that copies of one image are recognised. A row's "side" is
training or held-out. A split "by content" chooses it by the row's keys, so that copies of an image share a
side. A run's "identity" is the record of what a resume must not change.
"""

import hashlib
import json
import logging
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megatron_opdv.checkpoint import folders
from megatron_opdv.checkpoint.folders import Checkpoint
from megatron_opdv.config.settings import Settings
from megatron_opdv.data.collection.image_identity import Keys
from megatron_opdv.data.collection.row_set import RowSet
from megatron_opdv.data.collection.split import RowSplit, divide_rows, row_keys
from megatron_opdv.distributed.world import World, failing_together
from megatron_opdv.errors import UserError
from megatron_opdv.migrations.run_folder import read_run_config
from megatron_opdv.run.stale_scores import ScoredRows
from megatron_opdv.run.stored_split import BY_CONTENT, StoredSplit, data_paths, stored_row_split, trained_keys
from megatron_opdv.storage import Record
from megatron_opdv.training.batches.schedule import CheckedRows, Schedule

log = logging.getLogger(__name__)


class KeyReader:
    """Reads the keys that identify the images of a set's rows, each row once.

    The ranks share the work, so every rank makes every call.

    Attributes:
        rows: The set.
        known: The keys read so far, by row index.
    """

    def __init__(self, rows: RowSet, world: World | None, by_source_name: bool = True) -> None:
        self.rows = rows
        self.known: dict[int, Keys] = {}
        self._world = world
        self._by_source_name = by_source_name

    def read(self, indices: Iterable[int]) -> dict[int, Keys]:
        """Return the keys of the rows at `indices`, by ascending index."""
        wanted = sorted(indices)
        unread = [index for index in wanted if index not in self.known]
        rank = self._world.rank if self._world else 0
        ranks = self._world.size if self._world else 1
        first = len(unread) * rank // ranks
        end = len(unread) * (rank + 1) // ranks
        with failing_together(self._world):
            found = row_keys(
                self.rows, unread[first:end], by_source_name=self._by_source_name, quiet=rank > 0
            )
        by_rank = self._world.all_gather(found) if self._world else [found]
        self.known.update(zip(unread, chain.from_iterable(by_rank), strict=True))
        return {index: self.known[index] for index in wanted}


class Split(NamedTuple):
    """How the rows of --data-path are divided.

    Attributes:
        sides: The indices of the training rows and of the held-out ones.
        by_content: Whether a row's images chose its side. False if an earlier run's split by order is kept.
        keys: The reader of those rows' keys.
    """

    sides: RowSplit
    by_content: bool
    keys: KeyReader


class Separation(NamedTuple):
    """What a run knows once its held-out rows are compared with all that it trains on.

    Attributes:
        stored: What the run folder keeps of the split, for the runs that go on from this one.
        scored: The held-out rows that are scored. None if none is left.
        split_is_safe: Whether none of the rows that --split picks by content was trained on.
    """

    stored: StoredSplit
    scored: ScoredRows | None
    split_is_safe: bool = False


def choose_split(settings: Settings, rows: RowSet, world: World | None) -> Split:
    """Divide the rows by --split. A run that goes on from one with the same rows and flag keeps its sides."""
    keys = KeyReader(rows, world)
    for run, identity in _earlier_runs(settings):
        with failing_together(world):
            sides = stored_row_split(run, identity, rows, settings.split)
        if sides:
            return Split(sides, identity[BY_CONTENT], keys)

    def all_keys() -> list[Keys]:
        return list(keys.read(range(len(rows))).values())

    return Split(divide_rows(rows, settings.split, all_keys), by_content=True, keys=keys)


def separate(
    settings: Settings,
    split: Split,
    schedule: Schedule,
    held_out: CheckedRows | None,
    start: Checkpoint | None,
    world: World | None,
) -> Separation:
    """Keep held-out rows from being scored if this run or an earlier one trains on the same image.

    Such rows are moved to `held_out.faults`. Images are compared by their keys, which are hashes.

    Raises:
        UserError: If a new run has no held-out row left.
    """
    stored = _record_split(settings, split, schedule, start, world, has_held_out=held_out is not None)
    if not held_out:
        return Separation(stored, scored=None)

    reader = split.keys
    if held_out.rows is not reader.rows:
        reader = KeyReader(held_out.rows, world, by_source_name=False)
    held_out_keys = reader.read(held_out.lengths)
    trained = set(stored.trained_keys)
    seen = [index for index, keys in held_out_keys.items() if not trained.isdisjoint(keys)]
    resumes = start is not None and start.belongs_to(settings.save)
    _leave_unscored(held_out, seen, settings, resumes)
    if not held_out.lengths:
        return Separation(stored, scored=None)

    modified = _last_modified(held_out.rows) if settings.valid_data_path else 0
    fingerprint = _fingerprint(held_out, held_out_keys)
    scored = ScoredRows(held_out.rows, sorted(held_out.lengths), fingerprint, modified)
    return Separation(stored, scored, split_is_safe=bool(settings.split and split.by_content and not seen))


def _record_split(
    settings: Settings,
    split: Split,
    schedule: Schedule,
    start: Checkpoint | None,
    world: World | None,
    has_held_out: bool,
) -> StoredSplit:
    """Return the split as the run folder stores it, with a key (a hash) for each image trained on.

    That covers this run's images, and those of the run that wrote the checkpoint `start`.
    """
    rows = split.keys.rows
    trained: set[str] = set()
    rows_with_keys: set[int] = set()  # those whose keys the earlier run has put in `trained`
    with failing_together(world):
        earlier = StoredSplit.read(start.path.parent) if start else None
        if start and earlier:
            trained = set(earlier.trained_keys)
            if start.identity.get("data_path") == rows.fingerprint:
                rows_with_keys = set(earlier.rows_with_keys)
        elif start and has_held_out and not start.belongs_to(settings.save):
            trained = _keys_of_loaded_run(settings, start, rows)

    reachable = _reachable_rows(settings, schedule, has_held_out)
    # Training rows whose keys are already read count too, as that costs nothing.
    reachable |= split.keys.known.keys() & set(split.sides.training.tolist())
    for keys in split.keys.read(reachable - rows_with_keys).values():
        trained.update(keys)
    # The rows on neither side: the third share of --split.
    unused = np.setdiff1d(np.arange(len(rows)), np.concatenate(split.sides))
    return StoredSplit(
        split.sides.held_out.tolist(), unused.tolist(), sorted(trained), sorted(rows_with_keys | reachable)
    )


def _earlier_runs(settings: Settings) -> Iterator[tuple[Path, Record]]:
    """Yield the folder and the identity of each run that this one goes on from, or replays."""
    checkpoint = folders.latest(settings.save)
    if not checkpoint and settings.load:
        checkpoint = folders.latest(settings.load)
    if checkpoint:
        yield checkpoint.path.resolve().parent, checkpoint.identity
    if not settings.replay_rollouts:
        return
    # The flag may name a run folder, its rollouts folder, or one file in that.
    path = settings.replay_rollouts.resolve()
    for folder in (path, *path.parents[:2]):
        config = read_run_config(folder) if (folder / "rollouts").is_dir() else None
        if config:
            yield folder, config["identity"]


def _keys_of_loaded_run(settings: Settings, start: Checkpoint, rows: RowSet) -> set[str]:
    """The keys of the images that the run of --load trained on, where its folder does not list them.

    They are computed from that run's data file. If that has changed or is gone, it warns and returns none; or
    raises UserError if this run applies --split to a file of the same path.
    """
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


def _reachable_rows(settings: Settings, schedule: Schedule, has_held_out: bool) -> set[int]:
    """The indices of the rows that count as trained on: those that the run's steps will draw.

    With held-out rows, all that were checked count, so that a longer run mostly scores the same ones.
    """
    checked = schedule.checked.lengths
    # A dry run stores nothing, so with no held-out rows to compare, the keys would have no use.
    if settings.dry_run and not has_held_out:
        return set()
    draws = settings.train_iters * settings.global_batch_size
    # The search for crops may leave rows out, and rows from later in the order then take their places.
    may_move_up = settings.positive_view == "search"
    if has_held_out or settings.replay_rollouts or may_move_up or draws >= len(checked):
        return set(checked)
    drawn: set[int] = set()
    for step in range(1, settings.train_iters + 1):
        drawn.update(row for _, row in schedule.rows(step))
    return drawn


def _leave_unscored(held_out: CheckedRows, seen: list[int], settings: Settings, resumes: bool) -> None:
    """Mark the held-out rows at the indices `seen` as bad, as their images are trained on, and warn.

    Raises UserError if that would leave a new run with no held-out row.
    """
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
        del held_out.lengths[index]
        del held_out.good[index]
        held_out.faults[index] = f"{held_out.rows[index].where}: its image, or a copy of it, is trained on"


def _last_modified(rows: RowSet) -> float:
    """When the newest of the set's files was written, or 0 if none is on disk."""
    return max((file.path.stat().st_mtime for file in rows.files if file.path.exists()), default=0)


def _fingerprint(held_out: CheckedRows, keys: dict[int, Keys]) -> str:
    """A hash of the scored rows' questions, answers and images."""
    digest = hashlib.sha256()
    for index in sorted(held_out.lengths):
        row = held_out.rows[index]
        digest.update(json.dumps([index, row.view().turns, row.answers, keys[index]]).encode())
    return digest.hexdigest()[:16]
