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
    """A piece of a text file, and where it starts."""

    line: int  # from 1
    offset: int  # in bytes
    text: str


def stored_bytes(text: str) -> bytes:
    """Return the bytes that this text of a TextFile has on disk."""
    return text.encode(errors=_KEEP_BAD_BYTES)


class TextFile:
    """An open UTF-8 file.

    Attributes:
        path: The file's path.
        stream: The file as text, with its line breaks untranslated.
        head: Its first 64K characters, without a byte order mark.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.stream = path.open(encoding="utf-8", errors=_KEEP_BAD_BYTES, newline="")
        weakref.finalize(self, self.stream.close)
        self.head = self.stream.read(_HEAD_CHARACTERS).removeprefix(BOM)

    def bytes_at(self, offset: int, length: int) -> bytes:
        """Read `length` bytes at `offset`. It moves no cursor, so threads can call it at once."""
        return os.pread(self.stream.fileno(), length, offset)

    def lines(self) -> Iterator[Span]:
        """Yield each line with its line break. Raises UserError at one above MAX_ROW_BYTES."""
        self.stream.seek(0)
        line = 1
        offset = 0
        while text := self.stream.readline(MAX_ROW_BYTES + 1):
            size = len(stored_bytes(text))
            if size > MAX_ROW_BYTES:
                raise self.too_large_error(line)
            yield Span(line, offset, text)
            line += 1
            offset += size

    def too_large_error(self, line: int) -> UserError:
        """Return the error for a row that starts at `line` and is above MAX_ROW_BYTES."""
        return UserError(
            f"{self.path}, line {line}: the row is over {MAX_ROW_BYTES // 2**20} MiB; look for a quote or "
            "bracket that is never closed, and keep large images in files of their own"
        )


class TextRecords:
    """A text file's records. Only each one's position and checksum (24 bytes) are held in memory."""

    def __init__(self, file: TextFile, spans: Iterable[Span], parse: Callable[[str], object]) -> None:
        """Index the file.

        Args:
            file: The open file.
            spans: The text of each record, in order.
            parse: Turns a record's text into the record, or raises ValueError.
        """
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

    def location(self, index: int) -> str:
        """Return the record's line, and its number too if other records start on that line."""
        line = self._lines[index]
        shares_with_previous = index > 0 and self._lines[index - 1] == line
        shares_with_next = index + 1 < len(self._lines) and self._lines[index + 1] == line
        if shares_with_previous or shares_with_next:
            return f"line {line}, item {index + 1}"
        return f"line {line}"

    def read(self, index: int) -> object:
        """Read and parse one record. Raises UserError if the file has changed since it was indexed."""
        data = self._file.bytes_at(self._offsets[index], self._lengths[index])
        if zlib.crc32(data) != self._checksums[index]:
            raise UserError(f"{self._file.path} was changed while in use; restore it, or start again")
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            byte = error.object[error.start]
            raise ValueError(f"the text is not UTF-8 (byte 0x{byte:02x}); {SAVE_AS_UTF8}") from None
        return self._parse(text)
