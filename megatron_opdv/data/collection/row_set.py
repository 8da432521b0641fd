"""The rows of all the files that --data-path names, numbered through."""

import hashlib
import logging
import math
import resource
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from megatron_opdv.data.collection.shards import find_files, splits_by_name
from megatron_opdv.data.dialect import STANDARD, Dialect
from megatron_opdv.data.readers import HASH_BLOCKS, Rows, open_rows
from megatron_opdv.data.split_names import HELD_OUT, TRAINING
from megatron_opdv.data.types import Row
from megatron_opdv.errors import UserError

log = logging.getLogger(__name__)


class Part(NamedTuple):
    """Rows that are shuffled together, and their share of a step."""

    name: str
    rows: range
    weight: float


class RowSet:
    def __init__(self, name: str, files: Sequence[Rows], parts: Sequence[Part]) -> None:
        self.name, self.files, self.parts = name, files, parts
        self._starts = [0, *accumulate(map(len, files))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Row:
        index = range(len(self))[index]
        file = bisect_right(self._starts, index) - 1
        row = self.files[file][index - self._starts[file]]
        return replace(row, index=index) if file else row

    def read_as(self, **changes: Any) -> "RowSet":
        return RowSet(self.name, [file.read_as(**changes) for file in self.files], self.parts)

    def ignored_fields(self) -> list[str]:
        """Of the first file of each part, as shards are alike."""
        return list(dict.fromkeys(name for file in self._firsts() for name in file.ignored_fields()))

    def refuse_without_images(self, always: bool) -> None:
        for file in self._firsts():
            file.refuse_without_images(always)

    def held_out_by_source(self) -> dict[str, list[int]]:
        """The indices of the rows that the data itself holds out, under "validation" and "test".

        A row's `split` column says so, or else its file's name, beside a file that is named for
        training. A split with no row has no key. A part that would be left with no row was
        given on purpose, and holds none out.
        """
        held_out: dict[str, list[int]] = {split: [] for split in HELD_OUT}
        for part in self.parts:
            first = self._starts.index(part.rows.start)
            last = self._starts.index(part.rows.stop)
            splits = _row_splits(self.files[first:last])
            if set(splits) <= set(HELD_OUT):
                continue
            for index, split in zip(part.rows, splits, strict=True):
                if split is not None and split in HELD_OUT:
                    held_out[split].append(index)
        return {split: indices for split, indices in held_out.items() if indices}

    @cached_property
    def fingerprint(self) -> str:
        """That of the file, if there is one. Many share the blocks that are read, so it stays quick."""
        hashes = [file.fingerprint(max(4, HASH_BLOCKS // len(self.files))) for file in self.files]
        shares = [(part.rows.stop, f"{part.weight:.9g}") for part in self.parts]
        return hashlib.sha256(repr((hashes, shares)).encode()).hexdigest() if hashes[1:] else hashes[0]

    def _firsts(self) -> list[Rows]:
        return [self.files[self._starts.index(part.rows.start)] for part in self.parts]


def open_set(
    paths: Sequence[str | Path],
    box_format: str = "xyxy",
    column: Iterable[str] | None = None,
    box_padding: float = 0,
    *,
    splits: tuple[str, ...] = TRAINING,
    dialect: Dialect = STANDARD,
) -> RowSet:
    """Open the rows for one side, TRAINING or HELD_OUT.

    `paths` are files, folders, patterns and hub names; or, as in Megatron, each of those after its weight.
    A TRAINING set keeps every row of its files: see `RowSet.held_out_by_source`.
    """
    weights, named = weighted([str(path) for path in paths])
    found = [find_files(Path(name).expanduser(), splits, column) for name in named]
    every, seen = [file for files in found for file in files], set()
    for file in every:
        if file.resolve() in seen:
            raise UserError(f"the data file {file} is named twice; to draw it more often, give it a weight")
        seen.add(file.resolve())
    _allow_open_files(len(every))
    files = [open_rows(file, box_format, column, box_padding, dialect, splits) for file in every]
    if splits == HELD_OUT and not weights:
        files = _held_out_side(files)
    starts = [0, *accumulate(map(len, files))]
    name = named[0] + f" and {len(named) - 1} more" * (len(named) > 1)
    parts = [Part(name, range(starts[-1]), 1.0)]
    if weights:
        spans = pairwise(starts[place] for place in [0, *accumulate(map(len, found))])
        parts = [
            Part(each, range(*span), weight / sum(weights))
            for each, span, weight in zip(named, spans, weights, strict=True)
        ]
    return RowSet(name, files, parts)


def _row_splits(files: Sequence[Rows]) -> list[str | None]:
    """Each row's split: that of its `split` column, or else of its file's name."""
    splits: list[str | None] = []
    for file, by_name in zip(files, splits_by_name([file.path for file in files]), strict=True):
        by_column = file.splits() or [None] * len(file)
        if by_name in HELD_OUT:  # a file cut from a larger set's training split may still say "train"
            by_column = [split if split in HELD_OUT else None for split in by_column]
        splits += [split or by_name for split in by_column]
    return splits


def _held_out_side(files: list[Rows]) -> list[Rows]:
    """Of files that hold rows of both sides, the validation rows, or else the test rows."""
    splits = _row_splits(files)
    wanted = next((split for split in HELD_OUT if split in splits), None)
    if wanted is None or set(splits) <= set(HELD_OUT):
        return files
    kept = []
    start = 0
    for file in files:
        indices = [index for index in range(len(file)) if splits[start + index] == wanted]
        start += len(file)
        if indices:
            kept.append(file if len(indices) == len(file) else file.select(indices))
    log.info("%s: taking the %d `%s` rows of %d.", files[0].path, splits.count(wanted), wanted, len(splits))
    return kept


def weighted(words: Sequence[str]) -> tuple[list[float], list[str]]:
    """The weights, if there are any, and the paths."""
    numbers = [_weight(word) for word in words]
    if all(number is None for number in numbers):
        return [], list(words)
    weights = [number for number in numbers[::2] if number is not None]
    if 2 * len(weights) != len(words) or any(number is not None for number in numbers[1::2]):
        raise UserError(f"{' '.join(words)}: give every path a weight or none, as in 0.7 a.jsonl 0.3 b.jsonl")
    if not all(1e-9 <= weight <= 1e15 for weight in weights):
        raise UserError(f"{' '.join(words)}: each weight must be above 0; leave out what is not to be drawn")
    return weights, list(words[1::2])


def _weight(word: str) -> float | None:
    with suppress(ValueError):
        number = float(word)
        return None if Path(word).exists() else number
    return None


def _allow_open_files(count: int) -> None:
    """Each file stays open, with up to two descriptors, and the usual limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if count > 100 and 0 <= soft < (wanted := min(2 * count + 4096, hard if hard > 0 else math.inf)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (int(wanted), hard))
