"""Which rows each step trains on. That depends on the seed and the step alone, so a resume needs no state."""

import math
from bisect import bisect_left
from collections.abc import Container, Sequence
from contextlib import nullcontext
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


class CheckedRows:
    """Rows with each one's prompt length, or its fault. The ranks share the work of checking them."""

    def __init__(self, rows: RowSet, row_check: RowCheck, settings: Settings, world: World | None) -> None:
        self.rows, self.row_check, self._settings, self._world = rows, row_check, settings, world
        self.lengths: dict[int, int] = {}
        self.good: dict[int, CheckedRow] = {}
        self.faults: dict[int, str] = {}
        self._has_images = False

    def check(self, indices: list[int]) -> None:
        rank, size = (self._world.rank, self._world.size) if self._world else (0, 1)
        own = sorted(indices)[rank::size]  # parquet is slow to read out of order
        with self._world.failing_together() if self._world else nullcontext():
            results = list(map_rows(self.row_check, self.rows, THREADS, 32, own, quiet=rank > 0))
        for result in chain(*(self._world.all_gather(results) if self._world else [results])):
            if isinstance(result, Fault):
                self.faults[result.index] = result.message
            else:
                self.lengths[result.row_index] = result.length
                self.good[result.row_index] = result
                self._has_images |= bool(result.sizes)
        if self.faults and self._settings.on_bad_row == "error":
            listed = [self.faults[index] for index in sorted(self.faults)[:5]]
            more = f"\n... and {len(self.faults) - 5} more" if len(self.faults) > 5 else ""
            raise UserError(
                "\n".join(listed)
                + f"{more}{self._ignored()}\nSee all with `opdv data check`, or pass --on-bad-row skip."
            )

    def require_a_good_row(self) -> None:
        if not self.lengths:
            first = next(iter(self.faults.values()), "")
            raise UserError(f"{self.rows.name} has no usable row. {first}{self._ignored()}")
        if not self._has_images:
            self.rows.refuse_without_images(always=self.row_check.positive_view is not None)

    def _ignored(self) -> str:
        """Where no row is good, a misnamed column is often the cause."""
        names = [] if self.lengths else self.rows.ignored_fields()[:20]
        return f"\nThese fields are ignored: {', '.join(map(repr, names))}" * bool(names)


class _Strand:
    """Rows that are drawn in turn, in a new shuffle each time that they run out."""

    def __init__(self, rows: np.ndarray, seed: list[int]) -> None:
        self._rows, self._seed = rows, seed
        self.leave_out([])

    def leave_out(self, left_out: list[int]) -> None:
        self._left_out, self._epoch = left_out, (-1, np.empty(0))
        self.size = int((~np.isin(self._rows, left_out)).sum())

    def row(self, draw: int) -> int:
        epoch, place = divmod(draw, self.size)
        if self._epoch[0] != epoch:
            order = self.shuffled(epoch)
            self._epoch = epoch, order[~np.isin(order, self._left_out)]
        return int(self._epoch[1][place])

    def shuffled(self, epoch: int) -> np.ndarray:
        # Of NumPy's generators, only this one promises the same numbers in every release.
        first, *rest = self._seed
        return self._rows[np.random.RandomState([first, epoch, *rest]).permutation(len(self._rows))]


class Schedule:
    """Each epoch is a new shuffle of the good rows, and a step may span two. A mixture has one a part."""

    def __init__(
        self, checked: CheckedRows, training: np.ndarray, settings: Settings, replay: ReplayEngine | None
    ) -> None:
        """`training` lists the rows that are not held out."""
        self.checked, self._settings, self._replay = checked, settings, replay
        self.size, self._parts = len(training), checked.rows.parts
        self._strands = [
            _Strand(
                training[(training >= part.rows.start) & (training < part.rows.stop)],
                [settings.seed, *[place] * bool(place)],
            )
            for place, part in enumerate(self._parts)
        ]
        if replay:
            replayed = sorted({row for step in replay.steps for row in replay.rows(step)})
            if len(held_out := np.setdiff1d(replayed, training)):
                raise UserError(f"--replay-rollouts trains on row {held_out[0]}, which --split holds out.")
            checked.check(replayed)
        else:
            self._check_as_far_as_needed(checked.faults)
        checked.require_a_good_row()
        self.keep_order(sorted(checked.faults))

    def keep_order(self, left_out: list[int]) -> None:
        """Make the order without these rows, whichever have turned bad or good since they were listed."""
        self.left_out = left_out
        if self._replay:
            return
        for part, strand in zip(self._parts, self._strands, strict=True):
            strand.leave_out(left_out)
            if not strand.size:
                raise UserError(f"{part.name} has no row to train on: all are bad or held out. Remove it.")
        self._check_as_far_as_needed(set(left_out))

    def rows(self, step: int) -> list[tuple[int, int]]:
        """The slot and the row of each prompt. A bad row leaves its slot empty."""
        size = self._settings.global_batch_size
        draws = draws_between([part.weight for part in self._parts], (step - 1) * size, step * size)
        rows = self._replay.rows(step) if self._replay else [self._strands[part].row(n) for part, n in draws]
        return [(slot, row) for slot, row in enumerate(rows) if row in self.checked.lengths]

    def _check_as_far_as_needed(self, left_out: Container[int]) -> None:
        checked, settings = self.checked, self._settings
        total = max(_ALWAYS_CHECKED, settings.train_iters * settings.global_batch_size)
        for part, strand in zip(self._parts, self._strands, strict=True):
            order, wanted = strand.shuffled(0), math.ceil(part.weight * (total + len(self._parts))) + 1
            while True:  # `left_out` may grow with each round
                needed = islice((row for row in map(int, order) if row not in left_out), wanted)
                if not (
                    new := [row for row in needed if row not in checked.lengths and row not in checked.faults]
                ):
                    break
                checked.check(new)


def draws_between(weights: Sequence[float], start: int, stop: int) -> list[tuple[int, int]]:
    """For these places in a run: the part that is drawn from, and how often it was before.

    A part's draw number n falls at the time (n + 1/2) / weight, so that every stretch has near its share.
    """
    time = max(0, start - len(weights))  # by then, at most `start` draws have fallen

    def falls(part: int, draw: int) -> float:
        return (draw + 0.5) / weights[part]

    counts = [
        bisect_left(range(time + 1), float(time), key=partial(falls, part)) for part in range(len(weights))
    ]
    draws, skipped = [], sum(counts)
    for _ in range(skipped, stop):
        part = min(range(len(weights)), key=lambda part: falls(part, counts[part]))
        draws.append((part, counts[part]))
        counts[part] += 1
    return draws[start - skipped :]
