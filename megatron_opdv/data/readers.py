"""Open a data file of any supported format as a lazy sequence of rows.

A record is one row as its file holds it, and a `Row` is that record parsed. A column is "ignored" if it
stands for no field of a row. A fingerprint is a hash of a file's content.
"""

import hashlib
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

from megatron_opdv.data.boxes import BOX_FORMATS
from megatron_opdv.data.dialect import STANDARD, Dialect
from megatron_opdv.data.records.columns import BOX_LIKE_NAME, IMAGE_LIKE_NAME, Columns, plain_name
from megatron_opdv.data.records.fields import ReadOptions, make_row
from megatron_opdv.data.sources import Columnar, Records, Selection
from megatron_opdv.data.sources.hub import hub_answers, is_hub_name
from megatron_opdv.data.sources.json import open_json
from megatron_opdv.data.sources.table import open_table
from megatron_opdv.data.sources.text import SAVE_AS_UTF8, SPACE, TextFile
from megatron_opdv.data.split_names import TRAINING, split_named
from megatron_opdv.data.types import Row
from megatron_opdv.errors import OpdvError, RowError, UserError

if TYPE_CHECKING:
    from megatron_opdv.data.sources.hf_datasets import DatasetRecords

HASH_BLOCKS = 1024  # how many blocks of a data set its fingerprint reads
MIN_HASH_BLOCKS = 4  # of each file, when many share those
_HASH_BLOCK_BYTES = 2**20
_SAMPLED_ROWS = 100  # from which a file's column names are taken
_IMAGE_FOLDER_FILES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_TAR_MAGIC_OFFSET = 257
# Files that are refused: a pattern for their first bytes, and what they are and the fix.
_REFUSED_FILES = {
    rb"\xd0\xcf\x11\xe0": "an old .xls workbook, or one with a password; save it as .xlsx, with none",
    rb"\x1f\x8b|BZh9|\xfd7zXZ|\x28\xb5\x2f\xfd": "compressed; unpack it first",
    rb"\x89PNG|\xff\xd8\xff|....ftyp": "an image; give the data file that lists the images",
    rb"version https://git-lfs": "a Git LFS pointer; run `git lfs pull` to get the data",
    rb"\xff\xfe|\xfe\xff|.?\x00": f"UTF-16, UTF-32 or no text at all; {SAVE_AS_UTF8}",
}


