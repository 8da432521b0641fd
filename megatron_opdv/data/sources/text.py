"""What the text formats share: encodings, and an index of where each record lies."""

import codecs
import io
import json
import os
import tempfile
import weakref
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from megatron_opdv.data.sources import MAX_ROW_BYTES
from megatron_opdv.errors import UserError

SPACE = " \t\r\n\x1a"  # old Windows tools end a file with Ctrl-Z
BOM = codecs.BOM_UTF8.decode("latin-1")


class Span(NamedTuple):
    line: int
    offset: int
    text: str


class TextFile:
    """A file's UTF-8 bytes, scanned as Latin-1 so that a character's position is its byte offset."""

    def __init__(self, path: Path) -> None:
        self.path = path
        binary: IO[bytes] = path.open("rb")
        encoding = json.detect_encoding(os.pread(binary.fileno(), 4, 0))
        if not encoding.startswith("utf-8"):
            binary = _as_utf8(binary, encoding, path)
        self.stream = io.TextIOWrapper(binary, encoding="latin-1", newline="")
        weakref.finalize(self, self.stream.close)
        self.head = self.bytes_at(0, 2**16).decode("latin-1").removeprefix(BOM)

    def bytes_at(self, offset: int, length: int) -> bytes:
        return os.pread(self.stream.fileno(), length, offset)  # moves no cursor, so threads can share it

    def lines(self) -> Iterator[Span]:
        self.stream.seek(0)
        offset = 0
        for line, text in enumerate(iter(lambda: self.stream.readline(MAX_ROW_BYTES + 1), ""), 1):
            if len(text) > MAX_ROW_BYTES:
                raise self.too_large(line)
            skip = len(BOM) if text.startswith(BOM) else 0  # files joined by `cat` keep their BOMs
            yield Span(line, offset + skip, text[skip:])
            offset += len(text)

    def too_large(self, line: int) -> UserError:
        return UserError(
            f"{self.path}, line {line}: the row is over {MAX_ROW_BYTES // 2**20} MiB; look for a quote or "
            "bracket that is never closed, and keep large images in files of their own"
        )


class TextRecords:
    """Holds only each record's position and checksum (24 bytes), and reads it from the file on demand."""

    def __init__(self, file: TextFile, spans: Iterable[Span], parse: Callable[[str], object]) -> None:
        self._file, self._parse = file, parse
        self._lines, self._offsets = array("Q"), array("Q")
        self._lengths, self._checksums = array("I"), array("I")
        for line, offset, text in spans:
            self._lines.append(line)
            self._offsets.append(offset)
            self._lengths.append(len(text))
            self._checksums.append(zlib.crc32(text.encode("latin-1")))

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
            text = data.decode()
        except UnicodeDecodeError as error:
            raise ValueError(
                f"the text is not UTF-8 (byte 0x{data[error.start]:02x}); save the file as UTF-8, "
                'which a spreadsheet calls "CSV UTF-8"'
            ) from None
        return self._parse(text)


def _as_utf8(binary: IO[bytes], encoding: str, path: Path) -> IO[bytes]:
    copy = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as its TextFile)
    with io.TextIOWrapper(binary, encoding=encoding, newline="") as source:
        try:
            while text := source.read(2**20):
                copy.write(text.encode())
        except UnicodeError:
            copy.close()
            raise UserError(f"{path} starts as {encoding} text but is not; save it as UTF-8") from None
    copy.flush()
    return copy
