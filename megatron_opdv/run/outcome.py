"""Decides, after each step, whether the run goes on, saves or stops, and why."""

import logging
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

from megatron_opdv.config.settings import Settings
from megatron_opdv.distributed.world import World
from megatron_opdv.errors import OpdvError, RunError, UserError

log = logging.getLogger(__name__)

_SIGNALS = signal.SIGTERM, signal.SIGUSR1, signal.SIGINT
_MOST_SKIPPED = 3  # steps in a row


class Outcome:
    """Every rank makes every call, and gets the same answers."""

    def __init__(self, settings: Settings, world: World) -> None:
        self._settings, self._world = settings, world
        self._started = self._signalled = time.monotonic()
        self._signal: str | None = None
        self._failure: OpdvError | None = None
        self._skipped = 0

    @property
    def failed(self) -> bool:
        return self._failure is not None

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

    @contextmanager
    def deferring_failure(self) -> Iterator[None]:
        """Hold back an error that all ranks agree on until this step is saved, so that it is not lost."""
        try:
            yield
        except OpdvError as error:
            if not error.on_all_ranks:
                raise
            self._failure = self._failure or error

    def count_step(self, step: int, updated: bool, empty: bool) -> None:
        self._skipped = 0 if updated else self._skipped + 1
        if not updated:
            cause = "all its rows are bad" if empty else "its gradient is not finite"
            log.warning("step %d is skipped: %s", step, cause)
        if self._skipped >= _MOST_SKIPPED:
            when = f"in {_MOST_SKIPPED} steps in a row, up to step {step}"
            cure = "Lower --lr, and go back to an earlier checkpoint if there is one."
            self._failure = RunError(f"the gradient was not finite {when}. {cure}")
            if empty:
                self._failure = UserError(
                    f"every row was bad {when}. See bad_rows.jsonl, mend them, and run again."
                )
            self._failure = self._failure.for_all_ranks()

    def after(self, step: int) -> tuple[bool, str | None]:
        """Whether to save now; and what asks the run to stop early, if anything."""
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
        reason = next((reason for each in reasons for reason in each), None)
        due = step == settings.train_iters or step % settings.save_interval == 0
        return bool(due or reason or self.failed), reason

    def raise_failure(self, step: int) -> None:
        """After the last step, only a failure that left work undone counts: a lost server does not."""
        if not self._failure:
            return
        undone = self._skipped >= _MOST_SKIPPED or self._settings.has_held_out_rows
        if step < self._settings.train_iters or undone:
            raise self._failure
        log.warning("after the last step: %s", self._failure)
