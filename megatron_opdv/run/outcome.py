"""Decides, after each step, whether the run goes on, saves or stops, and with which error.

The "sampler" is the engine that generates the responses, and the student is the model in training. A step is
"skipped" if it made no update. A "decline" is a clear fall in accuracy since the start of the run. The stop
file is a file named `stop` that the user puts in the run folder.
"""

import logging
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from megatron_opdv.config.settings import Settings
from megatron_opdv.distributed.world import World
from megatron_opdv.errors import OpdvError, RunError, UserError
from megatron_opdv.run.decline import Change, advice

log = logging.getLogger(__name__)

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_MAX_SKIPPED_IN_A_ROW = 3  # steps
_SAME_CTRL_C_SECONDS = 1  # one Ctrl-C reaches a rank twice: from the terminal, and from torchrun


@dataclass(frozen=True)
class Decision:
    """What happens after a step. It is the same on every rank.

    Attributes:
        step: The step that has just ended.
        save: Whether to save a checkpoint now.
        stop: Whether no step follows, as this was the last or the run ends early. See `Outcome.end`.
        requested_by: What asks the run to stop (a signal's name, the stop file or a flag), or None.
        decline: The fall in accuracy that makes the run give up, or None.
    """

    step: int
    save: bool
    stop: bool
    requested_by: str | None
    decline: Change | None


