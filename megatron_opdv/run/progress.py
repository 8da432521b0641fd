"""What the user sees of a run: a bar on a terminal, and a line for each step everywhere."""

import logging
import sys
import time
from collections import deque
from collections.abc import Collection, Iterator
from statistics import fmean

from tqdm import tqdm

from megatron_opdv.storage import Record

log = logging.getLogger(__name__)

# The metrics in a step's line, with their labels there.
_LABELS = {
    "loss": "loss",
    "grad_norm": "grad",
    "trust_fraction": "trust",
    "response_length": "length",
    "accuracy": "accuracy",
    "eval/accuracy": "held-out",
    "eval/agreement": "agreement",
}
_STEPS_FOR_TIME_LEFT = 8
_SECONDS_BETWEEN_LINES = 60


class _AboveTheBar(logging.Handler):
    """Prints log records without breaking a progress bar. Warnings go to stderr, and the rest to stdout."""

    def emit(self, record: logging.LogRecord) -> None:
        """Print one record through tqdm, which redraws any bar below it."""
        message = record.getMessage()
        stream = sys.stdout
        if record.levelno >= logging.WARNING:
            message = f"warning: {message}"
            stream = sys.stderr
        tqdm.write(message, file=stream)
        stream.flush()


def start_logging(rank: int) -> None:
    """Print the package's log: all of it on rank 0, and only errors on the other ranks."""
    logger = logging.getLogger("megatron_opdv")
    logger.handlers = [_AboveTheBar()]
    logger.propagate = False
    logger.setLevel(logging.INFO if rank == 0 else logging.ERROR)


def progress_bar(items: Collection[int], name: str, rank: int) -> tqdm:
    """Return a bar over `items`, which shows only on rank 0 and on a terminal."""
    disable = None if rank == 0 else True  # with None, tqdm tests for a terminal
    return tqdm(items, name, leave=False, disable=disable)


def with_time_left(items: Collection[int], name: str, rank: int) -> Iterator[int]:
    """Yield `items` and show the progress: as a bar on a terminal, and in a log file as a line a minute."""
    bar = progress_bar(items, name, rank)
    started = time.monotonic()
    last_line = started
    for done, item in enumerate(bar):
        now = time.monotonic()
        if bar.disable and now > last_line + _SECONDS_BETWEEN_LINES:
            seconds_left = (now - started) * (len(items) - done) / done
            percent = 100 * done // len(items)
            log.info("%s: %d%% done, %s left", name, percent, tqdm.format_interval(seconds_left))
            last_line = now
        yield item


class StepLog:
    """Logs a line for each step, with the time left until `last_step`."""

    def __init__(self, last_step: int) -> None:
        self._last_step = last_step
        self._recent_seconds: deque[float] = deque(maxlen=_STEPS_FOR_TIME_LEFT)

    def show(self, metrics: Record) -> None:
        """Log the line of a step, given its record of metrics.jsonl."""
        step = metrics["step"]
        seconds = metrics["time/step"]
        self._recent_seconds.append(seconds)
        seconds_left = fmean(self._recent_seconds) * (self._last_step - step)

        figures = []
        for key, label in _LABELS.items():
            if metrics.get(key) is not None:
                figures.append(f"{label} {metrics[key]:.3g}")
        figures.append(f"{metrics['tokens_per_second']:,.0f} tokens/s")
        if metrics["mfu"] is not None:
            figures.append(f"mfu {metrics['mfu']:.1%}")
        figures.append(f"{seconds:.1f} s")
        figures.append(f"{tqdm.format_interval(seconds_left)} left")
        log.info("step %d/%d  %s", step, self._last_step, "  ".join(figures))
