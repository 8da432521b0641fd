"""CSV and TSV as spreadsheets save them."""

import csv
import io
import re
import reprlib
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from megatron_opdv.data.records.columns import BOX_NAMES, KNOWN_NAMES, Columns, plain_name
from megatron_opdv.data.sources import MAX_ROW_BYTES
from megatron_opdv.data.sources.text import BOM, SPACE, Span, TextFile, TextRecords
from megatron_opdv.errors import UserError

_DELIMITERS = "\t,;|"
_MAX_HEADER_LINE = 50  # titles and notes may stand above the header
_MAX_NAME_LENGTH = 100  # a longer column name is cut
_QUOTING_FIX = (
    'put a cell that holds the separator, a line break or a " in quotes, and write each " in it as ""'
)
_AMBIGUOUS_POINT = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")  # 1.480 could be 1480 or 1.48

csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))


class _Header(NamedTuple):
    """A table's header."""

    line: int  # from 1
    delimiter: str
    cells: list[str]  # as they are written
    names: list[str]  # their plain names, without the empty ones at the end


def open_table(file: TextFile, columns: Columns) -> TextRecords | None:
    """Index a table's rows. Returns None if no line near the top is a header with a question's column."""
    header = _find_header(file, columns)
    if header is None:
        return None
    duplicates = [name for name in header.names if header.names.count(name) > 1 and columns.meaning(name)]
    if duplicates:
        raise UserError(
            f"{file.path}, line {header.line}: there are two `{min(duplicates)}` columns; keep one"
        )

    keys = []
    for name, cell in zip(header.names, header.cells, strict=False):
        # An unknown column keeps its spelling, because messages show it.
        keys.append(name if name in KNOWN_NAMES else cell[:_MAX_NAME_LENGTH].strip())
    parse = partial(_parse_row, delimiter=header.delimiter, keys=keys)
    return TextRecords(file, _row_spans(file, header), parse)


def _find_header(file: TextFile, columns: Columns) -> _Header | None:
    """Return the line and delimiter that give a question's column and the most known names, or None."""
    candidates = []
    top_lines = re.split(r"\r\n|\r|\n", file.head)[:_MAX_HEADER_LINE]
    for line, text in enumerate(top_lines, 1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
            names = [_column_name(cell) for cell in cells]
            if columns.has_question(names):
                candidates.append(_Header(line, delimiter, cells, names))
    if not candidates:
        return None
    header = max(candidates, key=lambda candidate: len(KNOWN_NAMES.intersection(candidate.names)))
    while not header.names[-1]:  # drop the empty columns at the end
        header.names.pop()
    return header


def _column_name(cell: str) -> str:
    return plain_name(cell[:_MAX_NAME_LENGTH])


def _strict_reader(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    """Return a CSV reader that raises csv.Error at a misplaced quote."""
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def _row_spans(file: TextFile, header: _Header) -> Iterator[Span]:
    """Yield the text of each row below the header. Empty rows and repeats of the header are skipped."""
    row_lines: list[Span] = []  # the lines that the reader took for the current row; a cell may span several

    def feed_reader() -> Iterator[str]:
        """Yield the lines below the header to the CSV reader, noting each in `row_lines`."""
        row_size = 0
        for span in file.lines():
            if span.line <= header.line:
                continue
            if not row_lines:
                row_size = 0
            row_lines.append(span)
            row_size += len(span.text)
            if row_size > MAX_ROW_BYTES:
                raise file.too_large_error(row_lines[0].line)
            yield span.text.removeprefix(BOM)  # files joined by `cat` keep their byte order marks

    reader = _strict_reader(feed_reader(), header.delimiter)
    while True:
        row_lines.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            if len(row_lines) > 1:  # the start of the next row is unknown, so stop
                raise UserError(
                    f"{file.path}, line {row_lines[0].line}: a quote is never closed; {_QUOTING_FIX}"
                ) from None
            cells = [row_lines[0].text]  # only this row is bad, and parsing it will say so
        is_empty = not any(cell.strip(SPACE) for cell in cells)
        is_header = all(_column_name(cell) == name for cell, name in zip(cells, header.names, strict=False))
        if not is_empty and not is_header:
            text = "".join(span.text for span in row_lines)
            yield Span(row_lines[0].line, row_lines[0].offset, text)


def _parse_row(text: str, delimiter: str, keys: list[str]) -> dict[str, str]:
    """Parse one row into its cells, under the header's `keys`. Raises ValueError if it is malformed."""
    try:
        cells = next(_strict_reader(io.StringIO(text, newline=""), delimiter))
    except csv.Error:
        if delimiter != "\t":
            raise ValueError(f"a quote is out of place; {_QUOTING_FIX}") from None
        cells = text.rstrip("\r\n").split("\t")  # many TSV writers never quote

    extra_cells = cells[len(keys) :]
    if len(cells) < len(keys) or any(cell.strip() for cell in extra_cells):
        raise ValueError(
            f"{reprlib.repr(text.strip())} has {len(cells)} cell(s), but the header has {len(keys)}; "
            f"remove the line if it is no row, or {_QUOTING_FIX}"
        )
    record = {}
    for key, cell in zip(keys, cells, strict=False):
        record[key] = cell.replace("\r\n", "\n").strip(" \xa0")
    if delimiter == ";":
        _refuse_thousands_marks(record)
    return record


def _refuse_thousands_marks(record: dict[str, str]) -> None:
    """Raise ValueError for a box's number like 1.000, as locales that separate with ; write a thousand."""
    for name in BOX_NAMES.intersection(record):
        if _AMBIGUOUS_POINT.fullmatch(record[name]):
            raise ValueError(
                f"`{name}` is {record[name]}, where the point may mark thousands; "
                "write boxes with no thousands mark and at most two decimals"
            )