class Outcome:
    """Collects a run's signals, errors and skipped steps, and decides when it saves, stops or fails.

    Every rank makes every call, and gets the same answers.
    """

    def __init__(self, settings: Settings, world: World) -> None:
        """Start the clock for --exit-duration-in-mins, with no signal, error or skipped step so far."""
        self._settings = settings
        self._world = world
        self._started_at = time.monotonic()
        self._signal: str | None = None  # the name of the last one caught
        self._signalled_at = self._started_at
        self._failure: OpdvError | None = None  # raised once the step is saved
        self._skipped_in_a_row = 0
        self._has_unsaved_step = False  # whether the last finished step has no checkpoint

    @property
    def failed(self) -> bool:
        """Whether an error is waiting to end the run after this step."""
        return self._failure is not None

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Make SIGTERM, SIGUSR1 and Ctrl-C stop the run after its step. A second Ctrl-C stops it at once.

        The earlier handlers are put back however the block ends. Python lets only the main thread handle
        signals, so in any other this does nothing.
        """
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in _SIGNALS:
                    earlier = signal.getsignal(number)
                    if earlier is not None:  # one that was set outside Python could not be put back
                        stack.callback(signal.signal, number, earlier)
                        signal.signal(number, self._note_signal)
            yield

    @contextmanager
    def deferring_failure(self) -> Iterator[None]:
        """Catch an error that the block raises on all ranks, for `end` to raise once this step is saved.

        Only the first such error is kept. One that is not raised on all ranks passes through.
        """
        try:
            yield
        except OpdvError as error:
            if not error.on_all_ranks:
                raise
            self._failure = self._failure or error

    def refuse_drift(self, step: int, gap: float) -> None:
        """End the run, as the sampler's log-probabilities are `gap` from the student's, above the limit.

        Raises:
            RunError: Always. The step was not applied, so there is nothing of it to save.
        """
        settings = self._settings
        message = (
            f"the sampler has drifted from the student: at step {step}, rollout_logprob_gap is "
            f"{gap:.3g}, above --max-logprob-gap {settings.max_logprob_gap}. That step was not "
            "applied. Check that the servers get each push, and run in the trainer's precision."
        )
        if settings.overlap_rollouts:
            message += " With --overlap-rollouts a large step shows here too: lower --lr, or raise the limit."
        raise RunError(message).for_all_ranks()

    def count_step(self, step: int, updated: bool, empty: bool) -> None:
        """Warn of a skipped step, and make the run fail after several in a row.

        Args:
            updated: Whether the optimizer changed the weights.
            empty: Whether the step had no good row.
        """
        if updated:
            self._skipped_in_a_row = 0
            return
        self._skipped_in_a_row += 1
        cause = "all its rows are bad" if empty else "its gradient is not finite"
        log.warning("step %d is skipped: %s", step, cause)
        if self._skipped_in_a_row >= _MAX_SKIPPED_IN_A_ROW:
            self._failure = _too_many_skipped(step, empty).for_all_ranks()

    def saves_previous_step(self, error: OpdvError, weights_changed: bool) -> bool:
        """Whether to save a checkpoint of the last finished step, when the next one has raised `error`.

        Saving is collective, so every rank must have raised the error. The failed step must also not have
        changed the weights yet.
        """
        return self._has_unsaved_step and error.on_all_ranks and not weights_changed

    def after(self, step: int, decline: Change | None = None, is_best: bool = False) -> Decision:
        """Decide whether to save and whether to stop after `step`. Every rank must call this.

        A run stops at its last step, after a held-back error, on any rank's request, or for a decline under
        --on-worse stop. It saves when it stops, at each --save-interval, and at a best step.

        Args:
            decline: A fall in accuracy that has lasted long enough to stop the run, if there is one.
            is_best: Whether --keep-best-checkpoint wants this step.
        """
        settings = self._settings
        is_last = step == settings.train_iters
        requests = self._world.all_gather_nonempty(self._stop_request(step))
        requested_by = requests[0] if requests else None
        if is_last or settings.on_worse != "stop":
            decline = None
        stop = is_last or self.failed or bool(requested_by or decline)
        save = stop or is_best or step % settings.save_interval == 0
        self._has_unsaved_step = not save
        return Decision(step, save, stop, requested_by, decline)

    def stops_before_training(self) -> bool:
        """Return whether the run is asked to stop during long work before its first step, and log why."""
        requests = self._world.all_gather_nonempty(self._stop_request(None))
        if requests:
            log.info("Stopped by %s before training. The same command resumes.", requests[0])
        return bool(requests)

    def end(self, decision: Decision) -> None:
        """Raise the error that ends the run, or log why it stops early. Call it once the step is on disk.

        The first of these that applies counts. A decline raises RunError. A request to stop before the last
        step is logged. An error that `deferring_failure` or `count_step` has held back is raised; after the
        last step it is only a warning, unless too many steps in a row were skipped or the run has held-out
        rows to score.
        """
        step = decision.step
        is_last = step == self._settings.train_iters
        if decision.decline:
            with self._world.failing_together():
                raise RunError(
                    f"the run has stopped, as the model is clearly getting worse: {decision.decline}. "
                    f"{advice(self._settings.save, step)} To go on all the same, pass --on-worse continue."
                )
        if decision.requested_by and not is_last:
            log.info("Stopped by %s after step %d. The same command resumes.", decision.requested_by, step)
            return
        if not self._failure:
            return
        # After the last step, only a failure that left work undone counts: a lost server does not.
        left_undone = self._skipped_in_a_row >= _MAX_SKIPPED_IN_A_ROW or self._settings.has_held_out_rows
        if left_undone or not is_last:
            raise self._failure
        log.warning("after the last step: %s", self._failure)

    def require_an_update(self, updates: int) -> None:
        """Raise RunError if a finished run skipped every step. `updates` counts its optimizer updates."""
        if not updates:
            raise RunError(
                f"no step of the run in {self._settings.save} was applied: each had only bad rows, or a "
                "gradient that was not finite. Its log and bad_rows.jsonl say which. Fix that, and choose "
                "another --save."
            ).for_all_ranks()

    def _note_signal(self, number: int, _frame: object) -> None:
        """Remember a signal, so that the run stops after this step. A second Ctrl-C raises at once."""
        now = time.monotonic()
        is_second_ctrl_c = number == signal.SIGINT and self._signal == "SIGINT"
        if is_second_ctrl_c and now > self._signalled_at + _SAME_CTRL_C_SECONDS:
            raise KeyboardInterrupt
        self._signal = signal.Signals(number).name
        self._signalled_at = now

    def _stop_request(self, step: int | None) -> str | None:
        """What asks this rank to stop after `step`, or with None before training, if anything does."""
        settings = self._settings
        if self._signal:
            return self._signal
        if self._world.rank == 0 and (settings.save / "stop").exists():
            return "the stop file"
        if step and settings.exit_interval and step % settings.exit_interval == 0:
            return "--exit-interval"
        minutes = (time.monotonic() - self._started_at) / 60
        if settings.exit_duration_in_mins and minutes > settings.exit_duration_in_mins:
            return "--exit-duration-in-mins"
        return None


def _too_many_skipped(step: int, empty: bool) -> OpdvError:
    """The error of a run whose last steps were all skipped: for bad rows if `empty`, else for gradients."""
    when = f"in {_MAX_SKIPPED_IN_A_ROW} steps in a row, up to step {step}"
    if empty:
        return UserError(f"every row was bad {when}. See bad_rows.jsonl, mend them, and run again.")
    fix = "Lower --lr, and go back to an earlier checkpoint if there is one."
    return RunError(f"the gradient was not finite {when}. {fix}")
