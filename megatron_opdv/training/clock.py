"""Where a step's time goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

PHASES = ("data", "rollout", "vision", "teacher", "student", "optimizer", "weight_sync")


class Clock:
    """Time in a phase within a phase counts for the inner one alone."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.started = self._last = time.perf_counter()
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self._phases: list[str] = []

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        self._charge()
        self._phases.append(phase)
        yield
        self._charge()
        self._phases.pop()

    def _charge(self) -> None:
        if torch.cuda.is_available():
            torch.cuda.current_stream().synchronize()
        now = time.perf_counter()
        if self._phases:
            self.seconds[self._phases[-1]] += now - self._last
        self._last = now
