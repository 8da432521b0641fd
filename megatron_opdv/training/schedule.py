"""Which rows each step trains on. That depends on the seed and the step alone, so a resume needs no state."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import numpy as np
from tqdm import tqdm

from megatron_opdv.config import Settings
from megatron_opdv.data.boxes import usable_size
from megatron_opdv.data.check import check_row
from megatron_opdv.data.prompts import PromptBuilder
from megatron_opdv.data.readers import Rows
from megatron_opdv.errors import RowError, UserError
from megatron_opdv.methods.base import Method
from megatron_opdv.rollout.replay import ReplayEngine
from megatron_opdv.training.world import World

_ALWAYS_CHECKED = 20_000  # of a longer file, only these and the rows that the run will reach are checked


class RowChecker:
    """The cheap check, shared among the ranks. It keeps each row's prompt length, or its fault."""

    def __init__(self, rows: Rows, prompts: PromptBuilder, settings: Settings, world: World | None) -> None:
        self.rows, self._prompts, self._settings, self._world = rows, prompts, settings, world
        self.lengths: dict[int, int] = {}
        self.faults: dict[int, str] = {}

    def check(self, indices: list[int], needs_zoom: bool, needs_answer: bool) -> None:
        def measure(index: int) -> tuple[int, int | str]:
            try:
                row = self.rows[index]
                sizes = check_row(row, needs_zoom=needs_zoom, needs_answer=needs_answer)
                length = self._prompts.count_tokens(row.problem, [usable_size(size) for size in sizes])
                check_length(length, self._settings)
            except UserError as error:
                return index, str(error) if isinstance(error, RowError) else f"{row.where}: {error}"
            return index, length

        rank, size = (self._world.rank, self._world.size) if self._world else (0, 1)
        own = sorted(indices)[rank::size]  # parquet is slow to read out of order
        with ThreadPoolExecutor(8) as pool:
            batches = (pool.map(measure, own[start : start + 1024]) for start in range(0, len(own), 1024))
            shown = tqdm(
                chain.from_iterable(batches), "checking", len(own), False, delay=2, disable=bool(rank) or None
            )
            results = list(shown)
        for index, result in chain(*(self._world.exchange(results) if self._world else [results])):
            if isinstance(result, str):
                self.faults[index] = result
            else:
                self.lengths[index] = result
        if self.faults and self._settings.on_bad_row == "error":
            listed = [self.faults[index] for index in sorted(self.faults)[:5]]
            more = f"\n... and {len(self.faults) - 5} more" if len(self.faults) > 5 else ""
            raise UserError(
                "\n".join(listed) + f"{more}\nSee all with `opdv data check`, or pass --on-bad-row skip."
            )

    def require_a_good_row(self) -> None:
        if not self.lengths:
            raise UserError(f"{self.rows.path} has no usable row. {next(iter(self.faults.values()), '')}")


def check_length(length: int, settings: Settings) -> None:
    if length > settings.max_prompt_length:
        raise UserError(
            f"its prompt has {length} tokens, above --max-prompt-length {settings.max_prompt_length}; "
            "raise that, or lower --max-pixels"
        )


class Schedule:
    """Each epoch is a new shuffle of the good rows; a step may span two epochs."""

    def __init__(self, checker: RowChecker, method: Method, replay: ReplayEngine | None) -> None:
        self.checker, self._settings, self._replay = checker, method.settings, replay
        settings = self._settings
        needs = "positive_view" in method.uses and settings.positive_view == "zoom", method.needs_answer
        if replay:
            checker.check(sorted({row for step in replay.steps for row in replay.rows(step)}), *needs)
        else:
            order, done = self._shuffle(0), 0
            wanted = max(_ALWAYS_CHECKED, settings.train_iters * settings.global_batch_size)
            while done < len(order) and (missing := wanted - len(checker.lengths)) > 0:
                checker.check(order[done : done + missing].tolist(), *needs)
                done += missing
        checker.require_a_good_row()
        self._epoch: tuple[int, np.ndarray] = -1, np.empty(0)

    def rows(self, step: int) -> list[tuple[int, int]]:
        """The slot and the row of each prompt."""
        if self._replay:
            return [
                (slot, row) for slot, row in enumerate(self._replay.rows(step)) if row in self.checker.lengths
            ]
        size, good = self._settings.global_batch_size, len(self.checker.rows) - len(self.checker.faults)
        return [(slot, self._row(*divmod((step - 1) * size + slot, good))) for slot in range(size)]

    def _row(self, epoch: int, place: int) -> int:
        if self._epoch[0] != epoch:
            order = self._shuffle(epoch)
            self._epoch = epoch, order[~np.isin(order, list(self.checker.faults))]
        return int(self._epoch[1][place])

    def _shuffle(self, epoch: int) -> np.ndarray:
        # Of NumPy's generators, only this one promises the same numbers in every release.
        return np.random.RandomState([self._settings.seed, epoch]).permutation(len(self.checker.rows))
