"""File formats. Each gives random access to its records without holding them in memory."""

from typing import Protocol

MAX_ROW_BYTES = 128 * 2**20  # room for an 8K image inside the row


class Records(Protocol):
    def __len__(self) -> int: ...

    def place(self, index: int) -> str:
        """The record's position, for messages: "line 8"."""

    def read(self, index: int) -> object:
        """The record; raises ValueError, with the cause and the cure, if it is malformed."""
