"""The checkpoints of a run folder as files: which there are, whether they are whole, and which may go."""

from __future__ import annotations

import logging
import re
import shutil
import zlib
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

from megatron_opdv.errors import UserError
from megatron_opdv.migrations.checkpoint import upgrade_manifest
from megatron_opdv.storage import CHECKPOINT, flush, write_whole

log = logging.getLogger(__name__)

TRACKER = "latest_checkpointed_iteration.txt"
MANIFEST = "opdv.json"
BEST = "best"  # a link to one of the checkpoints


class Keeping(NamedTuple):
    """Which checkpoints stay."""

    latest: int = 0  # how many; 0 is all
    spared: Collection[int] = ()
    best: int | None = None


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    updates: int  # steps that were not skipped
    kinds: list[str]  # of student, teacher, exp_avg and exp_avg_sq
    identity: dict[str, Any]  # what a run that resumes from it must share
    files: dict[str, int]  # each one's CRC-32
    left_out: list[int] | None = None  # the bad rows that the run's order was made without
    image_limits: dict[str, Any] | None = None
    lora: dict[str, Any] | None = None  # where the tensors are adapters: their rank, alpha and modules

    @staticmethod
    def read(path: Path) -> Checkpoint:
        try:
            record = upgrade_manifest(CHECKPOINT.read(path / MANIFEST))
            names = [field.name for field in fields(Checkpoint) if field.name != "path"]
            return Checkpoint(path, **{name: record[name] for name in names})
        except (UserError, KeyError) as error:
            if "format version" in str(error):
                raise
            raise _damaged(path, MANIFEST) from None

    def belongs_to(self, run: Path) -> bool:
        return self.path.parent.resolve() == run.resolve()

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """Check this rank's share of the files."""

        def check(name: str) -> None:
            if not (self.path / name).is_file() or checksum(self.path / name) != self.files[name]:
                raise _damaged(self.path, name)

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(check, sorted(self.files)[rank::ranks]))


def latest(folder: Path) -> Checkpoint | None:
    """The checkpoint that a run folder's tracker names, or the one that `folder` itself is."""
    if (folder / MANIFEST).exists():
        return Checkpoint.read(folder)
    named = (folder / TRACKER).read_text(errors="replace").strip() if (folder / TRACKER).is_file() else ""
    step = int(named) if named.isdecimal() else max(saved_steps(folder), default=None)
    return None if step is None else Checkpoint.read(path_of(folder, step))


def require_latest(folder: Path) -> Checkpoint:
    if checkpoint := latest(folder):
        return checkpoint
    raise UserError(f"--load: {folder} holds no checkpoint. Name a run folder, or one of its iter_ folders.")


def path_of(folder: Path, step: int) -> Path:
    return folder / f"iter_{step:07d}"


def partial_path(folder: Path) -> Path:
    return folder / ".checkpoint.partial"


def saved_steps(folder: Path) -> list[int]:
    return sorted(
        int(path.name[5:]) for path in folder.glob("iter_*") if re.fullmatch(r"iter_\d{7,}", path.name)
    )


def checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            value = zlib.crc32(block, value)
    return value


def commit(folder: Path, manifest: dict[str, Any], keeping: Keeping) -> None:
    """Make the partial checkpoint the latest, and only then prune, so that any crash leaves a whole one."""
    partial, step = partial_path(folder), manifest["step"]
    CHECKPOINT.write(partial / MANIFEST, manifest | ({} if "lora" in manifest else {"format_version": 1}))
    for path in [*partial.iterdir(), partial]:
        flush(path)
    _remove(path_of(folder, step))  # left by a run that was taken back to an earlier step
    partial.rename(path_of(folder, step))
    if keeping.best is not None:
        point_at_best(folder, keeping.best)
    if step or not (folder / TRACKER).exists():  # a run that is under way may add its step 0
        write_whole(folder / TRACKER, str(step))
    flush(folder)
    trained = [each for each in saved_steps(folder) if 0 < each <= step and each not in keeping.spared]
    for old in trained[: -keeping.latest] if keeping.latest else []:
        if old != keeping.best and path_of(folder, old).resolve() != (folder / BEST).resolve():
            _remove(path_of(folder, old))


def point_at_best(folder: Path, step: int) -> None:
    link = folder / f".{BEST}.partial"
    try:
        link.unlink(missing_ok=True)
        link.symlink_to(path_of(folder, step).name)
        link.replace(folder / BEST)
    except OSError as error:  # some file systems have no links, which must not end the run
        log.warning("no link %s was made (%s); the best is %s", BEST, error.strerror, path_of(folder, step))


def _remove(path: Path) -> None:
    """Rename first, so that no half-deleted folder looks like a checkpoint."""
    doomed = path.with_name(".checkpoint.removed")
    shutil.rmtree(doomed, ignore_errors=True)
    if path.exists():
        shutil.rmtree(path.rename(doomed))


def _damaged(path: Path, name: str) -> UserError:
    earlier = [step for step in saved_steps(path.parent) if path_of(path.parent, step).name < path.name]
    cure = "No earlier checkpoint is there; restore this one from a copy, or start a new run."
    if earlier:
        step = earlier[-1]
        cure = f"To use {path_of(path.parent, step).name}, write {step} into {path.parent / TRACKER}."
    return UserError(f"the checkpoint {path} is damaged: {name} is missing or has changed. {cure}")
