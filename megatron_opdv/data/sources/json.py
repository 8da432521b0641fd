"""JSON lines, a JSON array, and indented objects one after another."""

import json
import re
from collections.abc import Iterator
from typing import Any

from megatron_opdv.data.sources import MAX_ROW_BYTES
from megatron_opdv.data.sources.text import SPACE, Span, TextFile, TextRecords, stored_bytes
from megatron_opdv.data.types import JsonNumber
from megatron_opdv.errors import UserError

MAX_DEPTH = 100
_CHUNK = 2**20  # characters that are read at a time
_TAIL = 16  # a value or an error within this many characters of the buffer's end may have been cut off
_TOO_DEEP = f"the row is nested more than {MAX_DEPTH} levels deep; flatten it"
# Floats are kept as text, so that an answer of 3.10 keeps its zero. Unescaped tabs in strings are allowed.
_DECODER = json.JSONDecoder(parse_float=JsonNumber, strict=False)
_SEPARATORS = re.compile(f"[{SPACE},]*+")
_ARRAY_OR_INDENTED_OBJECT = re.compile(r"\s*(\[|\{[ \t]*[\r\n]\s*\")")


def open_json(file: TextFile) -> TextRecords:
    """Index the records of a JSON or JSON lines file. Raises UserError if they cannot be told apart."""
    if _ARRAY_OR_INDENTED_OBJECT.match(file.head):
        return TextRecords(file, _ValueScanner(file), _parse)
    # Line by line, so that one broken row leaves the others readable.
    lines = (span for span in file.lines() if span.text.strip(SPACE))
    return TextRecords(file, lines, _parse)


def _parse(text: str) -> object:
    """Parse one record. Raises ValueError if it is not JSON, or is nested too deeply."""
    try:
        record = _DECODER.decode(text.rstrip(SPACE + ","))
    except json.JSONDecodeError as error:
        raise ValueError(f"{_describe(error)}; write one JSON object a line") from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    brackets = text.count("[") + text.count("{")  # a cheap upper bound on the depth
    if brackets > MAX_DEPTH and _is_too_deep(record):
        raise ValueError(_TOO_DEEP)
    return record


def _describe(error: json.JSONDecodeError) -> str:
    """Return the decoder's complaint, with the text at which it stopped."""
    rest = error.doc[error.pos : error.pos + 30].strip()
    position = repr(rest) if rest else "the end"
    return f"not valid JSON ({error.msg.removesuffix(' at')} at {position})"


def _is_too_deep(record: object) -> bool:
    """Return whether lists and dicts are nested more than MAX_DEPTH levels deep, without recursing."""
    containers: list[Any] = [record]
    for _ in range(MAX_DEPTH):
        next_level = []
        for container in containers:
            children = container.values() if isinstance(container, dict) else container
            next_level += [child for child in children if isinstance(child, dict | list)]
        containers = next_level
    return bool(containers)


class _ValueScanner:
    """Yields each value of a file's outer array, or of the file itself, with about one chunk in memory.

    Streaming parsers such as ijson give no byte offsets, which reading in any order needs.
    """

    def __init__(self, file: TextFile) -> None:
        self._file = file
        self._buffer = ""
        self._start = 0  # the first character of the buffer that is still to be scanned
        self._offset = 0  # the position of that character in the file, in bytes
        self._line = 1  # and its line
        self._at_end_of_file = False

    def __iter__(self) -> Iterator[Span]:
        """Yield the text and position of each record. Raises UserError if the file is not valid JSON."""
        self._file.stream.seek(0)
        in_array = False
        while True:
            self._skip_separators()
            bracket = "]" if in_array else "["  # the outer array's own brackets are stepped over
            if self._buffer.startswith(bracket, self._start):
                in_array = not in_array
                self._advance_to(self._start + 1)
                continue
            if self._at_end_of_file and self._start == len(self._buffer):
                break
            end = self._find_value_end()
            if end is None:
                self._read_more()
                continue
            yield Span(self._line, self._offset, self._buffer[self._start : end])
            self._advance_to(end)
        if in_array:
            raise self._error("the array never closes; the file was cut short")

    def _skip_separators(self) -> None:
        separators = _SEPARATORS.match(self._buffer, self._start)
        assert separators is not None  # the pattern matches the empty string too
        self._advance_to(separators.end())

    def _advance_to(self, end: int) -> None:
        """Mark the buffer as scanned up to `end`, keeping the byte offset and the line in step."""
        self._offset += len(stored_bytes(self._buffer[self._start : end]))
        self._line += self._buffer.count("\n", self._start, end)
        self._start = end

    def _find_value_end(self) -> int | None:
        """Return where the next value ends in the buffer, or None if more of the file must be read first."""
        tail_start = len(self._buffer) - _TAIL  # what ends or fails past here may only be cut off
        try:
            _, end = _DECODER.raw_decode(self._buffer, self._start)
        except json.JSONDecodeError as error:
            may_be_cut_off = error.pos >= tail_start or error.msg.startswith("Unterminated")
            if may_be_cut_off and not self._at_end_of_file:
                return None
            self._advance_to(error.pos)
            raise self._error(f"{_describe(error)}; correct it") from None
        except RecursionError:
            raise self._error(_TOO_DEEP) from None
        except ValueError as error:  # such as an integer with too many digits
            raise self._error(str(error)) from None
        if end - self._start > MAX_ROW_BYTES:
            raise self._file.too_large_error(self._line)
        if end >= tail_start and not self._at_end_of_file:  # a number may go on in the next chunk
            return None
        return end

    def _read_more(self) -> None:
        """Drop what has been scanned from the buffer, and append the next chunk of the file."""
        unscanned = len(self._buffer) - self._start
        if unscanned > MAX_ROW_BYTES:
            raise self._file.too_large_error(self._line)
        chunk = self._file.stream.read(max(_CHUNK, unscanned))  # doubling reads a long row in linear time
        self._buffer = self._buffer[self._start :] + chunk
        self._start = 0
        self._at_end_of_file = not chunk

    def _error(self, reason: str) -> UserError:
        """Return an error that names the file and the line at which the scan stands."""
        return UserError(f"{self._file.path}, line {self._line}: {reason}")
