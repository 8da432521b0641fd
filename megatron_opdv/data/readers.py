"""Open a data file of any supported format as a lazy sequence of rows."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from megatron_opdv.data.boxes import BOX_FORMATS
from megatron_opdv.data.records.columns import Columns, plain_name
from megatron_opdv.data.records.fields import make_row
from megatron_opdv.data.sources import Records
from megatron_opdv.data.sources.json import open_json
from megatron_opdv.data.sources.table import open_table
from megatron_opdv.data.sources.text import SPACE, TextFile
from megatron_opdv.data.types import Row
from megatron_opdv.errors import RowError, UserError

__all__ = ["BOX_FORMATS", "Rows", "open_rows"]

_HASH_BLOCK, _HASH_BLOCKS = 2**20, 1024
_OTHER_FILES: dict[bytes | tuple[bytes, ...], str] = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): 'a workbook or a zip; save it as "CSV UTF-8", or unpack it',
    (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"): "compressed; unpack it first",
    (b"\x89PNG", b"\xff\xd8\xff"): "an image; give the data file that lists the images",
    (b"ARROW1", b"\xff\xff\xff\xff"): "an Arrow file; write it as parquet (`dataset.to_parquet`)",
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull` to get the data",
}


class Rows:
    """The rows of one file, each parsed when it is asked for. Threads may share it."""

    def __init__(self, path: Path, records: Records, box_format: str, columns: Columns) -> None:
        self.path = path
        self._records, self._box_format, self._columns = records, box_format, columns
        self._folder = path.absolute().parent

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
        return make_row(record, index, where, self._folder, self._box_format, self._columns)

    def __iter__(self) -> Iterator[Row]:
        return (self[index] for index in range(len(self)))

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

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the file's content; above 1 GiB, of its size and 1,024 evenly spread blocks."""
        size = self.path.stat().st_size
        digest = hashlib.sha256(str(size).encode())
        stride = max(_HASH_BLOCK, -(-size // _HASH_BLOCKS))
        with self.path.open("rb") as file:
            for end in range(size, 0, -stride):  # start at the end, to include parquet's footer
                file.seek(max(end - _HASH_BLOCK, 0))
                digest.update(file.read(min(end, _HASH_BLOCK)))
        return digest.hexdigest()


def open_rows(path: Path, box_format: str = "xyxy", column: Iterable[str] | None = None) -> Rows:
    """Index a data file. The format is detected from the content, not from the name."""
    path, columns = Path(path), Columns(column or ())
    if box_format not in BOX_FORMATS:
        raise UserError(f"--box-format {box_format} is unknown; choose one of {', '.join(BOX_FORMATS)}")
    try:
        records = _open_records(path, columns)
    except OSError as error:
        raise UserError(f"data file {path} cannot be read: {error.strerror or error}") from None
    if not len(records):
        raise UserError(f"data file {path} has no rows")
    rows = Rows(path, records, box_format, columns)
    if columns.mapped and (absent := columns.mapped.keys() - map(plain_name, rows.first_values)):
        raise UserError(
            f"--column: {path} has no column {min(absent)!r}, only {list(rows.first_values)[:12]}"
        )
    return rows


def _open_records(path: Path, columns: Columns) -> Records:
    if path.is_dir():
        suffixes = (".jsonl", ".json", ".parquet", ".csv", ".tsv")
        example = min((file for file in path.iterdir() if file.suffix in suffixes), default=None)
        raise UserError(f"{path} is a folder; give a data file, such as {example or path / 'train.jsonl'}")
    if not path.exists():
        raise UserError(f"data file {path} does not exist")
    if not path.is_file():
        raise UserError(f"{path} is a pipe or a device; rows are read in any order, so save them to a file")
    with path.open("rb") as stream:
        magic = stream.read(64)
    if magic.startswith(b"PAR1"):
        from megatron_opdv.data.sources.parquet import ParquetRecords  # pyarrow takes a while to import

        return ParquetRecords(path, columns)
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
