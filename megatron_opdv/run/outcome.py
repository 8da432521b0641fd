"""Why a run ends early and in good order: a signal, a `stop` file, or one of Megatron's exit flags."""

from __future__ import annotations

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

from megatron_opdv.config.settings import Settings
from megatron_opdv.distributed.world import World

_SIGNALS = signal.SIGTERM, signal.SIGUSR1, signal.SIGINT


class Stops:
    def __init__(self, settings: Settings, world: World) -> None:
        self._settings, self._world = settings, world
        self._started = self._signalled = time.monotonic()
        self._signal: str | None = None

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """A signal then waits for the step's end. A second Ctrl-C does not."""

        def note(number: int, _frame: object) -> None:
            if (
                number == signal.SIGINT
                and self._signal == "SIGINT"
                and time.monotonic() > self._signalled + 1
            ):
                raise KeyboardInterrupt
            self._signal, self._signalled = signal.Signals(number).name, time.monotonic()

        before = {number: signal.signal(number, note) for number in _SIGNALS}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def reason(self, step: int) -> str | None:
        """The same on every rank."""
        settings, minutes = self._settings, (time.monotonic() - self._started) / 60
        own = {
            self._signal: True,
            "the stop file": self._world.rank == 0 and (settings.save / "stop").exists(),
            "--exit-interval": settings.exit_interval and step % settings.exit_interval == 0,
            "--exit-duration-in-mins": settings.exit_duration_in_mins
            and minutes > settings.exit_duration_in_mins,
        }
        reasons = self._world.all_gather_nonempty(
            [reason for reason, holds in own.items() if reason and holds]
        )
        return next((reason for each in reasons for reason in each), None)
