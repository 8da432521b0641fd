"""Measures a step: the seconds of each phase, its tokens and its floating-point operations."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from megatron_opdv.training.flop_counter import FlopCounter

PHASES = ("data", "rollout", "vision", "teacher", "student", "optimizer", "weight_sync")


class _Mark(NamedTuple):
    """A change of phase."""

    moment: Any  # a CUDA event on a GPU, else the clock's seconds
    phase: str | None  # the one that starts then


class Meter:
    """Times the blocks of `with meter(phase):`. Time in a nested phase counts for the inner one alone.

    On a GPU each change of phase is an event in its stream, so the host waits only in `read`.

    Attributes:
        tokens: The tokens that this replica has fed since the restart, under "student" and "teacher".
        flops: This rank's work since the restart.
    """

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self.restart()

    def restart(self) -> None:
        """Start to measure a new step."""
        self.tokens: Counter[str] = Counter()
        self.flops = FlopCounter()
        self._started = time.perf_counter()
        self._open_phases: list[str] = []
        self._marks: list[_Mark] = []

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        """Count the block's time for `phase`, one of PHASES."""
        self._open_phases.append(phase)
        self._mark()
        yield
        self._open_phases.pop()
        self._mark()

    def read(self) -> dict[str, float]:
        """Return the seconds of each phase since the restart, and under "step" the whole time."""
        if self._on_gpu and self._marks:
            self._marks[-1].moment.synchronize()
        seconds = dict.fromkeys(PHASES, 0.0)
        for start, end in pairwise(self._marks):
            if start.phase:
                seconds[start.phase] += self._seconds_between(start, end)
        seconds["step"] = time.perf_counter() - self._started
        return seconds

    def _mark(self) -> None:
        """Record that the innermost open phase, if any, starts now: as a CUDA event, or a clock time."""
        moment: Any = time.perf_counter()
        if self._on_gpu:
            moment = torch.cuda.Event(enable_timing=True)
            moment.record()
        phase = self._open_phases[-1] if self._open_phases else None
        self._marks.append(_Mark(moment, phase))

    def _seconds_between(self, start: _Mark, end: _Mark) -> float:
        if self._on_gpu:
            return start.moment.elapsed_time(end.moment) / 1000  # from milliseconds
        return end.moment - start.moment
