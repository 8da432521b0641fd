"""What the text formats share: a UTF-8 file, and an index of where each record lies in it."""

import os
import weakref
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from megatron_opdv.data.sources import MAX_ROW_BYTES
from megatron_opdv.errors import UserError

BOM = "\ufeff"
SPACE = " \t\r\n\x1a" + BOM  # old Windows tools end a file with Ctrl-Z
SAVE_AS_UTF8 = 'save the file as UTF-8, which a spreadsheet calls "CSV UTF-8"'
_HEAD_CHARACTERS = 2**16
_KEEP_BAD_BYTES = "surrogateescape"  # so that a bad byte spoils its own row only


class Span(NamedTuple):
    line: int
    offset: int  # in bytes
    text: str


def stored_bytes(text: str) -> bytes:
    """The bytes that this text of a TextFile has on disk."""
    return text.encode(errors=_KEEP_BAD_BYTES)


class TextFile:
    """An open UTF-8 file. `head` is its first 64K characters."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.stream = path.open(encoding="utf-8", errors=_KEEP_BAD_BYTES, newline="")
        weakref.finalize(self, self.stream.close)
        self.head = self.stream.read(_HEAD_CHARACTERS).removeprefix(BOM)

    def bytes_at(self, offset: int, length: int) -> bytes:
        return os.pread(self.stream.fileno(), length, offset)  # moves no cursor, so threads can share it

    def lines(self) -> Iterator[Span]:
        """Each line with its line break, numbered from 1."""
        self.stream.seek(0)
        line = 1
        offset = 0
        while text := self.stream.readline(MAX_ROW_BYTES + 1):
            size = len(stored_bytes(text))
            if size > MAX_ROW_BYTES:
                raise self.too_large(line)
            yield Span(line, offset, text)
            line += 1
            offset += size

    def too_large(self, line: int) -> UserError:
        return UserError(
            f"{self.path}, line {line}: the row is over {MAX_ROW_BYTES // 2**20} MiB; look for a quote or "
            "bracket that is never closed, and keep large images in files of their own"
        )


class TextRecords:
    """Holds only each record's position and checksum (24 bytes), and reads it from the file on demand."""

    def __init__(self, file: TextFile, spans: Iterable[Span], parse: Callable[[str], object]) -> None:
        self._file = file
        self._parse = parse
        self._lines = array("Q")
        self._offsets = array("Q")
        self._lengths = array("I")
        self._checksums = array("I")
        for line, offset, text in spans:
            data = stored_bytes(text)
            self._lines.append(line)
            self._offsets.append(offset)
            self._lengths.append(len(data))
            self._checksums.append(zlib.crc32(data))

    def __len__(self) -> int:
        return len(self._lines)

    def place(self, index: int) -> str:
        line = self._lines[index]
        shared = line in self._lines[max(index - 1, 0) : index] + self._lines[index + 1 : index + 2]
        return f"line {line}, item {index + 1}" if shared else f"line {line}"

    def read(self, index: int) -> object:
        data = self._file.bytes_at(self._offsets[index], self._lengths[index])
        if zlib.crc32(data) != self._checksums[index]:
            raise UserError(f"{self._file.path} was changed while in use; restore it, or start again")
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            byte = error.object[error.start]
            raise ValueError(f"the text is not UTF-8 (byte 0x{byte:02x}); {SAVE_AS_UTF8}") from None
        return self._parse(text)
