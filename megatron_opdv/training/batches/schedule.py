"""Which rows each step trains on. That depends on the seed and the step alone, so a resume needs no state.

A mixture is a --data-path with several weighted parts. A draw is one place in the run's endless order of
rows. A fault is the reason why a row is bad.
"""

import math
from bisect import bisect_left
from collections.abc import Container, Sequence
from functools import partial
from itertools import chain, islice

import numpy as np

from megatron_opdv.config.settings import Settings
from megatron_opdv.data.check import THREADS, CheckedRow, Fault, RowCheck, map_rows
from megatron_opdv.data.collection.row_set import RowSet
from megatron_opdv.distributed.world import World
from megatron_opdv.errors import UserError
from megatron_opdv.rollout.replay import ReplayEngine

_ALWAYS_CHECKED = 20_000  # of a longer file, only these and the rows that the run will reach are checked
_FAULTS_SHOWN = 5
_IGNORED_FIELDS_SHOWN = 20


class CheckedRows:
    """A set of rows, and what checking has found of them. The ranks divide the work of checking.

    Args:
        world: None to check in this process alone.

    Attributes:
        lengths: The prompt length of each good row that has been checked, by row index.
        good: The whole result of each of those checks, by row index.
        faults: Why each bad row is bad, by row index.
    """

    def __init__(self, rows: RowSet, row_check: RowCheck, settings: Settings, world: World | None) -> None:
        self.rows = rows
        self.row_check = row_check
        self.lengths: dict[int, int] = {}
        self.good: dict[int, CheckedRow] = {}
        self.faults: dict[int, str] = {}
        self._stops_at_bad_row = settings.on_bad_row == "error"
        self._world = world
        self._has_images = False

    def check(self, indices: list[int]) -> None:
        """Check these rows, and note the results. Every rank calls it, and learns of all the rows.

        Raises:
            UserError: Some row is bad, under --on-bad-row error.
        """
        for result in self._check_on_all_ranks(sorted(indices)):  # parquet is slow to read out of order
            if isinstance(result, Fault):
                self.faults[result.index] = result.message
            else:
                self.lengths[result.row_index] = result.length
                self.good[result.row_index] = result
                self._has_images |= bool(result.sizes)
        if self.faults and self._stops_at_bad_row:
            raise UserError(self._describe_faults())

    def require_a_good_row(self) -> None:
        """Raise UserError if no checked row is good, or if none has an image where one is expected."""
        if not self.lengths:
            first_fault = next(iter(self.faults.values()), "")
            raise UserError(f"{self.rows.name} has no usable row. {first_fault}{self._ignored_fields_hint()}")
        if not self._has_images:
            self.rows.refuse_without_images(always=self.row_check.positive_view is not None)

    def _check_on_all_ranks(self, indices: list[int]) -> list[CheckedRow | Fault]:
        """Let the ranks take the rows in turn, and return the results of all of them."""
        check_rows = partial(map_rows, self.row_check, self.rows, THREADS, batch=32)
        world = self._world
        if world is None:
            return list(check_rows(only=indices, quiet=False))
        with world.failing_together():
            results = list(check_rows(only=indices[world.rank :: world.size], quiet=world.rank > 0))
        return list(chain.from_iterable(world.all_gather(results)))

    def _describe_faults(self) -> str:
        """Return a message with the first few faults, and what to do about them."""
        lines = [self.faults[index] for index in sorted(self.faults)[:_FAULTS_SHOWN]]
        if len(self.faults) > _FAULTS_SHOWN:
            lines.append(f"... and {len(self.faults) - _FAULTS_SHOWN} more")
        listing = "\n".join(lines) + self._ignored_fields_hint()
        return f"{listing}\nSee all with `opdv data check`, or pass --on-bad-row skip."

    def _ignored_fields_hint(self) -> str:
        """Return a line that lists unread fields if no row is good, as a misnamed column is often why."""
        if self.lengths:
            return ""
        names = self.rows.ignored_fields()[:_IGNORED_FIELDS_SHOWN]
        if not names:
            return ""
        return "\nThese fields are ignored: " + ", ".join(map(repr, names))


class _RowStream:
    """An endless order of one part's rows: each epoch is a new shuffle of them.

    Args:
        rows: The row indices to shuffle.
        part_index: Which part of the mixture they are, so that each part has shuffles of its own.

    Attributes:
        size: The number of rows in an epoch.
    """

    def __init__(self, rows: np.ndarray, seed: int, part_index: int) -> None:
        self._rows = rows
        self._seed = seed
        self._part_index = part_index
        self.leave_out([])

    def leave_out(self, left_out: list[int]) -> None:
        """Skip these rows in every epoch. The others keep their order."""
        self._left_out = left_out
        self._cached_epoch = -1
        self._cached_order = np.empty(0)
        is_kept = ~np.isin(self._rows, left_out)
        self.size = int(is_kept.sum())

    def row(self, draw: int) -> int:
        """Return the row at position `draw` of the endless order, counted from 0."""
        epoch, index = divmod(draw, self.size)
        if epoch != self._cached_epoch:
            order = self.shuffled(epoch)
            self._cached_order = order[~np.isin(order, self._left_out)]
            self._cached_epoch = epoch
        return int(self._cached_order[index])

    def shuffled(self, epoch: int) -> np.ndarray:
        """Return all the rows, those left out too, in this epoch's order."""
        seed = [self._seed, epoch]
        if self._part_index > 0:  # the first part is shuffled as it would be on its own
            seed.append(self._part_index)
        # Of NumPy's generators, only this one promises the same numbers in every release.
        permutation = np.random.RandomState(seed).permutation(len(self._rows))
        return self._rows[permutation]


