"""Vision-OPD-6K, the paper's training set: download it and unpack its images."""

import re
import shutil
from pathlib import Path

from megatron_opdv.data.check import check_rows
from megatron_opdv.data.readers import Rows, open_rows
from megatron_opdv.data.sets.archives import unpack
from megatron_opdv.errors import RunError, UserError, first_line

DATASET = "yuanqianhao/Vision-OPD-6K"
_ROWS_FILE = "train.jsonl"
# Each folder holds an archive of its own name, whole or in numbered parts, that unpacks in place.
# A third, original_images, is not used in training.
_IMAGE_FOLDERS = ("images", "teacher_images")


def fetch(folder: Path, source: str = DATASET, *, keep_archives: bool = False) -> Rows:
    """Download, unpack and check the data set. An interrupted call can be repeated.

    Args:
        folder: Where the rows and images go.
        source: A name on the hub, or a folder with a copy of the repository.
        keep_archives: Keep downloaded archives after unpacking. A local copy's are never deleted.

    Returns:
        The data set's rows, all of which are good.
    """
    is_local = Path(source).is_dir()
    repository = Path(source) if is_local else folder / "downloads"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not is_local and not (repository / _ROWS_FILE).exists():
            _download(source, repository, _ROWS_FILE)
        if not (repository / _ROWS_FILE).is_file():
            raise UserError(f"--source: {source} has no {_ROWS_FILE}; give {DATASET} or a copy of it")
        _copy_rows_file(repository, folder)

        for name in _IMAGE_FOLDERS:
            done_marker = folder / name / ".unpacked"
            if done_marker.exists():
                continue
            if not is_local:
                _download(source, repository, f"{name}/{name}.tar.gz*")
            parts = _archive_parts(repository / name, name)
            unpack(parts, folder / name)
            done_marker.touch()
            if not is_local and not keep_archives:
                for part in parts:
                    part.unlink()
    except OSError as error:
        raise RunError(f"cannot prepare {folder}: {error}. Run the command again to go on.") from None
    return _open_checked_rows(folder)


def _copy_rows_file(repository: Path, folder: Path) -> None:
    """Copy the rows into `folder` atomically. Refuses to replace a file that holds other rows."""
    source = repository / _ROWS_FILE
    target = folder / _ROWS_FILE
    if not target.exists():
        partial = folder / f"{_ROWS_FILE}.part"
        shutil.copyfile(source, partial)
        partial.replace(target)
    elif target.read_bytes() != source.read_bytes():
        raise UserError(f"{folder} already has another {_ROWS_FILE}; choose a new folder")


def _open_checked_rows(folder: Path) -> Rows:
    """Open the unpacked data set. Raises UserError if any row is bad."""
    rows = open_rows(folder / _ROWS_FILE)
    faults = check_rows(rows, needs_zoom=True, needs_answer=False)
    if faults:
        raise UserError(
            f"{len(faults):,} of {len(rows):,} rows are bad after unpacking. The first: {faults[0].message}. "
            f"To unpack again, delete {folder}/*/.unpacked and repeat this command."
        )
    return rows


def _archive_parts(folder: Path, name: str) -> list[Path]:
    """Return the numbered parts of `folder/NAME.tar.gz` in order, or else the whole archive."""
    candidates = sorted(folder.glob(f"{name}.tar.gz*"))
    files = [file for file in candidates if re.search(r"\.gz(\.?\d+)?$", file.name)]
    if not files:
        raise UserError(f"{folder} has no {name}.tar.gz; download the data set again")

    parts = []
    numbers = set()
    for file in files:
        number = re.search(r"\d+$", file.name)
        if number:
            parts.append(file)
            numbers.add(int(number[0]))
    # Parts are numbered from 0. A missing last part shows only when the archive is unpacked.
    missing = set(range(len(parts))) - numbers
    if missing:
        raise UserError(f"{folder} lacks part {min(missing):02} of {name}.tar.gz; download it")
    return parts or files  # a joined copy that lies beside the numbered parts is skipped


def _download(name: str, folder: Path, pattern: str) -> None:
    """Download the files that match `pattern` from the hub's data set `name` into `folder`."""
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise UserError(f"--source: {name} is neither a folder nor a hub name such as {DATASET}")
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(name, repo_type="dataset", local_dir=folder, allow_patterns=pattern)
        if not any(folder.glob(pattern)):  # offline, the client succeeds if the folder is not empty
            raise FileNotFoundError(f"no {pattern} arrived")
    except Exception as error:  # the hub client raises many types
        raise UserError(
            f"the hub did not give {name} ({first_line(error)}). Run the command again to go on, "
            "or download the data set elsewhere and pass its folder as --source."
        ) from None
