"""The files that a path means: itself, those of a pattern, or one split of a folder."""

import glob
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import islice, takewhile
from pathlib import Path

from megatron_opdv.data.readers import holds_rows, is_saved_dataset
from megatron_opdv.data.split_names import HELD_OUT, TRAINING, split_named
from megatron_opdv.errors import UserError

log = logging.getLogger(__name__)

MAX_FILES = 10_000
_DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv", ".xlsx", ".arrow", ".tar")
# Files with such a suffix that hold no rows: those of `datasets` and `opdv data make`, and hidden ones.
_NOT_DATA = re.compile(
    r"dataset_(infos?|dict)\.json|state\.json|cache-\w+\.arrow|make\.json|left_out\.jsonl|[.~].*"
)
_SHARD_NAME = re.compile(r"(?P<stem>.*)-\d+-of-(?P<total>\d+)")  # as in train-00002-of-00008


def find_files(path: Path, splits: tuple[str, ...], column: Iterable[str] | None = None) -> list[Path]:
    """Return the data files that one path of --data-path or --valid-data-path stands for, sorted.

    Args:
        path: A file, folder, pattern or hub name. A folder that `Dataset.save_to_disk` wrote counts as
            one file.
        splits: TRAINING or HELD_OUT: which of a folder's or pattern's files are wanted.
        column: The `FIELD=NAME` values of --column.
    """
    if path.is_dir():
        files = _files_in_folder(path, splits, column)
        _refuse_too_many(path, files)
        return files
    if os.path.lexists(path) or not glob.has_magic(str(path)):
        return [path]
    return _files_matching(path, splits)


def splits_by_name(files: list[Path]) -> list[str | None]:
    """Return the split ("train", "validation", "test" or None) that each file's or its folder's name gives.

    Names count only if some file is named for training. Otherwise every file gets None.
    """
    paths = [Path(os.path.normpath(file.absolute())) for file in files]
    root = Path(os.path.commonpath([path.parent for path in paths]))
    splits = []
    for path in paths:
        named = _splits_in_path(path, root)
        splits.append(named[-1] if named else None)
    if "train" not in splits:
        return [None] * len(files)
    return splits


def _refuse_too_many(path: Path, files: list[Path]) -> None:
    """Raise UserError if `path` stands for more than MAX_FILES files."""
    if len(files) > MAX_FILES:
        raise UserError(
            f"{path} has more than {MAX_FILES:,} data files; join some, or give a narrower pattern"
        )


def _files_matching(pattern: Path, splits: tuple[str, ...]) -> list[Path]:
    """Return the files of a pattern. Those named for the other splits are left out, unless all are."""
    matches = (Path(name) for name in glob.iglob(str(pattern), recursive=True))  # noqa: PTH207
    matching_files = (path for path in matches if path.is_file())
    files = sorted(islice(matching_files, MAX_FILES + 1))
    if not files:
        raise UserError(f"no data file matches {pattern}")
    _refuse_too_many(pattern, files)

    literal_parts = takewhile(lambda part: not glob.has_magic(part), pattern.parts)
    root = Path(*literal_parts)
    other_splits = HELD_OUT if splits == TRAINING else TRAINING
    unwanted = {file for file in files if _split_of(file, root) in other_splits}
    if not unwanted or len(unwanted) == len(files):
        return files
    log.warning(
        "%s: leaving out %d file(s) of the %s split, such as %s. To use such a file, rename it.",
        pattern,
        len(unwanted),
        " or ".join(other_splits),
        min(unwanted),
    )
    return [file for file in files if file not in unwanted]


def _files_in_folder(folder: Path, splits: tuple[str, ...], column: Iterable[str] | None) -> list[Path]:
    """Return the folder's data files of the first of `splits` that it has, or else those named for none.

    Raises:
        UserError: If there are no such files, their formats differ, or a numbered shard is missing.
    """
    by_split: dict[str | None, list[Path]] = defaultdict(list)
    for file in _list_data_files(folder, column):
        by_split[_split_of(file, folder)].append(file)
    if not by_split:
        raise UserError(f"{folder} holds no data file. To make rows from images, see `opdv data make`")
    usable = [split for split in (*splits, None) if split in by_split]
    if not usable:
        example = min(group[0] for group in by_split.values())
        raise UserError(f"{folder} has no `{splits[0]}` files; name those that you mean, such as {example}")
    files = by_split[usable[0]]

    if splits == TRAINING and "train" in by_split:
        _refuse_rows_without_split(by_split[None], files[0], column)
    elif splits == TRAINING:
        held_out = by_split["validation"] + by_split["test"]
        if held_out:
            log.warning(
                "%s: leaving out %d held-out file(s), such as %s.", folder, len(held_out), held_out[0]
            )
    _require_one_format(folder, files)
    _require_all_shards(files)
    return files