class Rows:
    """The rows of one file, each parsed when it is asked for. Threads may share it."""

    def __init__(self, path: Path, records: Records, options: ReadOptions) -> None:
        self.path = path
        self._records = records
        self._options = options
        self._columns = options.columns

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Row:
        """Parse one row. Raises RowError if this row is bad; the other rows stay readable."""
        index = range(len(self))[index]  # resolves a negative index, and raises IndexError past the end
        where = f"{self.path}, {self._records.location(index)}"
        try:
            record = self._records.read(index)
        except ValueError as error:
            raise RowError(f"{where}: {error}") from None
        row = make_row(record, index, where, self._options)
        if row.images and not row.has_crop and self._box_hint:
            return replace(row, box_hint=self._box_hint)
        return row

    def __iter__(self) -> Iterator[Row]:
        return (self[index] for index in range(len(self)))

    def read_as(self, **changes: Any) -> "Rows":
        """Return the same records, read with some fields of their ReadOptions changed."""
        return Rows(self.path, self._records, replace(self._options, **changes))

    def select(self, indices: Sequence[int]) -> "Rows":
        """Return only the rows at `indices`, numbered from 0."""
        return Rows(self.path, Selection(self._records, indices), self._options)

    def splits(self) -> list[str | None]:
        """Return the split that each row names in its `split` column; empty if there is no such column."""
        names = self._records.names if isinstance(self._records, Columnar) else self.sample_values
        for name in names:
            if self._columns.meaning(name) == "split":
                values = self._column_values(name)
                return [split_named(value) if isinstance(value, str) else None for value in values]
        return []

    @cached_property
    def sample_values(self) -> dict[str, Any]:
        """Each column of the first hundred rows, good or bad, with its first value that is not empty."""
        values: dict[str, Any] = {}
        for index in range(min(_SAMPLED_ROWS, len(self))):
            for name, value in self._record_or_empty(index).items():
                if not values.get(name):
                    values[name] = value
        return values

    @cached_property
    def _box_hint(self) -> str | None:
        """Advice to pass --column, if an ignored column of the first rows plainly holds boxes."""
        values = dict(self.sample_values)
        if isinstance(self._records, Columnar):  # its records leave out the values of ignored columns
            for name in self.ignored_fields():
                if BOX_LIKE_NAME.search(name) and not IMAGE_LIKE_NAME.search(name):
                    values[name] = next(filter(None, self._column_values(name)), None)
        return self._columns.box_hint(values)

    def ignored_fields(self) -> list[str]:
        """Return the names of the columns that are not read, which helps a user to spot a misspelt one."""
        return [name for name in self.sample_values if name and not self._columns.meaning(name)]

    def refuse_without_images(self, always: bool) -> None:
        """Raise UserError for a file in which the caller found no image.

        Args:
            always: If False, raise only if an ignored column seems to hold the images.
        """
        hint = self._columns.image_hint(self.sample_values)
        if hint or always:
            fix = hint or "put each row's image in `images`, or name its column with --column images=NAME"
            raise UserError(f"{self.path}: no row has an image; {fix}")

    def fingerprint(self, blocks: int = HASH_BLOCKS) -> str:
        """Return a hash of the file's content, and of which rows are selected if not all are.

        Of a file above `blocks` MiB, only that much is read.
        """
        if isinstance(self._records, Selection):
            whole_file = Rows(self.path, self._records.whole, self._options)
            description = f"{whole_file.fingerprint(blocks)} {list(self._records.indices)}"
            return hashlib.sha256(description.encode()).hexdigest()
        if self.path.is_file():
            return _hash_file(self.path, blocks)
        files = cast("DatasetRecords", self._records).files  # of a saved or downloaded data set
        hashes = [_hash_file(file, max(MIN_HASH_BLOCKS, blocks // len(files))) for file in files]
        return hashlib.sha256("".join(hashes).encode()).hexdigest()

    def _column_values(self, name: str) -> Iterator[object]:
        """Yield one column's value in every record; None where the record lacks it or is malformed."""
        if isinstance(self._records, Columnar):
            yield from self._records.column(name)
            return
        for index in range(len(self)):
            yield self._record_or_empty(index).get(name)

    def _record_or_empty(self, index: int) -> dict[str, Any]:
        """Return a record's columns; none if it is malformed or is not an object."""
        try:
            record = self._records.read(index)
        except ValueError:
            return {}
        return record if isinstance(record, dict) else {}


def open_rows(
    path: Path,
    box_format: str = "xyxy",
    column: Iterable[str] | None = None,
    box_padding: float = 0,
    dialect: Dialect = STANDARD,
    splits: tuple[str, ...] = TRAINING,
) -> Rows:
    """Index a data file, a saved `datasets` folder or a data set on the hub.

    Args:
        path: The file, folder or hub name. A file's format is detected from its content, not from its name.
        box_format: The value of --box-format.
        column: The `FIELD=NAME` values of --column.
        box_padding: The value of --box-padding.
        dialect: Restrictions that a stored run needs in order to keep its prompts.
        splits: Of a data set on the hub, the first of these that it has is opened.

    Raises:
        UserError: If the file as a whole cannot be used. A bad row raises only when it is read.
    """
    path = Path(path)
    is_image_folder = path.name.lower() in _IMAGE_FOLDER_FILES
    columns = Columns(column or (), dialect.ignored_columns, image_folder=is_image_folder)
    if box_format not in BOX_FORMATS:
        raise UserError(f"--box-format {box_format} is unknown; choose one of {', '.join(BOX_FORMATS)}")
    try:
        records = _open_records(path, columns, splits)
    except OSError as error:
        raise UserError(f"data file {path} cannot be read: {error.strerror or error}") from None
    if len(records) == 0:
        raise UserError(f"data file {path} has no rows")

    folder = path.absolute() if path.is_dir() else path.absolute().parent
    rows = Rows(path, records, ReadOptions(folder, columns, box_format, box_padding, dialect))
    if columns.mapped:
        names = list(rows.sample_values)
        missing = columns.mapped.keys() - {plain_name(name) for name in names}
        if missing:
            raise UserError(f"--column: {path} has no column {min(missing)!r}, only {names[:12]}")
    return rows


def is_saved_dataset(folder: Path) -> bool:
    """Return whether `Dataset.save_to_disk` wrote this folder."""
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def holds_rows(path: Path, column: Iterable[str] | None = None) -> bool:
    """Return whether a file has a column of questions, as one of settings or annotations does not.

    Args:
        path: The file.
        column: The `FIELD=NAME` values of --column.
    """
    try:
        names = open_rows(path, column=column).sample_values
    except OpdvError:
        return False
    return Columns(column or ()).has_question(names)


def _hash_file(path: Path, blocks: int) -> str:
    """Return a hash of the file's size and of up to `blocks` evenly spread blocks of its content."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    stride = max(_HASH_BLOCK_BYTES, math.ceil(size / blocks))
    with path.open("rb") as file:
        for end in range(size, 0, -stride):  # start at the end, to include parquet's footer
            start = max(end - _HASH_BLOCK_BYTES, 0)
            file.seek(start)
            digest.update(file.read(end - start))
    return digest.hexdigest()


def _hf_datasets() -> ModuleType:
    """Import the readers that use `datasets`. That takes seconds, so it is done only when one is needed."""
    from megatron_opdv.data.sources import hf_datasets

    return hf_datasets


def _open_records(path: Path, columns: Columns, splits: tuple[str, ...]) -> Records:
    """Open a hub name, a saved `datasets` folder or a file with the reader for it."""
    if is_hub_name(path):
        offline = not hub_answers(str(path))
        return _hf_datasets().open_hub(str(path), splits, offline)
    if not path.exists():
        raise UserError(f"data file {path} does not exist")
    if is_saved_dataset(path):
        return _hf_datasets().open_saved(path)
    if not path.is_file():
        raise UserError(f"{path} is a pipe or a device; rows are read in any order, so save them to a file")
    return _open_file(path, columns)


def _open_file(path: Path, columns: Columns) -> Records:
    """Open a regular file with the reader that its first bytes call for."""
    with path.open("rb") as stream:
        magic = stream.read(512)
    if magic.startswith(b"PAR1"):
        from megatron_opdv.data.sources.parquet import ParquetRecords  # pyarrow takes a while to import

        return ParquetRecords(path, columns)
    if magic.startswith(b"PK\x03\x04"):  # a zip, as .xlsx is
        from megatron_opdv.data.sources.workbook import WorkbookRecords

        return WorkbookRecords(path, columns)
    if magic.startswith(b"ARROW1"):
        return _hf_datasets().open_arrow(path, is_stream=False)
    if magic.startswith(b"\xff\xff\xff\xff"):  # how each message of an Arrow stream starts
        return _hf_datasets().open_arrow(path, is_stream=True)
    if magic.startswith((b"ustar\0", b"ustar  \0"), _TAR_MAGIC_OFFSET):  # a tar archive
        return _hf_datasets().open_webdataset(path, columns)
    for pattern, description in _REFUSED_FILES.items():
        if re.match(pattern, magic, re.DOTALL):
            raise UserError(f"{path} is {description}")
    return _open_text(TextFile(path), columns)


def _open_text(file: TextFile, columns: Columns) -> Records:
    """Open a text file as JSON or as a table, by how it starts."""
    head = file.head.lstrip(SPACE)
    starts_like_json = re.match(r"(\[\s*)?\{|\[\s*\]", head)
    if not head or starts_like_json:
        return open_json(file)
    table = open_table(file, columns)
    if table is not None:
        return table
    has_json_line = re.search(r'^[ \t]*\{"', head, re.MULTILINE)
    if head.startswith("[") or has_json_line:  # JSON whose first row is bad
        return open_json(file)
    start = head.splitlines()[0][:80]
    raise UserError(
        f"{file.path}, line 1: this is neither JSON, parquet, nor a table whose header has a `problem` "
        f"column; it starts with {start!r}. If the question has a column of another name, "
        "pass --column problem=NAME"
    )
