"""Parquet, with images as paths or as bytes, read one piece at a time."""

import tempfile
import threading
import weakref
from array import array
from bisect import bisect_right
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import IO, ClassVar

import pyarrow as pa
import pyarrow.parquet as pq
from cachetools import LRUCache, cachedmethod

from megatron_opdv.data.records.columns import NAMES, Columns
from megatron_opdv.data.sources import MAX_ROW_BYTES
from megatron_opdv.data.sources.features import decoded, features_of
from megatron_opdv.errors import RunError, UserError

# Parquet can only be read from the start of a row group. A small group is read whole, as one piece. A large
# one is copied once to a temporary file, in small pieces that can be read in any order. It is not
# memory-mapped, because every page that is read would then count in the process's memory.
_SMALL_ROWS, _SMALL_BYTES = 10_000, 256 * 2**20
_PIECE_BYTES = 2**18
_CACHE_PIECES, _CACHE_BYTES = 16, 2**30


def _cache_cost(piece: pa.Table) -> int:
    """Its bytes, clamped so that the cache holds at least one piece and at most _CACHE_PIECES."""
    return min(max(piece.get_total_buffer_size(), _CACHE_BYTES // _CACHE_PIECES), _CACHE_BYTES)


class ParquetRecords:
    # All files share these, or a data set of a hundred shards would keep a hundred caches.
    _cache: ClassVar[LRUCache[object, pa.Table]] = LRUCache(_CACHE_BYTES, _cache_cost)
    _lock: ClassVar = threading.Lock()

    def __init__(self, path: Path, columns: Columns) -> None:
        self._path, self._stamp = path, path.stat()
        try:
            self._file = pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
            names = self._file.schema_arrow.names
            self._features = features_of(self._file.schema_arrow)
            groups = map(self._file.metadata.row_group, range(self._file.num_row_groups))
            self._groups = [(group.num_rows, group.total_byte_size) for group in groups]
        except (pa.ArrowException, OSError, ValueError, TypeError) as error:
            raise self._damaged(error) from None
        self.names = names
        self._columns = [name for name in names if columns.meaning(name)]
        if not any(columns.meaning(name) in NAMES["problem"] for name in names):
            raise UserError(
                f"{path} has no `problem`, `prompt` or `messages` column, only {names[:12]}; "
                "name the question's with --column problem=NAME"
            )
        self._unread = dict.fromkeys(name for name in names if name not in self._columns)
        self._starts = [0, *accumulate(rows for rows, _ in self._groups)]
        if (
            not all(0 <= rows < 2**40 for rows, _ in self._groups)
            or len(self) != self._file.metadata.num_rows
        ):
            raise self._damaged("its row counts disagree")
        self._copies: dict[int, tuple[array[int], array[int]]] = {}  # each piece's first row and offset
        self._key = object()  # not `self`, which the cache would keep open

    def __len__(self) -> int:
        return self._starts[-1]

    def place(self, index: int) -> str:
        return f"row {index + 1}"

    def read(self, index: int) -> object:
        group = bisect_right(self._starts, index) - 1
        try:
            with self._lock:
                table, offset = self._find(group, index - self._starts[group])
            row = table.slice(offset, 1)
            row.validate(full=True)
        except (pa.ArrowException, OSError, ValueError) as error:
            raise self._damaged(error) from None
        if not row.num_rows:
            raise self._damaged("it has fewer rows than it says")
        if table.get_total_buffer_size() > MAX_ROW_BYTES and row.nbytes > MAX_ROW_BYTES:
            raise ValueError(f"the row is over {MAX_ROW_BYTES // 2**20} MiB; keep its images in files")
        try:
            return decoded(row.to_pylist()[0], self._features) | self._unread
        except (pa.ArrowException, OverflowError) as error:
            raise ValueError(f"a value cannot be read ({error}); store text and numbers only") from None

    def column(self, name: str) -> list[object]:
        try:
            with self._lock:
                self._require_unchanged()
                values = self._file.read([name], use_threads=False).column(name).to_pylist()
            return [decoded(value, self._features.get(name)) for value in values]
        except (pa.ArrowException, OSError, ValueError) as error:
            raise self._damaged(error) from None

    def _find(self, group: int, row: int) -> tuple[pa.Table, int]:
        """The piece that holds this row of the group, and the row's index in that piece."""
        rows, size = self._groups[group]
        if rows <= _SMALL_ROWS and size <= _SMALL_BYTES:
            return self._load(group, None), row
        if group not in self._copies:
            self._copies[group] = self._copy(group, max(1, _PIECE_BYTES * rows // max(size, 256 * rows, 1)))
        firsts = self._copies[group][0]
        piece = bisect_right(firsts, row) - 1
        return self._load(group, piece), row - firsts[piece]

    @cachedmethod(lambda self: self._cache, key=lambda self, *piece: (self._key, *piece))
    def _load(self, group: int, piece: int | None) -> pa.Table:
        if piece is None:
            self._require_unchanged()
            return self._file.read_row_group(group, self._columns, use_threads=False)
        self._scratch.seek(self._copies[group][1][piece])
        return pa.ipc.open_stream(self._scratch).read_all()

    def _copy(self, group: int, piece_rows: int) -> tuple["array[int]", "array[int]"]:
        self._require_unchanged()
        firsts, offsets, row = array("Q"), array("Q"), 0
        for batch in self._file.iter_batches(piece_rows, [group], self._columns, use_threads=False):
            try:
                firsts.append(row)
                offsets.append(self._scratch.seek(0, 2))
                with pa.ipc.new_stream(self._scratch, batch.schema) as writer:
                    writer.write_batch(batch)
            except OSError as error:
                raise RunError(
                    f"{self._path}: no room for a working copy in {tempfile.gettempdir()} ({error}); "
                    "set TMPDIR to a larger disk, or write the file with smaller row groups"
                ) from None
            row += batch.num_rows
        if row != self._groups[group][0]:
            raise self._damaged("it has fewer rows than it says")
        return firsts, offsets

    @cached_property
    def _scratch(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as this object)
        weakref.finalize(self, file.close)
        return file

    def _require_unchanged(self) -> None:
        # An open file stays readable after it is deleted or replaced, but not after it is overwritten.
        old, new = self._stamp, self._path.stat() if self._path.exists() else self._stamp
        if new.st_ino == old.st_ino and (new.st_size, new.st_mtime_ns) != (old.st_size, old.st_mtime_ns):
            raise UserError(f"{self._path} was changed while in use; start again")

    def _damaged(self, reason: object) -> UserError:
        reason = str(reason).strip().partition("\n")[0]
        return UserError(f"{self._path} is damaged or cut short ({reason}); copy or write it again")
