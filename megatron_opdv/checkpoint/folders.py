"""The checkpoints of a run folder as files: which there are, whether they are whole, and which may go.

A checkpoint's "manifest" is its opdv.json. The "tracker" is the run's file that names the step to resume
from. A checkpoint is "partial" while it is being written, under a hidden name.
"""

from __future__ import annotations

import logging
import re
import shutil
import zlib
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from megatron_opdv.errors import UserError
from megatron_opdv.migrations.checkpoint import upgrade_manifest
from megatron_opdv.storage import CHECKPOINT, NewerFormatError, Record, flush, write_whole

log = logging.getLogger(__name__)

TRACKER = "latest_checkpointed_iteration.txt"  # as in Megatron: it holds the step to resume from
MANIFEST = "opdv.json"
BEST = "best"  # a link to one of the checkpoints

_VERIFY_THREADS = 8
_CHECKSUM_BLOCK_BYTES = 2**22


class Retention(NamedTuple):
    """Which checkpoints stay when a new one is saved. That of step 0 always does."""

    latest: int = 0  # how many of the newest; 0 keeps all
    spared: Collection[int] = ()  # steps that stay, and do not count towards `latest`
    best: int | None = None  # the step with the best held-out score, which gets the link `best`


@dataclass(frozen=True)
class Checkpoint:
    """An `iter_*` folder, as its manifest describes it."""

    path: Path
    step: int
    updates: int  # optimizer updates so far: the steps that were not skipped
    kinds: list[str]  # the sets of tensors that it holds: student, teacher, exp_avg and exp_avg_sq
    identity: Record  # what a run that resumes from it must share; see run/identity.py
    files: dict[str, int]  # each file's CRC-32, by name
    left_out: list[int] | None = None  # the bad rows that were dropped before the rows were shuffled
    image_limits: Record | None = None  # the fields of the `ImageLimits` that it was trained with
    lora: Record | None = None  # if the tensors are adapters: their rank, alpha and modules

    @staticmethod
    def read(path: Path) -> Checkpoint:
        """Read the manifest of the checkpoint folder `path`. No tensor is read.

        Raises:
            UserError: If the manifest is damaged, or is of a later release.
        """
        try:
            manifest = upgrade_manifest(CHECKPOINT.read(path / MANIFEST))
            return Checkpoint(
                path=path,
                step=manifest["step"],
                updates=manifest["updates"],
                kinds=manifest["kinds"],
                identity=manifest["identity"],
                files=manifest["files"],
                left_out=manifest["left_out"],
                image_limits=manifest["image_limits"],
                lora=manifest["lora"],
            )
        except NewerFormatError:
            raise
        except (UserError, KeyError):
            raise _damaged(path, MANIFEST) from None

    @property
    def trained_in_4bit(self) -> bool:
        """Whether its adapters were trained on the weights that --load-in-4bit gives."""
        return bool(self.identity.get("load_in_4bit"))

    def belongs_to(self, run: Path) -> bool:
        """Return whether this checkpoint lies in the run folder `run`."""
        return self.path.parent.resolve() == run.resolve()

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """Compare this rank's share of the files with their checksums, and raise UserError if one differs."""
        names = sorted(self.files)[rank::ranks]
        with ThreadPoolExecutor(_VERIFY_THREADS) as pool:
            list(pool.map(self._verify_file, names))

    def _verify_file(self, name: str) -> None:
        """Raise UserError if the checkpoint's file `name` is missing, or does not match its checksum."""
        file = self.path / name
        if not file.is_file() or checksum(file) != self.files[name]:
            raise _damaged(self.path, name)


def latest(folder: Path) -> Checkpoint | None:
    """Return the checkpoint to go on from, or None if there is none.

    If `folder` is itself a checkpoint, that is the one. In a run folder it is the one that the tracker file
    names, or else the newest.
    """
    if (folder / MANIFEST).exists():
        return Checkpoint.read(folder)
    step = _tracked_step(folder)
    if step is None:
        step = max(saved_steps(folder), default=None)
    if step is None:
        return None
    return Checkpoint.read(path_of(folder, step))


def require_latest(folder: Path) -> Checkpoint:
    """Return `latest(folder)`, and raise UserError if there is no checkpoint."""
    if checkpoint := latest(folder):
        return checkpoint
    raise UserError(f"--load: {folder} holds no checkpoint. Name a run folder, or one of its iter_ folders.")


