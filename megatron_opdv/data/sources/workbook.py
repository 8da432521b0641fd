"""Excel workbooks. A sheet can only be read from its start, so its rows are copied to a temporary file.

They are read with openpyxl, which gives each cell's number format, as faster readers such as calamine do not.

A column's "meaning" is the field of a row that it stands for, or None if it is ignored.
"""

import datetime
import json
import os
import tempfile
import warnings
import weakref
import zipfile
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from defusedxml import DefusedXmlException, ElementTree
from openpyxl import load_workbook
from openpyxl.utils import get_column_letter, range_boundaries

from megatron_opdv.data.records.columns import BOX_NAMES, Columns
from megatron_opdv.data.sources.number_format import as_shown
from megatron_opdv.errors import UserError, first_line

MAX_BYTES = 128 * 2**20  # unpacked
MAX_COLUMNS = 256
_MAX_COPY_BYTES = 8 * MAX_BYTES  # the copy can be larger than the workbook, where cells share one long text
_MAX_ROWS = 2**20  # Excel's own limit
_MAX_HEADER_ROW = 50  # titles and notes may stand above the header
_TOO_LARGE_FIX = 'save the sheet as "CSV UTF-8", which has no such limit'
_HIDDEN_ROW = (
    "the row is hidden or filtered out in the sheet; show it to use it, "
    "or leave it out by deleting it or with --on-bad-row skip"
)

type _RecordOrError = dict[str, Any] | str  # a row's cells by column name, or the message of a bad row


class _Header(NamedTuple):
    """The header of the table that is read."""

    sheet: Any  # openpyxl's read-only worksheet
    row: int  # from 1
    names: list[str]  # of the columns, as they are written


class _Layout(NamedTuple):
    """What openpyxl's read-only mode does not tell of a sheet. Rows count from 1, columns from 0."""

    merges: dict[int, list[tuple[int, int]]]  # by first row: each merged cell's column and last row
    uncomputed: dict[int, set[int]]  # by row: the columns whose formulas have no stored result
    hidden_rows: set[int]


class WorkbookRecords:
    """The rows of the one visible sheet of an .xlsx file that has a question's column."""

    def __init__(self, path: Path, columns: Columns) -> None:
        """Read the whole sheet. Raises UserError if there is none, or the file is damaged or too large."""
        self._row_numbers = array("I")  # each record's row in the sheet
        self._offsets = array("Q", [0])  # where each record starts in the copy, then where the last ends
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as this object)
        weakref.finalize(self, self._copy.close)
        try:
            _check_archive(path)
            self._copy_records(path, columns)
        except (UserError, MemoryError):
            raise
        except Exception as error:  # a damaged workbook raises many kinds
            if isinstance(error.__cause__ or error, DefusedXmlException):
                raise UserError(f"{path} declares XML entities, which are not read; save it again") from None
            raise UserError(
                f"{path} is a damaged workbook or zip ({first_line(error)}); save it again"
            ) from None
        self._copy.flush()

    def __len__(self) -> int:
        return len(self._row_numbers)

    def location(self, index: int) -> str:
        return f"row {self._row_numbers[index]}"

    def read(self, index: int) -> object:
        """Return one row's cells by column name. Raises ValueError if the row is bad."""
        start = self._offsets[index]
        length = self._offsets[index + 1] - start
        record: _RecordOrError = json.loads(os.pread(self._copy.fileno(), length, start))
        if isinstance(record, str):
            raise ValueError(record)
        return record

    def _copy_records(self, path: Path, columns: Columns) -> None:
        """Write each row of the sheet to the temporary file as JSON, and note where it is."""
        # openpyxl warns of the styles that it drops.
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            book = load_workbook(file, read_only=True, data_only=True, keep_links=False)
            header = _find_header(book, path, columns)
            for row_number, record in _read_rows(header, columns):
                self._copy.write(json.dumps(record).encode())
                self._row_numbers.append(row_number)
                self._offsets.append(self._copy.tell())
                if self._offsets[-1] > _MAX_COPY_BYTES:
                    gib = _MAX_COPY_BYTES // 2**30
                    raise UserError(f"{path} has over {gib} GiB of text; {_TOO_LARGE_FIX}")


