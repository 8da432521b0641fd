"""The rows of all the files that --data-path names, as one sequence.

A "part" is one path with its weight in a mixture. The "source" holds a row out if the data itself says so, by
a `split` column or by a file's name.
"""

import hashlib
import logging
import resource
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, NamedTuple

from megatron_opdv.data.collection.shards import find_files, splits_by_name
from megatron_opdv.data.dialect import STANDARD, Dialect
from megatron_opdv.data.readers import HASH_BLOCKS, MIN_HASH_BLOCKS, Rows, open_rows
from megatron_opdv.data.split_names import HELD_OUT, TRAINING
from megatron_opdv.data.types import Box, Row
from megatron_opdv.errors import UserError

log = logging.getLogger(__name__)


class Part(NamedTuple):
    """One component of a mixture: rows that are shuffled together.

    Attributes:
        name: The path that it was given as, for messages.
        rows: The indices of its rows in the RowSet. They are those of one or more whole files.
        weight: Its share of each step's rows. The weights of a set sum to 1.
    """

    name: str
    rows: range
    weight: float


class RowSet:
    """The rows of several files, numbered on from one file to the next. Threads may share it.

    Attributes:
        name: What messages call the set.
        files: The rows of each file, in order.
        parts: The components of the mixture; a single one if no weights were given.
        found_crops: The crops that --positive-view search has found, by row index. Rows come with theirs.
    """

    def __init__(self, name: str, files: Sequence[Rows], parts: Sequence[Part]) -> None:
        self.name = name
        self.files = files
        self.parts = parts
        self.found_crops: Mapping[int, Box] = {}
        self._file_starts = [0, *accumulate(len(file) for file in files)]  # ends with the number of rows

    def __len__(self) -> int:
        return self._file_starts[-1]

    def __getitem__(self, index: int) -> Row:
        """Parse one row. Raises RowError if this row is bad; the other rows stay readable."""
        index = range(len(self))[index]  # resolves a negative index, and raises IndexError past the end
        file_index = bisect_right(self._file_starts, index) - 1
        row = self.files[file_index][index - self._file_starts[file_index]]
        if index in self.found_crops:
            row = row.with_found_crop(self.found_crops[index])
        if file_index == 0:
            return row  # its index in the file is its index in the set
        return replace(row, index=index)

    def read_as(self, **changes: Any) -> "RowSet":
        """Return the same set, read with some fields of each file's ReadOptions changed."""
        return RowSet(self.name, [file.read_as(**changes) for file in self.files], self.parts)

    def ignored_fields(self) -> list[str]:
        """Return the columns that are not read. Shards are alike, so each part's first file is looked at."""
        names = []
        for part in self.parts:
            names += self._files_of(part)[0].ignored_fields()
        return list(dict.fromkeys(names))

    def refuse_without_images(self, always: bool) -> None:
        """Raise UserError for a set in which the caller found no image.

        Args:
            always: If False, raise only if an ignored column of a part's first file seems to hold the images.
        """
        for part in self.parts:
            self._files_of(part)[0].refuse_without_images(always)

    def held_out_by_source(self) -> dict[str, list[int]]:
        """Return the indices of the rows that the data itself holds out, under "validation" and "test".

        A row's split is in its `split` column. Failing that, its file's name gives it, provided that
        another file is named for training. A split with no row has no key. If every row of a mixture's
        part is marked as held out, the user means to train on that part, so none of it is held out.
        """
        held_out: dict[str, list[int]] = {split: [] for split in HELD_OUT}
        for part in self.parts:
            splits = _row_splits(self._files_of(part))
            if set(splits) <= set(HELD_OUT):
                continue
            for index, split in zip(part.rows, splits, strict=True):
                if split is not None and split in HELD_OUT:
                    held_out[split].append(index)
        return {split: indices for split, indices in held_out.items() if indices}

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the files' content and the mixture's weights; for a single file, that file's hash.

        About HASH_BLOCKS MiB are read in all, divided among the files, so that many files hash quickly.
        """
        blocks = max(MIN_HASH_BLOCKS, HASH_BLOCKS // len(self.files))
        hashes = [file.fingerprint(blocks) for file in self.files]
        if len(hashes) == 1:
            return hashes[0]
        mixture = [(part.rows.stop, f"{part.weight:.9g}") for part in self.parts]
        return hashlib.sha256(repr((hashes, mixture)).encode()).hexdigest()

    def _files_of(self, part: Part) -> Sequence[Rows]:
        """Return the files that hold this part's rows."""
        first = self._file_starts.index(part.rows.start)
        end = self._file_starts.index(part.rows.stop)
        return self.files[first:end]


