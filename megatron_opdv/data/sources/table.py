"""CSV and TSV as spreadsheets save them."""

import csv
import io
import re
import reprlib
from collections.abc import Iterable, Iterator
from functools import partial

from megatron_opdv.data.records.columns import BOX_NAMES, KNOWN_NAMES, NAMES, Columns, plain_name
from megatron_opdv.data.sources import MAX_ROW_BYTES
from megatron_opdv.data.sources.text import BOM, SPACE, Span, TextFile, TextRecords
from megatron_opdv.errors import UserError

_DELIMITERS = "\t,;|"
_TITLE_LINES = 50
_NAME_LENGTH = 100
_QUOTES = 'put a cell that holds the separator, a line break or a " in quotes, and write each " in it as ""'

csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))


def open_table(file: TextFile, columns: Columns) -> TextRecords | None:
    """None if no line near the top is a header that names the question's column."""
    candidates = []
    for line, text in enumerate(re.split(r"\r\n|\r|\n", file.head)[:_TITLE_LINES], 1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
            names = [_name(cell) for cell in cells]
            if set(map(columns.meaning, names)) & set(NAMES["problem"]):
                candidates.append((len(KNOWN_NAMES.intersection(names)), line, delimiter, cells))
    if not candidates:
        return None
    _, line, delimiter, cells = max(candidates, key=lambda candidate: candidate[0])
    names = [_name(cell) for cell in cells]
    while not names[-1]:
        names.pop()
    if twice := [name for name in names if names.count(name) > 1 and columns.meaning(name)]:
        raise UserError(f"{file.path}, line {line}: there are two `{min(twice)}` columns; keep one")
    spans = _rows(file, line, delimiter, names)
    # An unknown column keeps its spelling, because messages show it.
    keys = [
        name if name in KNOWN_NAMES else cell[:_NAME_LENGTH].strip()
        for name, cell in zip(names, cells, strict=False)
    ]
    return TextRecords(file, spans, partial(_parse, delimiter=delimiter, names=keys))


def _name(cell: str) -> str:
    return plain_name(cell[:_NAME_LENGTH])


def _reader(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def _rows(file: TextFile, header_line: int, delimiter: str, names: list[str]) -> Iterator[Span]:
    taken: list[Span] = []  # the lines of the current row; a quoted cell may span several

    def feed() -> Iterator[str]:
        size = 0
        for span in file.lines():
            if span.line > header_line:
                size = len(span.text) + (size if taken else 0)
                taken.append(span)
                if size > MAX_ROW_BYTES:
                    raise file.too_large(taken[0].line)
                yield span.text.removeprefix(BOM)  # files joined by `cat` keep their marks

    reader = _reader(feed(), delimiter)
    while True:
        taken.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            if len(taken) > 1:  # the start of the next row is unknown, so stop
                message = f"{file.path}, line {taken[0].line}: a quote is never closed; {_QUOTES}"
                raise UserError(message) from None
            cells = [taken[0].text]
        is_header = all(_name(cell) == name for cell, name in zip(cells, names, strict=False))
        if any(cell.strip(SPACE) for cell in cells) and not is_header:
            yield Span(taken[0].line, taken[0].offset, "".join(span.text for span in taken))


def _parse(text: str, delimiter: str, names: list[str]) -> dict[str, str]:
    try:
        cells = next(_reader(io.StringIO(text, newline=""), delimiter))
    except csv.Error:
        if delimiter != "\t":
            raise ValueError(f"a quote is out of place; {_QUOTES}") from None
        cells = text.rstrip("\r\n").split("\t")  # many TSV writers never quote
    if len(cells) < len(names) or any(cell.strip() for cell in cells[len(names) :]):
        raise ValueError(
            f"{reprlib.repr(text.strip())} has {len(cells)} cell(s), but the header has {len(names)}; "
            f"remove the line if it is no row, or {_QUOTES}"
        )
    record = {
        name: cell.replace("\r\n", "\n").strip(" \xa0") for name, cell in zip(names, cells, strict=False)
    }
    if delimiter == ";":  # locales that separate with ; often write a thousand as 1.000
        for name in BOX_NAMES.intersection(record):
            if re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", record[name]):
                raise ValueError(
                    f"`{name}` is {record[name]}, where the point may mark thousands; "
                    "write boxes with no thousands mark and at most two decimals"
                )
    return record