def _check_archive(path: Path) -> None:
    """Raise UserError if the zip is no .xlsx workbook, or unpacks to more than MAX_BYTES."""
    with zipfile.ZipFile(path) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            raise UserError(f"{path} is a zip, or a workbook of another kind; unpack it, or save it as .xlsx")
        # Reading a member stops at its stated size, so a false one gains nothing.
        size = sum(member.file_size for member in archive.infolist())
    if size > MAX_BYTES:
        raise UserError(f"{path} unpacks to over {MAX_BYTES // 2**20} MiB; {_TOO_LARGE_FIX}")


def _find_header(book: Any, path: Path, columns: Columns) -> _Header:
    """Return the header of the one visible sheet that has a question's column, or raise UserError."""
    headers = []
    for sheet in book.worksheets:
        header = _header_of_sheet(sheet, columns) if sheet.sheet_state == "visible" else None
        if header is not None:
            headers.append(header)
    if not headers:
        raise UserError(
            f"{path}: no sheet has a `problem` column in its first {_MAX_HEADER_ROW} rows. "
            "If the question has a column of another name, pass --column problem=NAME"
        )
    if len(headers) > 1:
        titles = f"{headers[0].sheet.title!r} and {headers[1].sheet.title!r}"
        raise UserError(f"{path}: the sheets {titles} both have questions; hide all but one")

    header = headers[0]
    if header.names[-1]:  # the column past the limit is filled
        raise UserError(f"{path} has more than {MAX_COLUMNS} columns; {_TOO_LARGE_FIX}")
    while not header.names[-1]:
        header.names.pop()
    meanings = [columns.meaning(name) for name in header.names]
    duplicates = [meaning for meaning in meanings if meaning and meanings.count(meaning) > 1]
    if duplicates:
        raise UserError(f"{path}, row {header.row}: there are two `{min(duplicates)}` columns; keep one")
    return header


def _header_of_sheet(sheet: Any, columns: Columns) -> _Header | None:
    """Return the sheet's header: the row near the top with a question's column and the most known names.

    Its names are padded with empty ones to MAX_COLUMNS + 1. Returns None if no row has such a column.
    """
    candidates = []
    top_rows = sheet.iter_rows(max_row=_MAX_HEADER_ROW, max_col=MAX_COLUMNS + 1, values_only=True)
    for row_number, values in enumerate(top_rows, 1):
        names = [_plain_text(value) for value in values]
        if columns.has_question(names):
            candidates.append(_Header(sheet, row_number, names))

    def distinct_meanings(header: _Header) -> int:
        return len({columns.meaning(name) for name in header.names})

    return max(candidates, key=distinct_meanings, default=None)


def _read_rows(header: _Header, columns: Columns) -> Iterator[tuple[int, _RecordOrError]]:
    """Yield the number and the record of each row below the header, skipping empty rows and its repeats.

    A hidden row, or one with an unreadable cell, gives a message in place of its record. A cell that is
    merged over several rows counts for each of them.
    """
    layout = _read_layout(header.sheet)
    meanings = [columns.meaning(name) for name in header.names]
    merged: dict[int, tuple[int, Any]] = {}  # by column: the last row of a merged cell, and that cell
    first_row = header.row + 1
    rows = header.sheet.iter_rows(min_row=first_row, max_row=_MAX_ROWS, max_col=len(header.names))
    for row_number, row in enumerate(rows, first_row):
        for column, last_row in layout.merges.get(row_number, ()):
            if column < len(row):
                merged[column] = (last_row, row[column])

        texts = [_plain_text(cell.value) for cell in row]
        uncomputed = layout.uncomputed.get(row_number, ())
        is_empty = not any(texts) and not uncomputed
        if is_empty or texts == header.names:
            continue
        if row_number in layout.hidden_rows:
            yield row_number, _HIDDEN_ROW
            continue

        cells = list(row)
        for column, (last_row, merged_cell) in merged.items():
            if row_number <= last_row and meanings[column]:
                cells[column] = merged_cell  # a merged cell's value is stored in its first row only
        yield row_number, _read_record(cells, header.names, meanings, uncomputed, row_number)


