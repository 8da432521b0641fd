"""Open a data file of any supported format as a lazy sequence of rows."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

from megatron_opdv.data.boxes import BOX_FORMATS
from megatron_opdv.data.dialect import STANDARD, Dialect
from megatron_opdv.data.records.columns import NAMES, Columns, plain_name
from megatron_opdv.data.records.fields import Reading, make_row
from megatron_opdv.data.sources import Columnar, Records, Selection
from megatron_opdv.data.sources.hub import hub_answers, is_hub_name
from megatron_opdv.data.sources.json import open_json
from megatron_opdv.data.sources.table import open_table
from megatron_opdv.data.sources.text import SAVE_AS_UTF8, SPACE, TextFile
from megatron_opdv.data.split_names import TRAINING, split_named
from megatron_opdv.data.types import Row
from megatron_opdv.errors import RowError, UserError

if TYPE_CHECKING:
    from megatron_opdv.data.sources.hf_datasets import DatasetRecords

_HASH_BLOCK = 2**20
HASH_BLOCKS = 1024
_IMAGE_FOLDER_FILES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
# Files that are refused, by a pattern for their first bytes.
_OTHER_FILES = {
    rb"\xd0\xcf\x11\xe0": "an old .xls workbook, or one with a password; save it as .xlsx, with none",
    rb"\x1f\x8b|BZh9|\xfd7zXZ|\x28\xb5\x2f\xfd": "compressed; unpack it first",
    rb"\x89PNG|\xff\xd8\xff|....ftyp": "an image; give the data file that lists the images",
    rb"version https://git-lfs": "a Git LFS pointer; run `git lfs pull` to get the data",
    rb"\xff\xfe|\xfe\xff|.?\x00": f"UTF-16, UTF-32 or no text at all; {SAVE_AS_UTF8}",
}


class Rows:
    """The rows of one file, each parsed when it is asked for. Threads may share it."""

    def __init__(self, path: Path, records: Records, reading: Reading) -> None:
        self.path = path
        self._records = records
        self._reading = reading
        self._columns = reading.columns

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

    def splits(self) -> list[str | None]:
        """The split that each row's `split` column names. Empty if the file has no such column."""
        names = self._records.names if isinstance(self._records, Columnar) else self.first_values
        name = next((name for name in names if self._columns.meaning(name) == "split"), None)
        if name is None:
            return []
        return [split_named(value) if isinstance(value, str) else None for value in self._column(name)]

    def _column(self, name: str) -> Iterator[object]:
        if isinstance(self._records, Columnar):
            yield from self._records.column(name)
            return
        for index in range(len(self)):
            try:
                record = self._records.read(index)
            except ValueError:
                record = None
            yield record.get(name) if isinstance(record, dict) else None

    def only(self, indices: Sequence[int]) -> "Rows":
        """These rows alone, numbered from 0."""
        return Rows(self.path, Selection(self._records, indices), self._reading)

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
        if isinstance(self._records, Selection):
            whole = Rows(self.path, self._records.whole, self._reading).fingerprint(blocks)
            return hashlib.sha256(f"{whole} {list(self._records.indices)}".encode()).hexdigest()
        if self.path.is_file():
            return _hash_file(self.path, blocks)
        files = cast("DatasetRecords", self._records).files  # of a saved or downloaded data set
        hashes = [_hash_file(file, max(4, blocks // len(files))) for file in files]
        return hashlib.sha256("".join(hashes).encode()).hexdigest()


def open_rows(
    path: Path,
    box_format: str = "xyxy",
    column: Iterable[str] | None = None,
    box_padding: float = 0,
    dialect: Dialect = STANDARD,
    splits: tuple[str, ...] = TRAINING,
) -> Rows:
    """Index a data file, a saved `datasets` folder or a data set on the hub.

    A file's format is detected from its content, not from its name. Of a data set on the hub,
    the first of `splits` that it has is opened.
    """
    path = Path(path)
    columns = Columns(
        column or (), dialect.ignored_columns, image_folder=path.name.lower() in _IMAGE_FOLDER_FILES
    )
    if box_format not in BOX_FORMATS:
        raise UserError(f"--box-format {box_format} is unknown; choose one of {', '.join(BOX_FORMATS)}")
    try:
        records = _open_records(path, columns, splits)
    except OSError as error:
        raise UserError(f"data file {path} cannot be read: {error.strerror or error}") from None
    if not len(records):
        raise UserError(f"data file {path} has no rows")
    folder = path.absolute() if path.is_dir() else path.absolute().parent
    reading = Reading(folder, columns, box_format, box_padding, dialect)
    rows = Rows(path, records, reading)
    if columns.mapped and (absent := columns.mapped.keys() - map(plain_name, rows.first_values)):
        raise UserError(
            f"--column: {path} has no column {min(absent)!r}, only {list(rows.first_values)[:12]}"
        )
    return rows


def is_saved_dataset(folder: Path) -> bool:
    """Whether `Dataset.save_to_disk` wrote this folder."""
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def holds_rows(path: Path, column: Iterable[str] | None = None) -> bool:
    """Whether a file has a column of questions, as settings or annotations do not."""
    try:
        names = open_rows(path, column=column).first_values
    except UserError:
        return False
    columns = Columns(column or ())
    return any(columns.meaning(name) in NAMES["problem"] for name in names)


def _hash_file(path: Path, blocks: int) -> str:
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    stride = max(_HASH_BLOCK, -(-size // blocks))
    with path.open("rb") as file:
        for end in range(size, 0, -stride):  # start at the end, to include parquet's footer
            file.seek(max(end - _HASH_BLOCK, 0))
            digest.update(file.read(min(end, _HASH_BLOCK)))
    return digest.hexdigest()


def _hf_datasets() -> ModuleType:
    from megatron_opdv.data.sources import hf_datasets  # `datasets` takes seconds to import

    return hf_datasets


def _open_records(path: Path, columns: Columns, splits: tuple[str, ...]) -> Records:
    if is_hub_name(path):
        offline = not hub_answers(str(path))
        return _hf_datasets().open_hub(str(path), splits, offline)
    if not path.exists():
        raise UserError(f"data file {path} does not exist")
    if is_saved_dataset(path):
        return _hf_datasets().open_saved(path)
    if not path.is_file():
        raise UserError(f"{path} is a pipe or a device; rows are read in any order, so save them to a file")
    with path.open("rb") as stream:
        magic = stream.read(512)
    if magic.startswith(b"PAR1"):
        from megatron_opdv.data.sources.parquet import ParquetRecords  # pyarrow takes a while to import

        return ParquetRecords(path, columns)
    if magic.startswith(b"PK\x03\x04"):
        from megatron_opdv.data.sources.workbook import WorkbookRecords

        return WorkbookRecords(path, columns)
    if magic.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return _hf_datasets().open_arrow(path, is_stream=not magic.startswith(b"ARROW1"))
    if magic[257:].startswith((b"ustar\0", b"ustar  \0")):
        return _hf_datasets().open_webdataset(path, columns)
    for pattern, what in _OTHER_FILES.items():
        if re.match(pattern, magic, re.DOTALL):
            raise UserError(f"{path} is {what}")
    return _open_text(TextFile(path), columns)


def _open_text(file: TextFile, columns: Columns) -> Records:
    head = file.head.lstrip(SPACE)
    if not head or re.match(r"(\[\s*)?\{|\[\s*\]", head):
        return open_json(file)
    if (table := open_table(file, columns)) is not None:
        return table
    if head.startswith("[") or re.search(r'^[ \t]*\{"', head, re.MULTILINE):  # JSON whose first row is bad
        return open_json(file)
    first = head.splitlines()[0][:80]
    raise UserError(
        f"{file.path}, line 1: this is neither JSON, parquet, nor a table whose header has a `problem` "
        f"column; it starts with {first!r}. If the question has a column of another name, "
        "pass --column problem=NAME"
    )
