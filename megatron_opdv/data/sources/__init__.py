"""File formats. Each gives random access to its records without holding them in memory."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

MAX_ROW_BYTES = 128 * 2**20  # room for an 8K image inside the row


class Records(Protocol):
    def __len__(self) -> int: ...

    def place(self, index: int) -> str:
        """The record's position, for messages: "line 8"."""

    def read(self, index: int) -> object:
        """The record; raises ValueError, with the cause and the cure, if it is malformed."""


@runtime_checkable
class Columnar(Protocol):
    """Records of which one column can be read without the others, and so without their images."""

    names: list[str]

    def column(self, name: str) -> list[object]: ...


class Selection:
    """Some of a file's records. Each keeps its place in messages."""

    def __init__(self, whole: Records, indices: Sequence[int]) -> None:
        self.whole = whole
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def place(self, index: int) -> str:
        return self.whole.place(self.indices[index])

    def read(self, index: int) -> object:
        return self.whole.read(self.indices[index])
