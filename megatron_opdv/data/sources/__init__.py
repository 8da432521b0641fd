"""File formats. Each gives random access to its records without holding them in memory."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

MAX_ROW_BYTES = 128 * 2**20  # enough for an 8K image inside the row


class Records(Protocol):
    """A file's records by index, as its format stores them. Threads may share one."""

    def __len__(self) -> int: ...

    def location(self, index: int) -> str:
        """Return the record's position in its file, for messages: "line 8"."""

    def read(self, index: int) -> object:
        """Return the record, usually a dict. If it is malformed, raise ValueError with the cause and fix."""


@runtime_checkable
class Columnar(Protocol):
    """Records of which one column can be read without the others, and so without their images."""

    names: list[str]  # of the columns

    def column(self, name: str) -> list[object]:
        """Return one column's value in every record."""


class Selection:
    """The records at `indices` of `whole`, numbered from 0. Messages give their locations in the file."""

    def __init__(self, whole: Records, indices: Sequence[int]) -> None:
        self.whole = whole
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def location(self, index: int) -> str:
        return self.whole.location(self.indices[index])

    def read(self, index: int) -> object:
        return self.whole.read(self.indices[index])
