"""Which rows each step gets."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_opdv.data.check import RowCheck
from megatron_opdv.data.collection.row_set import Part
from megatron_opdv.data.types import Row
from megatron_opdv.errors import UserError
from megatron_opdv.training.batches import schedule

pytestmark = pytest.mark.fast


class Rows:
    """Stands in for a set of `count` rows, and notes which are read. Those in `bad` have no answer."""

    def __init__(self, count, bad):
        self.count = count
        self.bad = bad
        self.read = set()

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.read.add(index)
        return Row(index, f"line {index}", "?", answer=None if index in self.bad else "a")

    def refuse_without_images(self, always):
        pass


def start(count, bad=(), size=3, seed=1234, steps=9, parts=None):
    """Return the schedule of `count` rows, with batches of `size`, that skips the `bad` ones."""
    limits = SimpleNamespace(seed=seed, global_batch_size=size, train_iters=steps, on_bad_row="skip")
    checked = schedule.CheckedRows(Rows(count, bad), RowCheck(needs_answer=True), limits, None)
    checked.rows.parts = parts or [Part("all", range(count), 1.0)]
    return schedule.Schedule(checked, np.arange(count), limits, None)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(1, 12), st.sets(st.integers(1, 11)), st.integers(1, 7), st.integers(0, 2**32 - 1))
def test_each_epoch_has_every_good_row_once_in_whatever_order_steps_are_asked(count, bad, size, seed):
    good, steps = sorted(set(range(count)) - bad), range(1, 3 * count + 1)
    forwards, backwards = start(count, bad, size, seed), start(count, bad, size, seed)
    taken = [forwards.rows(step) for step in steps]
    assert taken == [backwards.rows(step) for step in reversed(steps)][::-1]
    assert all([slot for slot, _ in step] == [*range(size)] for step in taken)
    order = [row for step in taken for _, row in step]
    assert [sorted(order[epoch * len(good) :][: len(good)]) for epoch in range(3)] == [good] * 3


def test_the_order_is_that_of_the_first_release():
    assert [[row for _, row in start(7).rows(step)] for step in (1, 2, 3)] == [
        [4, 5, 3],
        [1, 2, 0],
        [6, 4, 3],
    ]


def test_a_row_that_turns_bad_leaves_its_slot_empty():
    before, after = start(7, {0}), start(7, {3})
    after.keep_order(before.left_out)
    for step in range(1, 7):
        assert after.rows(step) == [pair for pair in before.rows(step) if pair[1] != 3]


def test_of_a_long_file_only_the_rows_that_the_run_reaches_are_read(monkeypatch):
    monkeypatch.setattr(schedule, "_ALWAYS_CHECKED", 5)
    ours = start(1000, range(0, 1000, 2))
    assert len({row for step in range(1, 10) for _, row in ours.rows(step)}) == 27
    assert len(ours.checked.rows.read) < 100


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.integers(1, 50), min_size=1, max_size=5), st.integers(1, 9))
def test_a_mixture_keeps_its_shares_from_whichever_step_it_starts(weights, size):
    shares = [weight / sum(weights) for weight in weights]
    merged = sorted(((n + 0.5) / share, part, n) for part, share in enumerate(shares) for n in range(200))
    by_step = [
        draw
        for start in range(0, 20 * size, size)
        for draw in schedule.draws_between(shares, start, start + size)
    ]
    assert by_step == [(part, n) for _, part, n in merged[: 20 * size]]
    for part, share in enumerate(shares):
        assert abs(sum(each == part for each, _ in by_step) - share * 20 * size) <= len(shares) / 2


def test_each_part_of_a_mixture_runs_through_its_own_good_rows():
    parts = [Part("small", range(4), 0.75), Part("large", range(4, 104), 0.25)]
    ours = start(104, {1, 50}, size=4, parts=parts)
    rows = [row for step in range(1, 100) for _, row in ours.rows(step)]
    small, large = [row for row in rows if row < 4], [row for row in rows if row >= 4]
    assert len(small) == 3 * len(large) and sorted(large) == sorted(set(range(4, 104)) - {50})
    assert all(sorted(small[place : place + 3]) == [0, 2, 3] for place in range(0, len(small), 3))
    with pytest.raises(UserError, match="small has no row to train on"):
        start(104, {0, 1, 2, 3}, parts=parts)
