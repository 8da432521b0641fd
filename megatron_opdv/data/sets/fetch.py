"""Vision-OPD-6K, the paper's training set: download it and unpack its images."""

import re
import shutil
from pathlib import Path

from megatron_opdv.data.check import check_rows
from megatron_opdv.data.readers import Rows, open_rows
from megatron_opdv.data.sets.archives import unpack
from megatron_opdv.errors import RunError, UserError, first_line

DATASET = "yuanqianhao/Vision-OPD-6K"
_ROWS = "train.jsonl"
# Each folder holds an archive of its own name, whole or in numbered parts, that unpacks in place.
# A third, original_images, is not used in training.
_FOLDERS = ("images", "teacher_images")


def fetch(folder: Path, source: str = DATASET, *, keep_archives: bool = False) -> Rows:
    """Download, unpack and check the data set in `folder`. An interrupted call can be repeated.

    `source` is a hub name, or a folder with a copy of the repository, whose archives are never deleted.
    """
    local = Path(source).is_dir()
    origin = Path(source) if local else folder / "downloads"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not local and not (origin / _ROWS).exists():
            _download(source, origin, _ROWS)
        if not (origin / _ROWS).is_file():
            raise UserError(f"--source: {source} has no {_ROWS}; give {DATASET} or a copy of it")
        if not (folder / _ROWS).exists():
            shutil.copyfile(origin / _ROWS, folder / f"{_ROWS}.part")
            (folder / f"{_ROWS}.part").replace(folder / _ROWS)
        elif (folder / _ROWS).read_bytes() != (origin / _ROWS).read_bytes():
            raise UserError(f"{folder} already has another {_ROWS}; choose a new folder")
        for name in _FOLDERS:
            done = folder / name / ".unpacked"
            if done.exists():
                continue
            if not local:
                _download(source, origin, f"{name}/{name}.tar.gz*")
            parts = _parts(origin / name, name)
            unpack(parts, folder / name)
            done.touch()
            if not local and not keep_archives:
                for part in parts:
                    part.unlink()
    except OSError as error:
        raise RunError(f"cannot prepare {folder}: {error}. Run the command again to go on.") from None
    rows = open_rows(folder / _ROWS)
    if faults := check_rows(rows, needs_zoom=True, needs_answer=False):
        raise UserError(
            f"{len(faults):,} of {len(rows):,} rows are bad after unpacking. The first: {faults[0].message}. "
            f"To unpack again, delete {folder}/*/.unpacked and repeat this command."
        )
    return rows


def _parts(folder: Path, name: str) -> list[Path]:
    parts = sorted(p for p in folder.glob(f"{name}.tar.gz*") if re.search(r"\.gz(\.?\d+)?$", p.name))
    if not parts:
        raise UserError(f"{folder} has no {name}.tar.gz; download the data set again")
    numbers = [int(found[0]) for part in parts if (found := re.search(r"\d+$", part.name))]
    if missing := sorted(set(range(len(numbers))) - set(numbers)):
        raise UserError(f"{folder} lacks part {missing[0]:02} of {name}.tar.gz; download it")
    return parts[-len(numbers) :]  # skips a joined copy that lies beside the numbered parts


def _download(name: str, folder: Path, pattern: str) -> None:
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