def _read_record(
    cells: Sequence[Any],
    names: list[str],
    meanings: list[str | None],
    uncomputed: Collection[int],
    row_number: int,
) -> _RecordOrError:
    """Return a row's values by column name, or a message that names its first cell that cannot be read.

    Args:
        cells: The row's cells.
        names: Each column's name.
        meanings: What each column stands for. An ignored column is read as plain text, and is never bad.
        uncomputed: The columns whose formulas have no stored result.
        row_number: The row's number in the sheet, for the message.
    """
    record = {}
    for column, (name, meaning, cell) in enumerate(zip(names, meanings, cells, strict=True)):
        if not meaning:
            record[name] = _plain_text(cell.value)
            continue
        try:
            if column in uncomputed:
                raise ValueError("has a formula with no result; open the workbook, and save it again")
            record[name] = _cell_value(cell, exact=meaning in BOX_NAMES)
        except ValueError as error:
            return f"cell {get_column_letter(column + 1)}{row_number} {error}"
    return record


def _read_layout(sheet: Any) -> _Layout:
    """Scan a sheet's XML for merged cells, formulas with no result, and hidden rows."""
    merges = defaultdict(list)
    uncomputed = defaultdict(set)
    hidden_rows = set()
    row_number = 0
    with sheet._get_source() as source:
        for _, element in ElementTree.iterparse(source):
            tag = element.tag.rpartition("}")[2]  # without its namespace
            if tag == "mergeCell":
                left, top, _, bottom = range_boundaries(element.get("ref"))
                merges[top].append((left - 1, bottom))
            elif tag == "c" and _is_uncomputed(element) and element.get("r"):
                left, top, _, _ = range_boundaries(element.get("r"))
                uncomputed[top].add(left - 1)
            elif tag == "row":
                row_number = int(element.get("r", row_number + 1))
                if element.get("hidden") in ("1", "true"):
                    hidden_rows.add(row_number)
                element.clear()  # or the whole sheet would stay in memory
    return _Layout(merges, uncomputed, hidden_rows)


def _is_uncomputed(cell_element: Any) -> bool:
    """Return whether a cell's XML element has a formula <f> but no stored value <v>."""
    if cell_element.find("{*}f") is None:
        return False
    if cell_element.get("t") == "str":  # the result is text, which may be empty
        return False
    return not cell_element.findtext("{*}v")


def _plain_text(value: Any) -> str:
    """Return a cell's value as text, with no number format applied; "" for an empty cell."""
    return "" if value is None else str(value).strip()


def _cell_value(cell: Any, exact: bool) -> Any:
    """Return a cell's value as the sheet shows it, or raise ValueError if that is unknown.

    With `exact`, as for a box's coordinates, a number stays a number and is not rounded by its format.
    """
    value = cell.value
    if cell.data_type == "e":
        raise ValueError(
            f"holds the error {value}; correct it. A picture in a cell is not read: give its path"
        )
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        raise ValueError(
            f"holds a date or time ({value}), whose spelling is lost; format it as Text, and type it again"
        )
    if isinstance(value, str):
        text = value.replace("_x000D_", "")  # Excel's escape for a carriage return
        return text.replace("\r\n", "\n").strip(" \xa0")
    if exact or value is None or isinstance(value, bool):
        return value
    number = Decimal(f"{value:.15g}")  # Excel's own precision
    return as_shown(number, cell.number_format)
