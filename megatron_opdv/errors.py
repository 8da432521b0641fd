"""Errors that commands show as one message, with no traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A mistake that the user can cure. The message names the file, row or flag, and the cure."""

    exit_status = 2
    agreed = False  # whether every process of the run raises it, so that they can still save together


class RowError(UserError):
    """One data row cannot be used; the message starts with its file and line."""


class RunError(UserError):
    """The run cannot go on, though its input was right: a lost server, a full disk, a drifted sampler."""

    exit_status = 1


@contextmanager
def blaming(where: str) -> Iterator[None]:
    """Turn a UserError into the fault of the row at `where`."""
    try:
        yield
    except UserError as error:
        raise (error if isinstance(error, RowError) else RowError(f"{where}: {error}")) from None


def first_line(error: Exception) -> str:
    """Another library's error, short enough to stand inside one of ours."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
