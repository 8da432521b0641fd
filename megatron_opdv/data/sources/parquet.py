"""Parquet, with images as paths or as bytes, read one piece at a time.

Parquet can only be read from the start of a row group. A small group is read whole, as one piece. A large
one is copied once to a temporary file, in small pieces that can be read in any order. That file is not
memory-mapped, because every page that is read would then count in the process's memory.

A column's "meaning" is the field of a row that it stands for, or None if it is ignored.
"""

import os
import tempfile
import threading
import weakref
from array import array
from bisect import bisect_right
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import IO, ClassVar, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from cachetools import LRUCache, cachedmethod

from megatron_opdv.data.records.columns import Columns
from megatron_opdv.data.sources import MAX_ROW_BYTES
from megatron_opdv.data.sources.features import decoded, features_of
from megatron_opdv.errors import RunError, UserError

_SMALL_GROUP_ROWS = 10_000
_SMALL_GROUP_BYTES = 256 * 2**20
_PIECE_BYTES = 2**18  # the aim for a piece of a large group
_MIN_ROW_BYTES = 256  # assumed in sizing pieces, as encoded rows can be far smaller than decoded ones
_CACHE_PIECES = 16
_CACHE_BYTES = 2**30


class _RowGroup(NamedTuple):
    """The size of a row group, from the file's metadata."""

    rows: int
    size: int  # in bytes, uncompressed


class _CopiedGroup(NamedTuple):
    """Where the pieces of a large row group lie in the temporary file."""

    first_rows: "array[int]"  # of each piece, within the group
    offsets: "array[int]"  # of each piece, in bytes


def _cache_cost(piece: pa.Table) -> int:
    """Return a piece's bytes, clamped so that the cache holds from one to _CACHE_PIECES pieces."""
    min_cost = _CACHE_BYTES // _CACHE_PIECES
    return min(max(piece.get_total_buffer_size(), min_cost), _CACHE_BYTES)


