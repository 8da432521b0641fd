"""What the user sees of a run: a bar on a terminal, and a line for each step everywhere."""

import logging
import sys
import time
from collections import deque
from collections.abc import Collection, Iterator
from statistics import fmean
from typing import Any

from tqdm import tqdm

log = logging.getLogger(__name__)

_SHOWN = {
    "loss": "loss",
    "grad_norm": "grad",
    "trust_fraction": "trust",
    "response_length": "length",
    "accuracy": "accuracy",
    "eval/accuracy": "held-out",
}


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        stream = sys.stderr if warning else sys.stdout
        tqdm.write("warning: " * warning + record.getMessage(), file=stream)
        stream.flush()


def start_logging(rank: int) -> None:
    logger = logging.getLogger("megatron_opdv")
    logger.handlers, logger.propagate = [_AboveTheBar()], False
    logger.setLevel(logging.ERROR if rank else logging.INFO)


def progress_bar(items: Collection[int], name: str, rank: int) -> tqdm:
    return tqdm(items, name, leave=False, disable=bool(rank) or None)


def with_time_left(items: Collection[int], name: str, rank: int) -> Iterator[int]:
    """A bar on a terminal; in a log file, a line each minute."""
    bar = progress_bar(items, name, rank)
    started = shown = time.monotonic()
    for done, item in enumerate(bar):
        if bar.disable and (now := time.monotonic()) > shown + 60:
            left = tqdm.format_interval((now - started) * (len(items) - done) / done)
            log.info("%s: %d%% done, %s left", name, 100 * done // len(items), left)
            shown = now
        yield item


class StepLog:
    def __init__(self, last_step: int) -> None:
        self._last_step = last_step
        self._seconds: deque[float] = deque(maxlen=8)

    def show(self, metrics: dict[str, Any]) -> None:
        step, seconds = metrics["step"], metrics["time/step"]
        self._seconds.append(seconds)
        left = tqdm.format_interval(fmean(self._seconds) * (self._last_step - step))
        shown = {name: metrics.get(key) for key, name in _SHOWN.items()}
        figures = "  ".join(f"{name} {value:.3g}" for name, value in shown.items() if value is not None)
        figures += f"  {metrics['tokens_per_second']:,.0f} tokens/s"
        figures += "" if metrics["mfu"] is None else f"  mfu {metrics['mfu']:.1%}"
        log.info("step %d/%d  %s  %.1f s  %s left", step, self._last_step, figures, seconds, left)