class Schedule:
    """The rows of each step. Each epoch is a new shuffle of the good rows, and a step may span two.

    Each part of a mixture has epochs of its own. The constructor checks the rows that the run will reach.

    Args:
        training: The indices of the rows that are not held out.
        replay: Saved rollouts, which then decide each step's rows.

    Attributes:
        size: The number of training rows, good or bad.
        left_out: The rows that the order skips. A checkpoint stores them, so that a resume keeps its order.
    """

    def __init__(
        self, checked: CheckedRows, training: np.ndarray, settings: Settings, replay: ReplayEngine | None
    ) -> None:
        self.checked = checked
        self.size = len(training)
        self._batch_size = settings.global_batch_size
        self._train_iters = settings.train_iters
        self._replay = replay
        self._parts = checked.rows.parts
        self._streams = []
        for part_index, part in enumerate(self._parts):
            in_part = (training >= part.rows.start) & (training < part.rows.stop)
            self._streams.append(_RowStream(training[in_part], settings.seed, part_index))

        if replay:
            self._check_replayed_rows(replay, training)
        else:
            self._check_as_far_as_needed(checked.faults)
        checked.require_a_good_row()
        self.keep_order(sorted(checked.faults))

    def keep_order(self, left_out: list[int]) -> None:
        """Leave exactly these rows out of the order of training rows, and check the rows now reached.

        A resume passes the checkpoint's list, so that its order is the same even if rows have turned bad
        or good since.

        Raises UserError if a part has no row left. A replay only stores the list, as its saved rollouts
        decide the rows.
        """
        self.left_out = left_out
        if self._replay:
            return
        for part, stream in zip(self._parts, self._streams, strict=True):
            stream.leave_out(left_out)
            if not stream.size:
                raise UserError(f"{part.name} has no row to train on: all are bad or held out. Remove it.")
        self._check_as_far_as_needed(set(left_out))

    def rows(self, step: int) -> list[tuple[int, int]]:
        """Return (index in the batch, row index) for each prompt of `step`. A bad row's index is skipped."""
        if self._replay:
            rows = self._replay.rows(step)
        else:
            weights = [part.weight for part in self._parts]
            draws = draws_between(weights, (step - 1) * self._batch_size, step * self._batch_size)
            rows = [self._streams[part].row(draw) for part, draw in draws]
        return [(slot, row) for slot, row in enumerate(rows) if row in self.checked.lengths]

    def _check_replayed_rows(self, replay: ReplayEngine, training: np.ndarray) -> None:
        """Check the rows that saved rollouts answer, none of which may be held out.

        Raises UserError if one is not among the `training` indices.
        """
        distinct: set[int] = set()
        for step in replay.steps:
            distinct.update(replay.rows(step))
        replayed = sorted(distinct)
        held_out = np.setdiff1d(replayed, training)
        if len(held_out):
            raise UserError(f"--replay-rollouts trains on row {held_out[0]}, which --split holds out.")
        self.checked.check(replayed)

    def _check_as_far_as_needed(self, left_out: Container[int]) -> None:
        """Check each part's rows in their first epoch's order, until it has enough that are not `left_out`.

        `left_out` may be the dictionary of faults, which grows with each round of checking.
        """
        checked = self.checked
        total = max(_ALWAYS_CHECKED, self._train_iters * self._batch_size)
        for part, stream in zip(self._parts, self._streams, strict=True):
            order = stream.shuffled(epoch=0)
            # The part's share of the rows, and a few more, as `draws_between` keeps shares only roughly.
            needed_count = math.ceil(part.weight * (total + len(self._parts))) + 1
            while True:
                usable = (row for row in map(int, order) if row not in left_out)
                needed = islice(usable, needed_count)
                unchecked = [
                    row for row in needed if row not in checked.lengths and row not in checked.faults
                ]
                if not unchecked:
                    break
                checked.check(unchecked)


def draws_between(weights: Sequence[float], start: int, stop: int) -> list[tuple[int, int]]:
    """Interleave the parts of a mixture, and return the run's draws number `start` to `stop - 1`.

    A part's draw number n is due at the time (n + 1/2) / weight, and draws are taken in order of time. So any
    run of draws has nearly each part's share.

    Args:
        weights: Each part's share of the draws. They add up to 1.

    Returns:
        For each draw, its part's index, and how many draws that part has had before.
    """

    def due_time(part: int, draw: int) -> float:
        return (draw + 0.5) / weights[part]

    # Skip ahead to a time by which at most `start` draws were due.
    # By time t, each part is less than one draw from its share of t, so one draw a part is margin enough.
    time = max(0, start - len(weights))
    parts = range(len(weights))
    counts = [bisect_left(range(time + 1), float(time), key=partial(due_time, part)) for part in parts]
    skipped = sum(counts)

    draws = []
    for _ in range(skipped, stop):
        part = min(parts, key=lambda part: due_time(part, counts[part]))
        draws.append((part, counts[part]))
        counts[part] += 1
    return draws[start - skipped :]
