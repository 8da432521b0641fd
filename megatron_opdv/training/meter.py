"""Measures a step: the seconds of each phase, and sums such as its tokens."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch

PHASES = ("data", "rollout", "vision", "teacher", "student", "optimizer", "weight_sync")


class Meter:
    """Time in a phase within a phase counts for the inner one alone.

    On a GPU each change of phase is an event in its stream, so the host waits only in `read`.
    """

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self.restart()

    def restart(self) -> None:
        self._started = time.perf_counter()
        self.sums: Any = Counter()  # of this rank; a value may be a tensor, which spares a read-back
        self._phases: list[str] = []
        self._marks: list[tuple[Any, str | None]] = []  # each a moment, and the phase that starts then

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        self._phases.append(phase)
        self._mark()
        yield
        self._phases.pop()
        self._mark()

    def read(self) -> dict[str, float]:
        """The seconds of each phase since the restart, and under "step" all of them."""
        if self._on_gpu and self._marks:
            self._marks[-1][0].synchronize()
        seconds = dict.fromkeys(PHASES, 0.0)
        for (start, phase), (end, _) in pairwise(self._marks):
            if phase:
                seconds[phase] += start.elapsed_time(end) / 1000 if self._on_gpu else end - start
        return seconds | {"step": time.perf_counter() - self._started}

    def _mark(self) -> None:
        moment: Any = time.perf_counter()
        if self._on_gpu:
            moment = torch.cuda.Event(enable_timing=True)
            moment.record()
        self._marks.append((moment, self._phases[-1] if self._phases else None))
