"""The files that a path means: itself, those of a pattern, or one split of a folder."""

import glob
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice, takewhile
from pathlib import Path

from megatron_opdv.data.readers import holds_rows, is_saved_dataset
from megatron_opdv.data.split_names import HELD_OUT, TRAINING, split_named
from megatron_opdv.errors import UserError

log = logging.getLogger(__name__)

MAX_FILES = 10_000
_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv", ".xlsx", ".arrow", ".tar")
_NO_ROWS = re.compile(
    r"dataset_(infos?|dict)\.json|state\.json|cache-\w+\.arrow|make\.json|left_out\.jsonl|[.~].*"
)


def find_files(path: Path, splits: tuple[str, ...], column: Iterable[str] | None = None) -> list[Path]:
    """The data files of a file, folder or pattern, for the side that `splits` is: TRAINING or HELD_OUT.

    A folder that `Dataset.save_to_disk` wrote counts as one file. `column` is the value of --column.
    """
    if path.is_dir():
        files = _in_folder(path, splits, column)
    elif os.path.lexists(path) or not glob.has_magic(str(path)):
        return [path]
    else:
        files = _matching(path, splits)
    _require_few(path, files)
    return files


def splits_by_name(files: list[Path]) -> list[str | None]:
    """The split that each file's name or folder gives. Names count only if one of them says "train"."""
    paths = [Path(os.path.normpath(file.absolute())) for file in files]
    root = Path(os.path.commonpath([path.parent for path in paths]))
    splits = [next(reversed(_splits_in(path, root)), None) for path in paths]
    return splits if "train" in splits else [None] * len(files)


def _require_few(path: Path, files: list[Path]) -> None:
    if len(files) > MAX_FILES:
        raise UserError(
            f"{path} has more than {MAX_FILES:,} data files; join some, or give a narrower pattern"
        )


def _matching(pattern: Path, splits: tuple[str, ...]) -> list[Path]:
    """The files of a pattern. If it matches files of both sides, those of the other side are left out."""
    found = (Path(name) for name in glob.iglob(str(pattern), recursive=True))  # noqa: PTH207
    files = sorted(islice(filter(Path.is_file, found), MAX_FILES + 1))
    if not files:
        raise UserError(f"no data file matches {pattern}")
    _require_few(pattern, files)
    root = Path(*takewhile(lambda part: not glob.has_magic(part), pattern.parts))
    other_side = HELD_OUT if splits == TRAINING else TRAINING
    others = {file for file in files if _split_of(file, root) in other_side}
    if not others or len(others) == len(files):
        return files
    log.warning(
        "%s: leaving out %d file(s) of the %s split, such as %s. To use such a file, rename it.",
        pattern,
        len(others),
        " or ".join(other_side),
        min(others),
    )
    return [file for file in files if file not in others]


def _in_folder(folder: Path, splits: tuple[str, ...], column: Iterable[str] | None) -> list[Path]:
    """The files of the first of `splits` that the folder has, or else those that name no split."""
    by_split: dict[str | None, list[Path]] = defaultdict(list)
    for file in _data_files(folder, column):
        by_split[_split_of(file, folder)].append(file)
    if not by_split:
        raise UserError(f"{folder} holds no data file. To make rows from images, see `opdv data make`")
    files = next((by_split[split] for split in (*splits, None) if split in by_split), None)
    if not files:
        example = min(group[0] for group in by_split.values())
        raise UserError(f"{folder} has no `{splits[0]}` files; name those that you mean, such as {example}")
    if splits == TRAINING and "train" in by_split:
        _refuse_unplaced(by_split[None], files[0], column)
    elif splits == TRAINING and (held_out := [file for split in HELD_OUT for file in by_split[split]]):
        log.warning("%s: leaving out %d held-out file(s), such as %s.", folder, len(held_out), held_out[0])
    if other := next((file for file in files if file.suffix != files[0].suffix), None):
        raise UserError(
            f"{folder} has both {files[0].name} and {other.name}, which may hold the same rows; "
            f"name the files, or give a pattern such as '{files[0].parent}/*{files[0].suffix}'"
        )
    _require_whole(files)
    return files


def _data_files(folder: Path, column: Iterable[str] | None) -> list[Path]:
    """The folder's data files at any depth, sorted. The files of a training run are passed over."""
    files = []
    for parent, folders, names in folder.walk():
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        if is_saved_dataset(parent):
            files.append(parent)
        elif parent != folder and _is_run(parent):
            folders.clear()
        else:
            wanted = [name for name in names if name.lower().endswith(_SUFFIXES)]
            files += [parent / name for name in wanted if not _NO_ROWS.fullmatch(name)]
    # Beside files of rows, a tar is an archive of their images and not a WebDataset shard.
    others = [file for file in files if file.suffix.lower() != ".tar"]
    if others and (len(others) == len(files) or any(holds_rows(file, column) for file in others)):
        return sorted(others)
    return sorted(set(files) - set(others))


def _is_run(folder: Path) -> bool:
    return (folder / "config.json").exists() and (folder / "metrics.jsonl").exists()


def _splits_in(file: Path, root: Path) -> list[str]:
    return [split for part in file.relative_to(root).parts if (split := split_named(part))]


def _split_of(file: Path, root: Path) -> str | None:
    """The split that a file's name gives, or else the nearest of its folders below `root`."""
    named = _splits_in(file, root)
    if not named:
        return None
    if named[-1] == "train" and set(named) != {"train"}:
        raise UserError(
            f"{file} is named as both a training and a held-out file; give the files that you mean by name"
        )
    return named[-1]


def _refuse_unplaced(unnamed: list[Path], training_file: Path, column: Iterable[str] | None) -> None:
    """Rows beside the training files could be meant for either side, so they are not guessed at."""
    if file := next((file for file in unnamed if holds_rows(file, column)), None):
        raise UserError(
            f"{file} holds rows, but its name does not say whether they are for training, as that of "
            f"{training_file} does. Give the files that you mean by name, or put `train`, `validation` "
            "or `test` in its name"
        )
    if unnamed:
        log.warning(
            "leaving out %d file(s) in which no rows were found, such as %s.", len(unnamed), unnamed[0]
        )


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
