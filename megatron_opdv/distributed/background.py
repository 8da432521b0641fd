"""Work beside the training loop."""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from threading import Event, Thread

log = logging.getLogger(__name__)

PROGRESS_INTERVAL = 15.0  # seconds


def in_background[T](work: Callable[[], T]) -> Future[T]:
    """Start `work` in a thread, and return the future of its result or exception.

    The thread is a daemon: an executor's would let a hung server, disk or rank hold up the exit.
    """
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future


@contextmanager
def showing_progress(activity: str, show: Callable[[str], None] = log.info) -> Iterator[None]:
    """Show a line about `activity` at intervals while the block runs, so that it does not look hung."""
    started = time.monotonic()
    finished = Event()

    def report() -> None:
        while not finished.wait(PROGRESS_INTERVAL):
            show(f"{activity}: {time.monotonic() - started:.0f} s so far")

    Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        finished.set()
