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
_CHUNK = 2**20
_TOO_DEEP = f"the row is nested more than {MAX_DEPTH} levels deep; flatten it"
# Floats are kept as text, so that an answer of 3.10 keeps its zero. Unescaped tabs in strings are allowed.
_DECODER = json.JSONDecoder(parse_float=JsonNumber, strict=False)
_GAP = re.compile(f"[{SPACE},]*+")


def open_json(file: TextFile) -> TextRecords:
    if re.match(r"\s*(\[|\{[ \t]*[\r\n]\s*\")", file.head):
        return TextRecords(file, _values(file), _parse)
    # Line by line, so that one broken row leaves the others readable.
    return TextRecords(file, (span for span in file.lines() if span.text.strip(SPACE)), _parse)


def _parse(text: str) -> object:
    try:
        record = _DECODER.decode(text.rstrip(SPACE + ","))
    except json.JSONDecodeError as error:
        raise ValueError(f"{_invalid(error)}; write one JSON object a line") from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    if text.count("[") + text.count("{") > MAX_DEPTH and _too_deep(record):
        raise ValueError(_TOO_DEEP)
    return record


def _invalid(error: json.JSONDecodeError) -> str:
    rest = error.doc[error.pos : error.pos + 30].strip()
    return f"not valid JSON ({error.msg.removesuffix(' at')} at {repr(rest) if rest else 'the end'})"


def _too_deep(record: object) -> bool:
    level: list[Any] = [record]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
    return bool(level)


def _values(file: TextFile) -> Iterator[Span]:
    """Each value of the outer array, or of the file, with about one chunk in memory.

    Streaming parsers such as ijson give no byte offsets, which reading in any order needs.
    """
    file.stream.seek(0)
    buffer = ""
    start = 0  # the first character of `buffer` that is still to be read
    offset = 0  # the position of that character in the file, in bytes
    line = 1
    ended = in_array = False

    def advance(end: int) -> None:
        nonlocal start, offset, line
        offset += len(stored_bytes(buffer[start:end]))
        line += buffer.count("\n", start, end)
        start = end

    while True:
        advance(_GAP.match(buffer, start).end())  # type: ignore[union-attr]
        if start < len(buffer) and buffer[start] == ("]" if in_array else "["):
            in_array = not in_array
            advance(start + 1)
            continue
        if start == len(buffer) and ended:
            if in_array:
                raise UserError(f"{file.path}, line {line}: the array never closes; the file was cut short")
            return
        try:
            end = _DECODER.raw_decode(buffer, start)[1]
        except json.JSONDecodeError as error:
            # An error at the buffer's end may only mean that the rest has not been read yet.
            if ended or (error.pos < len(buffer) - 16 and not error.msg.startswith("Unterminated")):
                advance(error.pos)
                raise UserError(f"{file.path}, line {line}: {_invalid(error)}; correct it") from None
        except (RecursionError, ValueError) as error:
            reason = _TOO_DEEP if isinstance(error, RecursionError) else error
            raise UserError(f"{file.path}, line {line}: {reason}") from None
        else:
            if end - start > MAX_ROW_BYTES:
                raise file.too_large(line)
            if ended or end < len(buffer) - 16:
                yield Span(line, offset, buffer[start:end])
                advance(end)
                continue
        if len(buffer) - start > MAX_ROW_BYTES:
            raise file.too_large(line)
        more = file.stream.read(max(_CHUNK, len(buffer) - start))  # doubling reads a long row in linear time
        buffer = buffer[start:] + more
        start = 0
        ended = not more
