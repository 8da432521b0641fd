"""Work beside the training loop."""

from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread


def in_background[T](work: Callable[[], T]) -> Future[T]:
    """In a daemon thread: an executor's would let a hung server, disk or rank hold up the exit."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future
