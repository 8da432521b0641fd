"""Which rows each step trains on. That depends on the seed and the step alone, so a resume needs no state."""

from __future__ import annotations

from collections.abc import Container
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import chain, islice

import numpy as np
from tqdm import tqdm

from megatron_opdv.config import Settings
from megatron_opdv.data.boxes import usable_size
from megatron_opdv.data.check import check_row
from megatron_opdv.data.prompts import PromptBuilder
from megatron_opdv.data.readers import Rows
from megatron_opdv.data.types import IMAGE_MARK
from megatron_opdv.data.views import positive_sizes
from megatron_opdv.errors import RowError, UserError
from megatron_opdv.methods.base import Method
from megatron_opdv.rollout.replay import ReplayEngine
from megatron_opdv.training.world import World

_ALWAYS_CHECKED = 20_000  # of a longer file, only these and the rows that the run will reach are checked


class RowChecker:
    """The cheap check, shared among the ranks. It keeps each row's prompt length, or its fault.

    Without a method the rows are held-out ones, which need an answer and no teacher's view.
    """

    def __init__(
        self,
        rows: Rows,
        prompts: PromptBuilder,
        settings: Settings,
        world: World | None,
        teacher_prompts: PromptBuilder | None = None,
        method: Method | None = None,
    ) -> None:
        self.rows, self._prompts, self._settings, self._world = rows, prompts, settings, world
        self._teacher_prompts, self._method = teacher_prompts or prompts, method
        self._view = settings.positive_view if method and "positive_view" in method.uses else None
        self.lengths: dict[int, int] = {}
        self.faults: dict[int, str] = {}
        self._has_images = False

    def _measure(self, index: int) -> tuple[int, int | str, bool]:
        """The row's index, its prompt's length or its fault, and whether it has an image."""
        where = ""
        try:
            row, method = self.rows[index], self._method
            where = row.where
            sizes = check_row(
                row, needs_zoom=self._view == "zoom", needs_answer=not method or method.needs_answer
            )
            length = self._prompts.count_tokens(row.problem, [usable_size(size) for size in sizes])
            check_length(length, self._settings)
            if seen := positive_sizes(self._view, row, sizes):
                text = row.problem.replace(IMAGE_MARK, IMAGE_MARK * (1 + len(seen) - len(sizes)), 1)
                check_length(self._teacher_prompts.count_tokens(text, seen), self._settings, "teacher's ")
            if method and not method.samples:
                self._prompts.check_answer(row.answer or "")
        except RowError as error:
            return index, str(error), False
        except UserError as error:
            if not where:  # the file's fault, not the row's
                raise
            return index, f"{where}: {error}", False
        return index, length, bool(sizes)

    def check(self, indices: list[int]) -> None:
        rank, size = (self._world.rank, self._world.size) if self._world else (0, 1)
        own = sorted(indices)[rank::size]  # parquet is slow to read out of order
        with self._world.together() if self._world else nullcontext(), ThreadPoolExecutor(8) as pool:
            batches = (
                pool.map(self._measure, own[start : start + 1024]) for start in range(0, len(own), 1024)
            )
            shown = tqdm(
                chain.from_iterable(batches), "checking", len(own), False, delay=2, disable=bool(rank) or None
            )
            results = list(shown)
        for index, result, has_image in chain(*(self._world.exchange(results) if self._world else [results])):
            self._has_images |= has_image
            if isinstance(result, str):
                self.faults[index] = result
            else:
                self.lengths[index] = result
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
            self.rows.refuse_without_images(always=self._view is not None)

    def _ignored(self) -> str:
        """Where no row is good, a misnamed column is often the cause."""
        names = [] if self.lengths else self.rows.ignored_fields()[:20]
        return f"\nThese fields are ignored: {', '.join(map(repr, names))}" * bool(names)


def check_length(length: int, settings: Settings, whose: str = "") -> None:
    if length > settings.max_prompt_length:
        raise UserError(
            f"its {whose}prompt has {length} tokens, above --max-prompt-length {settings.max_prompt_length}; "
            f"raise that, or lower {'--teacher-max-pixels' if whose else '--max-pixels'}"
        )


class Schedule:
    """Each epoch is a new shuffle of the good rows; a step may span two epochs."""

    def __init__(self, checker: RowChecker, method: Method, replay: ReplayEngine | None) -> None:
        self.checker, self._settings, self._replay = checker, method.settings, replay
        self._epoch: tuple[int, np.ndarray] = -1, np.empty(0)
        if replay:
            checker.check(sorted({row for step in replay.steps for row in replay.rows(step)}))
        else:
            self._check_as_far_as_needed(checker.faults)
        checker.require_a_good_row()
        self.left_out = sorted(checker.faults)  # the rows that the order is made without

    def keep_order(self, left_out: list[int]) -> None:
        """Go on in an earlier start's order, whichever rows have turned bad or good since."""
        self.left_out, self._epoch = left_out, (-1, np.empty(0))
        if not self._replay:
            self._check_as_far_as_needed(set(left_out))

    def rows(self, step: int) -> list[tuple[int, int]]:
        """The slot and the row of each prompt. A bad row leaves its slot empty."""
        size, ordered = self._settings.global_batch_size, len(self.checker.rows) - len(self.left_out)
        places = (divmod((step - 1) * size + slot, ordered) for slot in range(size))
        rows = self._replay.rows(step) if self._replay else [self._row(*place) for place in places]
        return [(slot, row) for slot, row in enumerate(rows) if row in self.checker.lengths]

    def _check_as_far_as_needed(self, left_out: Container[int]) -> None:
        checker, settings = self.checker, self._settings
        wanted = max(_ALWAYS_CHECKED, settings.train_iters * settings.global_batch_size)
        order = self._shuffle(0)
        while True:  # `left_out` may grow with each round
            needed = islice((row for row in map(int, order) if row not in left_out), wanted)
            unchecked = [row for row in needed if row not in checker.lengths and row not in checker.faults]
            if not unchecked:
                return
            checker.check(unchecked)

    def _row(self, epoch: int, place: int) -> int:
        if self._epoch[0] != epoch:
            order = self._shuffle(epoch)
            self._epoch = epoch, order[~np.isin(order, self.left_out)]
        return int(self._epoch[1][place])

    def _shuffle(self, epoch: int) -> np.ndarray:
        # Of NumPy's generators, only this one promises the same numbers in every release.
        return np.random.RandomState([self._settings.seed, epoch]).permutation(len(self.checker.rows))
