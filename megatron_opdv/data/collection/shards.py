"""The files that a path means: itself, those of a pattern, or one split of a folder."""

import glob
import os
import re
from itertools import islice
from pathlib import Path

from megatron_opdv.errors import UserError

MAX_FILES = 10_000
TRAINING, HELD_OUT = ("train",), ("validation", "test")
_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv", ".xlsx", ".arrow")
_NO_ROWS = re.compile(r"dataset_(infos?|dict)\.json|state\.json|make\.json|left_out\.jsonl|[.~].*")
_SPLITS = {"train": "train(ing)?", "validation": "val(id(ation)?)?|dev", "test": "test(ing)?|eval|held.?out"}


def find_files(path: Path, splits: tuple[str, ...]) -> list[Path]:
    """In a folder whose files name their splits, those of the first of `splits` that it has."""
    if path.is_dir():
        files = _one_split(path, splits)
    elif os.path.lexists(path) or not glob.has_magic(str(path)):
        return [path]
    else:
        found = (Path(name) for name in glob.iglob(str(path), recursive=True))  # noqa: PTH207
        if not (files := sorted(islice(filter(Path.is_file, found), MAX_FILES + 1))):
            raise UserError(f"no data file matches {path}")
    if len(files) > MAX_FILES:
        raise UserError(
            f"{path} has more than {MAX_FILES:,} data files; join some, or give a narrower pattern"
        )
    return files


def _one_split(folder: Path, splits: tuple[str, ...]) -> list[Path]:
    by_split: dict[str | None, list[Path]] = {}
    for parent, folders, names in folder.walk():
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        for name in names:
            if name.lower().endswith(_SUFFIXES) and not _NO_ROWS.fullmatch(name):
                by_split.setdefault(_split_of((parent / name).relative_to(folder)), []).append(parent / name)
    if not by_split:
        raise UserError(f"{folder} holds no data file. To make rows from images, see `opdv data make`")
    files = sorted(next((by_split[split] for split in (*splits, None) if split in by_split), []))
    if not files:
        example = min(min(each) for each in by_split.values())
        raise UserError(f"{folder} has no `{splits[0]}` files; name those that you mean, such as {example}")
    if other := next((file for file in files if file.suffix != files[0].suffix), None):
        raise UserError(
            f"{folder} has both {files[0].name} and {other.name}, which may hold the same rows; "
            f"name the files, or give a pattern such as '{files[0].parent}/*{files[0].suffix}'"
        )
    _require_whole(files)
    return files


def _split_of(path: Path) -> str | None:
    """The file's own name decides before its folders' do."""
    for part in reversed(path.parts):
        for split, words in _SPLITS.items():
            if re.search(rf"(?<![a-z])({words})(?![a-z])", part.lower()):
                return split
    return None


def _require_whole(files: list[Path]) -> None:
    """A download that broke off leaves some of "train-00002-of-00008" out."""
    counts: dict[tuple[str, int], int] = {}
    for file in files:
        if shard := re.match(r"(.*)-\d+-of-(\d+)", file.name):
            key = str(file.with_name(f"{shard[1]}-*")), int(shard[2])
            counts[key] = counts.get(key, 0) + 1
    for (pattern, wanted), count in counts.items():
        if count < wanted:
            raise UserError(
                f"only {count} of {wanted} shards are there; download the rest, or give '{pattern}'"
            )