def open_set(
    paths: Sequence[str | Path],
    box_format: str = "xyxy",
    column: Iterable[str] | None = None,
    box_padding: float = 0,
    *,
    splits: tuple[str, ...] = TRAINING,
    dialect: Dialect = STANDARD,
) -> RowSet:
    """Open the rows for training or for validation.

    Args:
        paths: Files, folders, patterns and hub names; or, as in Megatron, each of those after its
            weight, which a HELD_OUT set refuses.
        box_format: How a row's bounding box is written, such as "xyxy".
        column: The `FIELD=NAME` values of --column, which rename the files' columns.
        box_padding: The share of its size by which each side of a box is grown.
        splits: TRAINING or HELD_OUT. A TRAINING set keeps every row of its files, even those that the
            data holds out: see `RowSet.held_out_by_source`.
        dialect: The parsing rules. A run that an earlier release began resumes under that release's rules.
    """
    weights, names = _parse_weighted_paths([str(path) for path in paths])
    if weights and splits == HELD_OUT:
        raise UserError("--valid-data-path takes no weights, as every held-out row is scored; remove them.")
    paths_by_name = [find_files(Path(name).expanduser(), splits, column) for name in names]
    file_paths = list(chain.from_iterable(paths_by_name))
    _refuse_duplicates(file_paths)
    _raise_open_file_limit(len(file_paths))
    files = [open_rows(path, box_format, column, box_padding, dialect, splits) for path in file_paths]

    set_name = names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
    if not weights:
        if splits == HELD_OUT:
            files = _keep_held_out_rows(files)
        row_count = sum(len(file) for file in files)
        return RowSet(set_name, files, [Part(set_name, range(row_count), weight=1.0)])

    row_counts = {path: len(file) for path, file in zip(file_paths, files, strict=True)}
    parts = []
    start = 0
    for name, weight, part_paths in zip(names, weights, paths_by_name, strict=True):
        stop = start + sum(row_counts[path] for path in part_paths)
        parts.append(Part(name, range(start, stop), weight / sum(weights)))
        start = stop
    return RowSet(set_name, files, parts)


def _parse_weighted_paths(words: Sequence[str]) -> tuple[list[float], list[str]]:
    """Split the words of --data-path into the weights, which are empty if none is given, and the paths.

    It raises UserError unless the words are all paths, or alternate between a weight above 0 and a path.
    """
    numbers = [_parse_weight(word) for word in words]
    if all(number is None for number in numbers):
        return [], list(words)
    given = " ".join(words)
    weights = [number for number in numbers[0::2] if number is not None]
    has_number_for_path = any(number is not None for number in numbers[1::2])
    every_path_has_weight = 2 * len(weights) == len(words)
    if not every_path_has_weight or has_number_for_path:
        raise UserError(f"{given}: give every path a weight or none, as in 0.7 a.jsonl 0.3 b.jsonl")
    if not all(1e-9 <= weight <= 1e15 for weight in weights):
        raise UserError(f"{given}: each weight must be above 0; leave out what is not to be drawn")
    return weights, list(words[1::2])


def _parse_weight(word: str) -> float | None:
    """Return the word as a number, or None if it is not one or is the name of a file that exists."""
    try:
        number = float(word)
    except ValueError:
        return None
    return None if Path(word).exists() else number


def _refuse_duplicates(paths: Sequence[Path]) -> None:
    """Raise UserError if two paths lead to the same file."""
    seen = set()
    for path in paths:
        resolved = path.resolve()
        if resolved in seen:
            raise UserError(f"the data file {path} is named twice; to draw it more often, give it a weight")
        seen.add(resolved)


def _raise_open_file_limit(file_count: int) -> None:
    """Allow this many data files to stay open. Each takes up to two of the usual 1,024 descriptors."""
    if file_count <= 100:  # so few fit under the usual limit
        return
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)  # negative if there is none
    wanted = 2 * file_count + 4096  # with some to spare for the rest of the process
    if hard_limit > 0:
        wanted = min(wanted, hard_limit)
    if 0 <= soft_limit < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard_limit))


def _row_splits(files: Sequence[Rows]) -> list[str | None]:
    """Return the split of each row of these files: that of its `split` column, or else of its file's name."""
    file_splits = splits_by_name([file.path for file in files])
    row_splits: list[str | None] = []
    for file, file_split in zip(files, file_splits, strict=True):
        column_splits = file.splits() or [None] * len(file)
        if file_split in HELD_OUT:  # a file cut from a larger set's training split may still say "train"
            column_splits = [split if split in HELD_OUT else None for split in column_splits]
        row_splits += [split or file_split for split in column_splits]
    return row_splits


def _keep_held_out_rows(files: list[Rows]) -> list[Rows]:
    """Narrow files that mix held-out rows with others to the validation rows, or else to the test rows.

    If all rows are held out, or none is, the files are returned as they are.
    """
    splits = _row_splits(files)
    present = [split for split in HELD_OUT if split in splits]
    if not present or set(splits) <= set(HELD_OUT):
        return files
    wanted = present[0]

    kept = []
    start = 0
    for file in files:
        indices = [index for index in range(len(file)) if splits[start + index] == wanted]
        start += len(file)
        if len(indices) == len(file):
            kept.append(file)
        elif indices:
            kept.append(file.select(indices))
    log.info("%s: taking the %d `%s` rows of %d.", files[0].path, splits.count(wanted), wanted, len(splits))
    return kept