def _list_data_files(folder: Path, column: Iterable[str] | None) -> list[Path]:
    """Return the folder's data files at any depth, sorted. Hidden folders and training runs are skipped."""
    files = []
    for parent, subfolders, names in folder.walk():
        subfolders[:] = [name for name in subfolders if not name.startswith((".", "__MACOSX"))]
        if is_saved_dataset(parent):
            files.append(parent)
        elif parent != folder and _is_run_folder(parent):
            subfolders.clear()
        else:
            files += [parent / name for name in names if _is_data_file_name(name)]

    archives = [file for file in files if file.suffix.lower() == ".tar"]
    others = [file for file in files if file.suffix.lower() != ".tar"]
    # Beside files of rows, a tar is an archive of their images and not a WebDataset shard.
    if not archives or any(holds_rows(file, column) for file in others):
        return sorted(others)
    return sorted(archives)


def _is_data_file_name(name: str) -> bool:
    """Return whether a name has a data file's suffix, and is not one of those known to hold no rows."""
    return name.lower().endswith(_DATA_SUFFIXES) and not _NOT_DATA.fullmatch(name)


def _is_run_folder(folder: Path) -> bool:
    """Return whether a folder is the --save of a training run, whose JSON files are no data."""
    return (folder / "config.json").exists() and (folder / "metrics.jsonl").exists()


def _splits_in_path(file: Path, root: Path) -> list[str]:
    """Return the splits that the file's folders below `root` and its own name give, the outermost first."""
    splits = [split_named(part) for part in file.relative_to(root).parts]
    return [split for split in splits if split]


def _split_of(file: Path, root: Path) -> str | None:
    """Return the split that a file's name gives, or else the nearest of its folders below `root`.

    Raises:
        UserError: If that is "train", but a folder further out is named for a held-out split.
    """
    named = _splits_in_path(file, root)
    if not named:
        return None
    if named[-1] == "train" and set(named) != {"train"}:
        raise UserError(
            f"{file} is named as both a training and a held-out file; give the files that you mean by name"
        )
    return named[-1]


def _refuse_rows_without_split(
    unnamed: list[Path], training_file: Path, column: Iterable[str] | None
) -> None:
    """Raise UserError if a file that names no split holds rows, beside one that is named for training.

    Such rows could be meant for training or for validation, so neither is guessed.
    """
    for file in unnamed:
        if holds_rows(file, column):
            raise UserError(
                f"{file} holds rows, but its name does not say whether they are for training, as that of "
                f"{training_file} does. Give the files that you mean by name, or put `train`, `validation` "
                "or `test` in its name"
            )
    if unnamed:
        log.warning(
            "leaving out %d file(s) in which no rows were found, such as %s.", len(unnamed), unnamed[0]
        )


def _require_one_format(folder: Path, files: list[Path]) -> None:
    """Raise UserError if the files have different suffixes, as copies of the same rows often do."""
    first = files[0]
    for file in files:
        if file.suffix != first.suffix:
            raise UserError(
                f"{folder} has both {first.name} and {file.name}, which may hold the same rows; "
                f"name the files, or give a pattern such as '{first.parent}/*{first.suffix}'"
            )


def _require_all_shards(files: list[Path]) -> None:
    """Raise UserError if a numbered series of shards is incomplete, as after a download that broke off."""
    counts: Counter[tuple[Path, int]] = Counter()  # by each series' pattern and stated number of shards
    for file in files:
        shard = _SHARD_NAME.match(file.name)
        if shard:
            pattern = file.with_name(f"{shard['stem']}-*")
            counts[pattern, int(shard["total"])] += 1
    for (pattern, total), count in counts.items():
        if count < total:
            raise UserError(
                f"only {count} of {total} shards are there; download the rest, or give '{pattern}'"
            )
