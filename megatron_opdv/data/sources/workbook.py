"""Excel workbooks. A sheet can only be read from its start, so its rows are copied to a temporary file."""

import datetime
import json
import os
import tempfile
import warnings
import weakref
import zipfile
from array import array
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from defusedxml import DefusedXmlException, ElementTree
from openpyxl import load_workbook
from openpyxl.utils import get_column_letter, range_boundaries

from megatron_opdv.data.records.columns import BOX_NAMES, NAMES, Columns
from megatron_opdv.data.sources.number_format import as_shown
from megatron_opdv.errors import UserError, first_line

MAX_BYTES = 128 * 2**20  # unpacked
MAX_COLUMNS = 256
_MAX_ROWS, _TITLE_ROWS = 2**20, 50  # the first is Excel's own limit
_TOO_LARGE = 'save the sheet as "CSV UTF-8", which has no such limit'
_HIDDEN = (
    "the row is hidden or filtered out in the sheet; show it to use it, "
    "or leave it out by deleting it or with --on-bad-row skip"
)


class _Layout(NamedTuple):
    """What openpyxl's read-only mode does not tell of a sheet. Rows count from 1, columns from 0."""

    merges: dict[int, list[tuple[int, int]]]  # by first row: each merged cell's column and last row
    uncomputed: dict[int, set[int]]  # by row: the columns whose formulas have no stored result
    hidden_rows: set[int]


class WorkbookRecords:
    def __init__(self, path: Path, columns: Columns) -> None:
        self._path, self._columns = path, columns
        self._rows, self._offsets = array("I"), array("Q", [0])
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as this object)
        weakref.finalize(self, self._copy.close)
        try:
            _check_archive(path)
            with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # of styles that it drops
                book = load_workbook(file, read_only=True, data_only=True, keep_links=False)
                for number, record in self._records(*self._find_header(book)):
                    self._copy.write(json.dumps(record).encode())
                    self._rows.append(number)
                    self._offsets.append(self._copy.tell())
                    if self._copy.tell() > 8 * MAX_BYTES:  # many cells can share one long text
                        raise UserError(f"{path} has over {8 * MAX_BYTES // 2**30} GiB of text; {_TOO_LARGE}")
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
        return len(self._rows)

    def place(self, index: int) -> str:
        return f"row {self._rows[index]}"

    def read(self, index: int) -> object:
        start, end = self._offsets[index : index + 2]
        record = json.loads(os.pread(self._copy.fileno(), end - start, start))
        if isinstance(record, str):
            raise ValueError(record)
        return record

    def _find_header(self, book: Any) -> tuple[Any, int, list[str]]:
        """The one visible sheet that has a question's column; its header's row, and its names."""
        found = []
        for sheet in (each for each in book.worksheets if each.sheet_state == "visible"):
            rows = sheet.iter_rows(max_row=_TITLE_ROWS, max_col=MAX_COLUMNS + 1, values_only=True)
            names = [["" if cell is None else str(cell).strip() for cell in row] for row in rows]
            known = [set(map(self._columns.meaning, row)) for row in names]
            if headers := [place for place, row in enumerate(known) if row & {*NAMES["problem"]}]:
                place = max(headers, key=lambda place: len(known[place]))
                found.append((sheet, place + 1, names[place]))
        if not found:
            raise UserError(
                f"{self._path}: no sheet has a `problem` column in its first {_TITLE_ROWS} rows. "
                "If the question has a column of another name, pass --column problem=NAME"
            )
        if len(found) > 1:
            titles = " and ".join(repr(sheet.title) for sheet, _, _ in found[:2])
            raise UserError(f"{self._path}: the sheets {titles} both have questions; hide all but one")
        sheet, number, header = found[0]
        if header[-1]:
            raise UserError(f"{self._path} has more than {MAX_COLUMNS} columns; {_TOO_LARGE}")
        while not header[-1]:
            header.pop()
        meanings = [*filter(None, map(self._columns.meaning, header))]
        if twice := [name for name in meanings if meanings.count(name) > 1]:
            raise UserError(f"{self._path}, row {number}: there are two `{min(twice)}` columns; keep one")
        return sheet, number, header

    def _records(
        self, sheet: Any, start: int, header: list[str]
    ) -> Iterator[tuple[int, dict[str, Any] | str]]:
        """Each row with its number. A bad one is its message."""
        merges, uncomputed, hidden_rows = _read_layout(sheet)
        merged: dict[int, tuple[int, Any]] = {}  # by column: the last row of a merged cell, and that cell
        meanings = [self._columns.meaning(name) for name in header]
        rows = sheet.iter_rows(min_row=start + 1, max_row=_MAX_ROWS, max_col=len(header))
        for number, row in enumerate(rows, start + 1):
            merged |= {
                column: (last, row[column]) for column, last in merges.get(number, ()) if column < len(row)
            }
            values = ["" if cell.value is None else str(cell.value).strip() for cell in row]
            if values == header or not (any(values) or number in uncomputed):
                continue
            if number in hidden_rows:
                yield number, _HIDDEN
                continue
            record: dict[str, Any] = {}
            try:
                for column, (name, meaning, cell) in enumerate(zip(header, meanings, row, strict=True)):
                    if meaning and column in uncomputed.get(number, ()):
                        raise ValueError("has a formula with no result; open the workbook, and save it again")
                    cell = merged[column][1] if merged.get(column, (0,))[0] >= number else cell
                    record[name] = _value(cell, meaning in BOX_NAMES) if meaning else values[column]
            except ValueError as error:
                yield number, f"cell {get_column_letter(column + 1)}{number} {error}"
            else:
                yield number, record


def _check_archive(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            raise UserError(f"{path} is a zip, or a workbook of another kind; unpack it, or save it as .xlsx")
        # Reading a member stops at its stated size, so a false one gains nothing.
        size = sum(each.file_size for each in archive.infolist())
    if size > MAX_BYTES:
        raise UserError(f"{path} unpacks to over {MAX_BYTES // 2**20} MiB; {_TOO_LARGE}")


def _read_layout(sheet: Any) -> _Layout:
    merges = defaultdict(list)
    uncomputed = defaultdict(set)
    hidden_rows = set()
    row = 0
    with sheet._get_source() as source:
        for _, element in ElementTree.iterparse(source):
            tag = element.tag.rpartition("}")[2]
            if tag == "mergeCell":
                left, top, _, bottom = range_boundaries(element.get("ref"))
                merges[top].append((left - 1, bottom))
            elif tag == "c" and element.find("{*}f") is not None and element.get("t") != "str":
                if not element.findtext("{*}v") and element.get("r"):
                    left, top, _, _ = range_boundaries(element.get("r"))
                    uncomputed[top].add(left - 1)
            elif tag == "row":
                row = int(element.get("r", row + 1))
                if element.get("hidden") in ("1", "true"):
                    hidden_rows.add(row)
                element.clear()
    return _Layout(merges, uncomputed, hidden_rows)


def _value(cell: Any, exact: bool) -> Any:
    """As the sheet shows it; but a box's number stays `exact`."""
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
        return value.replace("_x000D_", "").replace("\r\n", "\n").strip(" \xa0")
    if exact or value is None or isinstance(value, bool):
        return value
    number = Decimal(f"{value:.15g}")  # Excel's own precision
    return as_shown(number, cell.number_format)