class ParquetRecords:
    """The rows of one parquet file. Only the columns that have a meaning are read; the others are None."""

    # All files share these, or a data set of a hundred shards would keep a hundred caches.
    _cache: ClassVar[LRUCache[object, pa.Table]] = LRUCache(_CACHE_BYTES, _cache_cost)
    _lock: ClassVar = threading.Lock()

    def __init__(self, path: Path, columns: Columns) -> None:
        """Read the file's metadata. Raises UserError if it is damaged, or has no question's column."""
        self._path = path
        self._stat_at_open = path.stat()
        try:
            self._file = pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
            self.names: list[str] = self._file.schema_arrow.names
            self._features = features_of(self._file.schema_arrow)
            self._groups = self._read_group_sizes()
        except (pa.ArrowException, OSError, ValueError, TypeError) as error:
            raise self._damaged_error(error) from None
        if not columns.has_question(self.names):
            raise UserError(
                f"{path} has no `problem`, `prompt` or `messages` column, only {self.names[:12]}; "
                "name the question's with --column problem=NAME"
            )
        self._used_columns = [name for name in self.names if columns.meaning(name)]
        self._unused_as_none = {name: None for name in self.names if name not in self._used_columns}

        # Each group's first row, then the number of rows.
        self._group_starts = [0, *accumulate(group.rows for group in self._groups)]
        are_counts_sane = all(0 <= group.rows < 2**40 for group in self._groups)
        if not are_counts_sane or len(self) != self._file.metadata.num_rows:
            raise self._damaged_error("its row counts disagree")
        self._copied_groups: dict[int, _CopiedGroup] = {}
        self._cache_key = object()  # not `self`, which the cache would keep open

    def __len__(self) -> int:
        return self._group_starts[-1]

    def location(self, index: int) -> str:
        return f"row {index + 1}"

    def read(self, index: int) -> object:
        """Return one row as a dict. Raises ValueError if that row is bad, and UserError if the file is."""
        group = bisect_right(self._group_starts, index) - 1
        row_in_group = index - self._group_starts[group]
        try:
            with self._lock:
                piece, row_in_piece = self._find_piece(group, row_in_group)
            row = piece.slice(row_in_piece, 1)
            row.validate(full=True)  # raises where a damaged file would crash the process
        except (pa.ArrowException, OSError, ValueError) as error:
            raise self._damaged_error(error) from None
        if not row.num_rows:
            raise self._damaged_error("it has fewer rows than it says")
        if piece.get_total_buffer_size() > MAX_ROW_BYTES and row.nbytes > MAX_ROW_BYTES:
            raise ValueError(f"the row is over {MAX_ROW_BYTES // 2**20} MiB; keep its images in files")
        try:
            record = decoded(row.to_pylist()[0], self._features)
        except (pa.ArrowException, OverflowError) as error:
            raise ValueError(f"a value cannot be read ({error}); store text and numbers only") from None
        return record | self._unused_as_none

    def column(self, name: str) -> list[object]:
        """Return one column's value in every row, reading no other column."""
        try:
            with self._lock:
                self._require_unchanged()
                table = self._file.read([name], use_threads=False)
                values = table.column(name).to_pylist()
            return [decoded(value, self._features.get(name)) for value in values]
        except (pa.ArrowException, OSError, ValueError) as error:
            raise self._damaged_error(error) from None

    def _read_group_sizes(self) -> list[_RowGroup]:
        """Return the rows and uncompressed bytes of each row group, from the file's metadata."""
        groups = []
        for index in range(self._file.num_row_groups):
            metadata = self._file.metadata.row_group(index)
            groups.append(_RowGroup(metadata.num_rows, metadata.total_byte_size))
        return groups

    def _find_piece(self, group: int, row: int) -> tuple[pa.Table, int]:
        """Return the piece that holds this row of the row group, and the row's index in that piece.

        A piece is the part of the file that is decoded and cached at once: a whole small row group, or a
        slice of a large one. A large group is copied to the temporary file when it is first needed.
        """
        rows, size = self._groups[group]
        if rows <= _SMALL_GROUP_ROWS and size <= _SMALL_GROUP_BYTES:
            return self._load_piece(group, piece=None), row
        if group not in self._copied_groups:
            self._copied_groups[group] = self._copy_group(group)
        first_rows = self._copied_groups[group].first_rows
        piece = bisect_right(first_rows, row) - 1
        return self._load_piece(group, piece), row - first_rows[piece]

    @cachedmethod(lambda self: self._cache, key=lambda self, group, piece: (self._cache_key, group, piece))
    def _load_piece(self, group: int, piece: int | None) -> pa.Table:
        """Read one piece of a copied row group; or, if `piece` is None, the whole group from the file."""
        if piece is None:
            self._require_unchanged()
            return self._file.read_row_group(group, self._used_columns, use_threads=False)
        self._scratch_file.seek(self._copied_groups[group].offsets[piece])
        return pa.ipc.open_stream(self._scratch_file).read_all()

    def _copy_group(self, group: int) -> _CopiedGroup:
        """Append a row group to the temporary file, in pieces of about _PIECE_BYTES."""
        self._require_unchanged()
        rows, size = self._groups[group]
        decoded_size = max(size, _MIN_ROW_BYTES * rows, 1)
        piece_rows = max(1, _PIECE_BYTES * rows // decoded_size)

        copy = _CopiedGroup(first_rows=array("Q"), offsets=array("Q"))
        copied_rows = 0
        for batch in self._file.iter_batches(piece_rows, [group], self._used_columns, use_threads=False):
            copy.first_rows.append(copied_rows)
            copy.offsets.append(self._append_piece(batch))
            copied_rows += batch.num_rows
        if copied_rows != rows:
            raise self._damaged_error("it has fewer rows than it says")
        return copy

    def _append_piece(self, batch: pa.RecordBatch) -> int:
        """Write a batch at the end of the temporary file, and return its offset."""
        try:
            offset = self._scratch_file.seek(0, os.SEEK_END)
            with pa.ipc.new_stream(self._scratch_file, batch.schema) as writer:
                writer.write_batch(batch)
        except OSError as error:
            raise RunError(
                f"{self._path}: no space for a working copy in {tempfile.gettempdir()} ({error}); "
                "set TMPDIR to a larger disk, or write the file with smaller row groups"
            ) from None
        return offset

    @cached_property
    def _scratch_file(self) -> IO[bytes]:
        """The temporary file for copies of large row groups, created on first use."""
        file = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as this object)
        weakref.finalize(self, file.close)
        return file

    def _require_unchanged(self) -> None:
        """Raise UserError if the file was overwritten. One that was deleted or replaced stays readable."""
        if not self._path.exists():
            return
        old = self._stat_at_open
        new = self._path.stat()
        is_same_file = new.st_ino == old.st_ino
        is_modified = new.st_size != old.st_size or new.st_mtime_ns != old.st_mtime_ns
        if is_same_file and is_modified:
            raise UserError(f"{self._path} was changed while in use; start again")

    def _damaged_error(self, reason: object) -> UserError:
        """Return the error for a file that cannot be read, with the first line of `reason`."""
        summary = str(reason).strip().partition("\n")[0]
        return UserError(f"{self._path} is damaged or cut short ({summary}); copy or write it again")