def path_of(run: Path, step: int) -> Path:
    """Return the folder of a run's checkpoint at `step`, whether or not it exists."""
    return run / f"iter_{step:07d}"


def partial_path(run: Path) -> Path:
    """Return the hidden folder that a checkpoint is written in, until `commit` gives it its name."""
    return run / ".checkpoint.partial"


def saved_steps(run: Path) -> list[int]:
    """Return the steps that have a checkpoint folder in `run`, ascending."""
    steps = []
    for path in run.glob("iter_*"):
        if match := re.fullmatch(r"iter_(\d{7,})", path.name):
            steps.append(int(match[1]))
    return sorted(steps)


def checksum(path: Path) -> int:
    """Return a file's CRC-32."""
    value = 0
    with path.open("rb") as file:
        while block := file.read(_CHECKSUM_BLOCK_BYTES):
            value = zlib.crc32(block, value)
    return value


def commit(run: Path, manifest: Record, retention: Retention) -> None:
    """Make the partial checkpoint the run's latest, and only then delete old ones.

    In this order, a crash at any moment leaves a whole checkpoint.

    Args:
        run: The run folder. Its `partial_path` holds all the tensors.
        manifest: The fields of `Checkpoint`, without `path`.
        retention: Which of the earlier checkpoints stay.
    """
    partial = partial_path(run)
    step = manifest["step"]
    if "lora" not in manifest:
        manifest = manifest | {"format_version": 1}  # the lowest that describes it, so more releases read it
    CHECKPOINT.write(partial / MANIFEST, manifest)
    for path in partial.iterdir():
        flush(path)
    flush(partial)

    _remove(path_of(run, step))  # left by a run that was taken back to an earlier step
    partial.rename(path_of(run, step))
    if retention.best is not None:
        point_at_best(run, retention.best)
    if step or not (run / TRACKER).exists():  # a step 0 saved late must not move the tracker back
        write_whole(run / TRACKER, str(step))
    flush(run)
    _prune(run, step, retention)


def point_at_best(run: Path, step: int) -> None:
    """Atomically point the run's link `best` at the checkpoint of `step`."""
    checkpoint = path_of(run, step)
    link = run / f".{BEST}.partial"
    try:
        link.unlink(missing_ok=True)
        link.symlink_to(checkpoint.name)
        link.replace(run / BEST)
    except OSError as error:  # some file systems have no links, which must not end the run
        log.warning("no link %s was made (%s); the best is %s", BEST, error.strerror, checkpoint)


def _tracked_step(run: Path) -> int | None:
    """Return the step in the tracker file; None if the file is missing or holds no number."""
    tracker = run / TRACKER
    if not tracker.is_file():
        return None
    text = tracker.read_text(errors="replace").strip()
    return int(text) if text.isdecimal() else None


def _prune(run: Path, newest: int, retention: Retention) -> None:
    """Delete the checkpoints up to step `newest` that `retention` does not keep.

    Step 0, the spared steps, the best step and whatever the link `best` points at always stay. Of the steps
    that are neither 0 nor spared, the newest `retention.latest` stay; if that is 0, all do.
    """
    if not retention.latest:
        return
    steps = [step for step in saved_steps(run) if 0 < step <= newest and step not in retention.spared]
    linked = (run / BEST).resolve()
    for step in steps[: -retention.latest]:
        path = path_of(run, step)
        if step != retention.best and path.resolve() != linked:
            _remove(path)


def _remove(path: Path) -> None:
    """Delete a checkpoint if it exists. It is renamed first, so that no half-deleted one looks whole."""
    hidden = path.with_name(".checkpoint.removed")
    shutil.rmtree(hidden, ignore_errors=True)
    if path.exists():
        path.rename(hidden)
        shutil.rmtree(hidden)


def _damaged(path: Path, file_name: str) -> UserError:
    """Return the error for a damaged file of the checkpoint `path`. It offers the checkpoint before."""
    run = path.parent
    earlier = [step for step in saved_steps(run) if path_of(run, step).name < path.name]
    if earlier:
        step = earlier[-1]
        fix = f"To use {path_of(run, step).name}, write {step} into {run / TRACKER}."
    else:
        fix = "No earlier checkpoint is there; restore this one from a copy, or start a new run."
    return UserError(f"the checkpoint {path} is damaged: {file_name} is missing or has changed. {fix}")
