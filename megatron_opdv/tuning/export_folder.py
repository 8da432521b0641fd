"""Keeps a tuning's `hf/` at its last checkpoint, and never loses a file that the user put there.

An "own" file is one of the user's. "Our card" is the README.md that an export writes.
"""

import hashlib
import logging
import os
import shutil
from collections.abc import Callable
from itertools import count
from pathlib import Path

from megatron_opdv.checkpoint import folders
from megatron_opdv.inference import model_card
from megatron_opdv.storage import write_whole

log = logging.getLogger(__name__)

FOLDER = "hf"

_NEW = ".hf.new"
_MARK = ".exported"  # holds a hash of the manifest of the checkpoint that is in hf/
_WEIGHT_FILES = "model*.safetensors*"


def refresh_export(run: Path, export: Callable[[Path, Path], object]) -> Path:
    """Export the run's last checkpoint to `hf/`, unless it is there already, and return that folder.

    An earlier `hf/` is moved aside whole, and the user's own files in it are copied to the new one.

    Args:
        export: Writes a run's model into a new folder.
    """
    folder = run / FOLDER
    manifest = folders.require_latest(run).path / folders.MANIFEST
    digest = hashlib.sha256(manifest.read_bytes()).hexdigest()
    mark = run / _MARK
    if (folder / "config.json").is_file() and mark.is_file() and mark.read_text() == digest:
        return folder

    new = run / _NEW
    shutil.rmtree(new, ignore_errors=True)
    export(run, new)
    if folder.is_dir():
        _copy_own_files(folder, new)
    if os.path.lexists(folder):
        candidates = (run / f"{FOLDER}.earlier_{number}" for number in count(1))
        earlier = next(path for path in candidates if not os.path.lexists(path))
        folder.rename(earlier)
        log.info("The earlier export is now %s.", earlier)
    new.rename(folder)
    write_whole(mark, digest)
    return folder


def _copy_own_files(earlier: Path, new: Path) -> None:
    """Copy what the new export lacks, but for weights. A README.md that is not our card wins over ours."""
    for path in earlier.iterdir():
        target = new / path.name
        if _is_own_readme(path):
            target.unlink(missing_ok=True)
        if target.exists() or path.match(_WEIGHT_FILES):
            continue
        if path.is_dir() and not path.is_symlink():
            shutil.copytree(path, target, symlinks=True)
        else:
            shutil.copy2(path, target, follow_symlinks=False)


def _is_own_readme(path: Path) -> bool:
    """Whether this is a README.md that the user wrote: one without the signature of our model card."""
    if path.name != model_card.FILE or not path.is_file():
        return False
    return model_card.SIGNATURE.encode() not in path.read_bytes()
