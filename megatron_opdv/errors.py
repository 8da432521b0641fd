"""Errors that commands show as one message, with no traceback."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self


class OpdvError(Exception):
    """The base of every error whose message is written for the user.

    Attributes:
        exit_status: What a command exits with after showing the message.
    """

    exit_status = 1
    _on_all_ranks = False

    @property
    def on_all_ranks(self) -> bool:
        """Whether every rank of the run raises this error, so that they can still save together."""
        return self._on_all_ranks

    def for_all_ranks(self) -> Self:
        """Return a copy whose `on_all_ranks` is True. The caller must raise it on every rank."""
        shared = copy.copy(self)
        shared._on_all_ranks = True
        return shared


class UserError(OpdvError):
    """A mistake that the user can fix. The message names the file, row or flag, and the fix."""

    exit_status = 2


class RowError(UserError):
    """One data row cannot be used; the message starts with its file and line."""


class RunError(OpdvError):
    """The run cannot go on, though its input was right: a lost server, a full disk, a drifted sampler."""


@contextmanager
def as_row_error(where: str) -> Iterator[None]:
    """Re-raise an OpdvError of the block as a RowError of the row at `where` (its file and line).

    A RowError passes unchanged, as its message already names a row.
    """
    try:
        yield
    except RowError as error:
        raise error from None
    except OpdvError as error:
        raise RowError(f"{where}: {error}") from None


def first_line(error: Exception) -> str:
    """Return the first line of another library's error, to quote in one of ours; or its class's name."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
