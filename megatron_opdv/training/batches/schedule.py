"""Which rows each step trains on. That depends on the seed and the step alone, so a resume needs no state."""

from collections.abc import Container
from contextlib import nullcontext
from itertools import chain, islice

import numpy as np

from megatron_opdv.config.settings import Settings
from megatron_opdv.data.check import THREADS, Fault, RowCheck, map_rows
from megatron_opdv.data.readers import Rows
from megatron_opdv.distributed.world import World
from megatron_opdv.errors import UserError
from megatron_opdv.rollout.replay import ReplayEngine

_ALWAYS_CHECKED = 20_000  # of a longer file, only these and the rows that the run will reach are checked


class CheckedRows:
    """Rows with each one's prompt length, or its fault. The ranks share the work of checking them."""

    def __init__(self, rows: Rows, row_check: RowCheck, settings: Settings, world: World | None) -> None:
        self.rows, self.row_check, self._settings, self._world = rows, row_check, settings, world
        self.lengths: dict[int, int] = {}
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
                self.lengths[result.row] = result.length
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
            raise UserError(f"{self.rows.path} has no usable row. {first}{self._ignored()}")
        if not self._has_images:
            self.rows.refuse_without_images(always=self.row_check.positive_view is not None)

    def _ignored(self) -> str:
        """Where no row is good, a misnamed column is often the cause."""
        names = [] if self.lengths else self.rows.ignored_fields()[:20]
        return f"\nThese fields are ignored: {', '.join(map(repr, names))}" * bool(names)


class Schedule:
    """Each epoch is a new shuffle of the good rows; a step may span two epochs."""

    def __init__(self, checked: CheckedRows, settings: Settings, replay: ReplayEngine | None) -> None:
        self.checked, self._settings, self._replay = checked, settings, replay
        self._epoch: tuple[int, np.ndarray] = -1, np.empty(0)
        if replay:
            checked.check(sorted({row for step in replay.steps for row in replay.rows(step)}))
        else:
            self._check_as_far_as_needed(checked.faults)
        checked.require_a_good_row()
        self.left_out = sorted(checked.faults)  # the rows that the order is made without

    def keep_order(self, left_out: list[int]) -> None:
        """Go on in an earlier start's order, whichever rows have turned bad or good since."""
        self.left_out, self._epoch = left_out, (-1, np.empty(0))
        if not self._replay:
            self._check_as_far_as_needed(set(left_out))

    def rows(self, step: int) -> list[tuple[int, int]]:
        """The slot and the row of each prompt. A bad row leaves its slot empty."""
        size, ordered = self._settings.global_batch_size, len(self.checked.rows) - len(self.left_out)
        places = (divmod((step - 1) * size + slot, ordered) for slot in range(size))
        rows = self._replay.rows(step) if self._replay else [self._row(*place) for place in places]
        return [(slot, row) for slot, row in enumerate(rows) if row in self.checked.lengths]

    def _check_as_far_as_needed(self, left_out: Container[int]) -> None:
        checked, settings = self.checked, self._settings
        wanted = max(_ALWAYS_CHECKED, settings.train_iters * settings.global_batch_size)
        order = self._shuffle(0)
        while True:  # `left_out` may grow with each round
            needed = islice((row for row in map(int, order) if row not in left_out), wanted)
            unchecked = [row for row in needed if row not in checked.lengths and row not in checked.faults]
            if not unchecked:
                return
            checked.check(unchecked)

    def _row(self, epoch: int, place: int) -> int:
        if self._epoch[0] != epoch:
            order = self._shuffle(epoch)
            self._epoch = epoch, order[~np.isin(order, self.left_out)]
        return int(self._epoch[1][place])

    def _shuffle(self, epoch: int) -> np.ndarray:
        # Of NumPy's generators, only this one promises the same numbers in every release.
        return np.random.RandomState([self._settings.seed, epoch]).permutation(len(self.checked.rows))
