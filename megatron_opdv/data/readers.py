"""Open a data file of any supported format as a lazy sequence of rows."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from megatron_opdv.data.boxes import BOX_FORMATS
from megatron_opdv.data.records.columns import Columns, plain_name
from megatron_opdv.data.records.fields import Reading, make_row
from megatron_opdv.data.sources import Records
from megatron_opdv.data.sources.json import open_json
from megatron_opdv.data.sources.table import open_table
from megatron_opdv.data.sources.text import SPACE, TextFile
from megatron_opdv.data.types import Row
from megatron_opdv.errors import RowError, UserError

_HASH_BLOCK, HASH_BLOCKS = 2**20, 1024
_OTHER_FILES: dict[bytes | tuple[bytes, ...], str] = {
    b"\xd0\xcf\x11\xe0": "an old .xls workbook, or one with a password; save it as .xlsx, with none",
    (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"): "compressed; unpack it first",
    (b"\x89PNG", b"\xff\xd8\xff"): "an image; give the data file that lists the images",
    (b"ARROW1", b"\xff\xff\xff\xff"): "an Arrow file; write it as parquet (`dataset.to_parquet`)",
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull` to get the data",
}


class Rows:
    """The rows of one file, each parsed when it is asked for. Threads may share it."""

    def __init__(self, path: Path, records: Records, reading: Reading) -> None:
        self.path, self._records, self._reading, self._columns = path, records, reading, reading.columns

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Row:
        """Raises RowError if this row is bad; the other rows stay readable."""
        index = range(len(self))[index]
        where = f"{self.path}, {self._records.place(index)}"
        try:
            record = self._records.read(index)
        except ValueError as error:
            raise RowError(f"{where}: {error}") from None
        return make_row(record, index, where, self._reading)

    def __iter__(self) -> Iterator[Row]:
        return (self[index] for index in range(len(self)))

    def read_as(self, **changes: Any) -> "Rows":
        """The same records, with some fields of their Reading changed."""
        return Rows(self.path, self._records, replace(self._reading, **changes))

    @cached_property
    def first_values(self) -> dict[str, Any]:
        """Each column of the first hundred rows, good or bad, with its first value."""
        found: dict[str, Any] = {}
        for index in range(min(100, len(self))):
            with suppress(ValueError):
                if isinstance(record := self._records.read(index), dict):
                    found |= {name: value for name, value in record.items() if not found.get(name)}
        return found

    def ignored_fields(self) -> list[str]:
        """The columns that are not read. Listing them helps a user to spot a misspelt name."""
        return [name for name in self.first_values if name and not self._columns.meaning(name)]

    def refuse_without_images(self, always: bool) -> None:
        """Refuse a file that has no images: `always`, or else if an ignored column seems to hold them."""
        hint = self._columns.image_hint(self.first_values)
        if hint or always:
            cure = hint or "put each row's image in `images`, or name its column with --column images=NAME"
            raise UserError(f"{self.path}: no row has an image; {cure}")

    def fingerprint(self, blocks: int = HASH_BLOCKS) -> str:
        """A hash of the file's content; above that many MiB, of its size and evenly spread blocks."""
        size = self.path.stat().st_size
        digest = hashlib.sha256(str(size).encode())
        stride = max(_HASH_BLOCK, -(-size // blocks))
        with self.path.open("rb") as file:
            for end in range(size, 0, -stride):  # start at the end, to include parquet's footer
                file.seek(max(end - _HASH_BLOCK, 0))
                digest.update(file.read(min(end, _HASH_BLOCK)))
        return digest.hexdigest()


def open_rows(
    path: Path,
    box_format: str = "xyxy",
    column: Iterable[str] | None = None,
    box_padding: float = 0,
    first_release: bool = False,
) -> Rows:
    """Index a data file. The format is detected from the content, not from the name."""
    path, columns = Path(path), Columns(column or (), first_release)
    if box_format not in BOX_FORMATS:
        raise UserError(f"--box-format {box_format} is unknown; choose one of {', '.join(BOX_FORMATS)}")
    try:
        records = _open_records(path, columns)
    except OSError as error:
        raise UserError(f"data file {path} cannot be read: {error.strerror or error}") from None
    if not len(records):
        raise UserError(f"data file {path} has no rows")
    rows = Rows(
        path, records, Reading(path.absolute().parent, columns, box_format, box_padding, first_release)
    )
    if columns.mapped and (absent := columns.mapped.keys() - map(plain_name, rows.first_values)):
        raise UserError(
            f"--column: {path} has no column {min(absent)!r}, only {list(rows.first_values)[:12]}"
        )
    return rows


def _open_records(path: Path, columns: Columns) -> Records:
    if not path.exists():
        raise UserError(f"data file {path} does not exist")
    if not path.is_file():
        raise UserError(f"{path} is a pipe or a device; rows are read in any order, so save them to a file")
    with path.open("rb") as stream:
        magic = stream.read(64)
    if magic.startswith(b"PAR1"):
        from megatron_opdv.data.sources.parquet import ParquetRecords  # pyarrow takes a while to import

        return ParquetRecords(path, columns)
    if magic.startswith(b"PK\x03\x04"):
        from megatron_opdv.data.sources.workbook import WorkbookRecords

        return WorkbookRecords(path, columns)
    for start, cure in _OTHER_FILES.items():
        if magic.startswith(start):
            raise UserError(f"{path} is {cure}")
    file = TextFile(path)
    head = file.head.lstrip(SPACE)
    if not head or re.match(r"(\[\s*)?\{|\[\s*\]", head):
        return open_json(file)
    if (table := open_table(file, columns)) is not None:
        return table
    if head.startswith("[") or re.search(r'^[ \t]*\{"', head, re.MULTILINE):  # JSON whose first row is bad
        return open_json(file)
    first = head.splitlines()[0][:80].encode("latin-1").decode(errors="replace")
    raise UserError(
        f"{path}, line 1: this is neither JSON, parquet, nor a table whose header has a `problem` column; "
        f"it starts with {first!r}. If the question has a column of another name, pass --column problem=NAME"
    )
