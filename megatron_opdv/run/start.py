"""Takes a run folder for one job, and decides whether that job starts, resumes or is refused."""

import errno
import fcntl
import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from megatron_opdv.checkpoint import folders, model_copy
from megatron_opdv.checkpoint.folders import Checkpoint
from megatron_opdv.config.settings import Settings
from megatron_opdv.data.dialect import STANDARD, Dialect
from megatron_opdv.errors import UserError
from megatron_opdv.migrations.rows import dialect_of
from megatron_opdv.migrations.run_folder import read_run_config
from megatron_opdv.models.hub import HfModel
from megatron_opdv.run import identity

log = logging.getLogger(__name__)


def lock(folder: Path) -> IO[bytes]:
    """Hold the folder until the file is closed or this process dies."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / ".lock").open("ab")
    except OSError as error:
        raise UserError(
            f"--save: cannot write in {folder} ({error.strerror}). Choose another folder."
        ) from None
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            file.close()
            raise UserError(
                f"--save: another job is running in {folder}. End it, or choose another folder."
            ) from None
        log.warning("%s cannot be locked (%s): take care that no second job uses it", folder, error.strerror)
    return file


def find_start(settings: Settings, current: dict[str, Any]) -> Checkpoint | None:
    """The checkpoint to go on from: the folder's own, else that of --load."""
    folder, metrics, config = settings.save, settings.save / "metrics.jsonl", read_run_config(settings.save)
    checkpoint = folders.latest(folder)
    if checkpoint and checkpoint.path == folder:
        raise UserError(f"--save: {folder} is a checkpoint. Name its run folder, or pass it as --load.")
    if config and _lost_its_checkpoint(folder, config, checkpoint):
        raise UserError(
            f"--save: the run in {folder} has lost its last checkpoint, and starting again would overwrite "
            "its metrics and rollouts. Restore the checkpoint, or choose another folder."
        )
    if checkpoint:
        _require_same(checkpoint.identity, current, folder)
        _refuse_going_back(settings, config, checkpoint)
        return checkpoint
    if metrics.exists() and metrics.stat().st_size:
        if not config:
            raise UserError(f"--save: {folder} holds the metrics of something else. Choose another folder.")
        _require_same(config["identity"], current, folder)
    elif not config and (folder / model_copy.FOLDER).exists():
        raise UserError(f"--save: {folder} has a model/ that a run would overwrite. Choose another folder.")
    if settings.load is None or settings.load.resolve() == folder.resolve():
        return None
    return _loaded(settings, folders.require_latest(settings.load), current)


def require_same_weights(start: Checkpoint, source: HfModel, fingerprint: str) -> None:
    """Refuse another model than the run began with, where its checkpoint's fingerprint cannot tell."""
    run = start.path.parent
    if start.identity["hf_model"] != fingerprint and model_copy.differs_from_copy(run, source, fingerprint):
        raise UserError(
            f"this command does not fit the run in {run}: --hf-model has other weights than the run began "
            "with. Give those, or choose another --save with no --load."
        )


def row_dialect(settings: Settings, data: str) -> Dialect:
    """Return how rows are read: as by the run that this one continues on the same rows, if there is one."""
    start = folders.latest(settings.save)
    if not start and settings.load and not settings.finetune:
        start = folders.latest(settings.load)
    if start and start.identity.get("data_path") == data:
        return dialect_of(start.identity)
    return STANDARD


def spared_steps(settings: Settings) -> list[int]:
    """The checkpoints that an earlier start meant to keep, and that this one would otherwise delete."""
    config, present = read_run_config(settings.save), folders.saved_steps(settings.save)
    before, now = (
        keep or math.inf
        for keep in (config.get("settings", {}).get("keep_checkpoints", 1), settings.keep_checkpoints)
    )
    return [step for step in present if now < before or step in config.get("spared_steps", ())]


def _lost_its_checkpoint(folder: Path, config: dict[str, Any], found: Checkpoint | None) -> bool:
    if (folder / folders.TRACKER).exists():  # it names the step to go on from, and the user may set it
        return False
    steps = len(list(folder.glob("rollouts/step_*.jsonl"))) - (found.step if found else 0)
    interval = config["settings"]["save_interval"]
    return steps > 0 and ((folder / "finished").exists() or (steps > interval and not found))


def _refuse_going_back(settings: Settings, config: dict[str, Any], latest: Checkpoint) -> None:
    load = settings.load
    if load is None or load.resolve().parent != settings.save.resolve() or load.name == latest.path.name:
        return
    if config.get("settings", {}).get("load") != str(load):  # else this is the command that began there
        raise UserError(
            f"--load {load} would be ignored, as the run is at step {latest.step}. To go back to it, choose "
            f"another --save; or write its step into {settings.save / folders.TRACKER}, which gives up "
            "the later steps."
        )


def _loaded(settings: Settings, checkpoint: Checkpoint, current: dict[str, Any]) -> Checkpoint | None:
    if changes := identity.changes(
        checkpoint.identity, current, checkpoint.path.parent, identity.FOR_WEIGHTS
    ):
        raise UserError(f"this command does not fit --load {settings.load}: {'; '.join(changes)}.")
    if settings.has_adapters and not checkpoint.lora:  # an import, whose weights are those of --hf-model
        return None
    if settings.finetune:
        return replace(checkpoint, step=0, updates=0, kinds=["student"], left_out=None)
    if checkpoint.step >= settings.train_iters:
        raise UserError(
            f"--load {settings.load} is at step {checkpoint.step}, so --train-iters {settings.train_iters} "
            "leaves nothing to train. Pass --finetune to start at step 0 with its weights, "
            "or raise --train-iters."
        )
    for change in identity.changes(checkpoint.identity, current, checkpoint.path.parent):
        log.warning("since --load %s, %s", settings.load, change)
    same_rows = checkpoint.identity.get("data_path") == current["data_path"]
    return checkpoint if same_rows else replace(checkpoint, left_out=None)


def _require_same(before: dict[str, Any], now: dict[str, Any], run: Path) -> None:
    if changes := identity.changes(before, now, run):
        raise UserError(
            f"this command does not fit the run in {run}: {'; '.join(changes)}. Undo the change, or choose "
            f"another --save; with --load {run} it goes on from this run's checkpoint."
        )
