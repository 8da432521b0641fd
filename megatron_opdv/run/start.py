"""Takes a run folder for one job, and decides whether that job starts, resumes or is refused.

The run folder is --save. A run's "identity" is what a resume must not change: its fixed flags, and the
fingerprints (hashes) of its model and data. `config` is the folder's config.json. The tracker file
(`folders.TRACKER`) names the step of the checkpoint to go on from. The folder's model/ is the run's own copy
of the "source", the --hf-model that it began with.
"""

import errno
import fcntl
import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import IO

from megatron_opdv.checkpoint import folders, model_copy
from megatron_opdv.checkpoint.folders import Checkpoint
from megatron_opdv.config.settings import Settings
from megatron_opdv.data.dialect import STANDARD, Dialect
from megatron_opdv.errors import UserError
from megatron_opdv.migrations.rows import dialect_of
from megatron_opdv.migrations.run_folder import read_run_config, require_resumable
from megatron_opdv.models.hub import HfModel
from megatron_opdv.run import identity
from megatron_opdv.storage import Record

log = logging.getLogger(__name__)


def lock(folder: Path) -> IO[bytes]:
    """Make the run folder if it is new, and lock it until the returned file is closed or this process dies.

    On a file system that has no locks, it warns and returns the file unlocked.

    Raises:
        UserError: If the folder cannot be written, or another job holds it.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / ".lock").open("ab")
    except OSError as error:
        message = f"--save: cannot write in {folder} ({error.strerror}). Choose another folder."
        raise UserError(message) from None
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            file.close()
            message = f"--save: another job is running in {folder}. End it, or choose another folder."
            raise UserError(message) from None
        log.warning("%s cannot be locked (%s): take care that no second job uses it", folder, error.strerror)
    return file


def find_start(settings: Settings, current: Record) -> Checkpoint | None:
    """Return the checkpoint to go on from: the latest in --save, else that of --load, else None.

    Args:
        settings: The settings of the command at hand.
        current: Its identity; see run/identity.py.

    Raises:
        UserError: If the command does not fit the stored run, or would overwrite something in --save.
    """
    run = settings.save
    config = read_run_config(run)
    checkpoint = folders.latest(run)
    if checkpoint and checkpoint.path == run:
        raise UserError(f"--save: {run} is a checkpoint. Name its run folder, or pass it as --load.")
    if config and _lost_its_checkpoint(run, config, checkpoint):
        raise UserError(
            f"--save: the run in {run} has lost its last checkpoint, and starting again would overwrite "
            "its metrics and rollouts. Restore the checkpoint, or choose another folder."
        )
    if checkpoint:
        _require_same_identity(checkpoint.identity, current, run)
        _refuse_going_back(settings, config, checkpoint)
        return checkpoint

    _refuse_overwriting(run, config, current)
    if settings.load is None or settings.load.resolve() == run.resolve():
        return None
    return _start_from_load(settings, folders.require_latest(settings.load), current)


def require_same_weights(start: Checkpoint, source: HfModel, fingerprint: str) -> None:
    """Raise UserError if `source`, whose fingerprint is given, is not the model that the run began with.

    `find_start` has compared the fingerprints. Where the stored one covers only a part of the weights, this
    compares the source with the run's copy of it too.
    """
    if start.identity["hf_model"] == fingerprint:
        return
    run = start.path.parent
    if model_copy.differs_from_copy(run, source, fingerprint):
        raise UserError(
            f"this command does not fit the run in {run}: --hf-model has other weights than the run began "
            "with. Give those, or choose another --save with no --load."
        )


def continued_identity(settings: Settings, data: str) -> Record | None:
    """Return the stored identity (fixed flags and hashes) of the run that this command continues, or None.

    That is the run in --save, or else the one in --load unless --finetune starts anew from it. It counts only
    if it was trained on the same rows.

    Args:
        settings: The settings of the command at hand.
        data: The fingerprint of its --data-path.
    """
    start = folders.latest(settings.save)
    if not start and settings.load and not settings.finetune:
        start = folders.latest(settings.load)
    if start and start.identity.get("data_path") == data:
        return start.identity
    return None


def row_dialect(settings: Settings, data: str) -> Dialect:
    """Return the `Dialect`, the rules for parsing records, for the data whose fingerprint is `data`.

    A run that an earlier release began goes on under that release's rules, so that its rows do not change.
    Any other run gets today's, STANDARD.
    """
    stored = continued_identity(settings, data)
    return dialect_of(stored) if stored else STANDARD


def with_stored_view(settings: Settings, data: str) -> Settings:
    """Return the settings, with --positive-view `zoom` for `auto` if they resume a run that used `zoom`.

    `zoom` was once the default, under which a row with no box is bad. Such a run must go on skipping those.

    Args:
        settings: The settings of the command at hand.
        data: The fingerprint of its --data-path.
    """
    if settings.positive_view != "auto" or "positive_view" in settings.given:
        return settings
    stored = continued_identity(settings, data)
    metrics = settings.save / "metrics.jsonl"
    # A run that has taken steps but saved no checkpoint has its identity only in config.json.
    if stored is None and metrics.exists() and metrics.stat().st_size:
        stored = read_run_config(settings.save).get("identity")
    if stored and stored.get("positive_view") == "zoom":
        return replace(settings, positive_view="zoom")
    return settings


def spared_steps(settings: Settings) -> list[int]:
    """Return the steps of the checkpoints that are "spared": --keep-checkpoints must never delete them.

    If that flag is lower than in the run's previous launch, all existing checkpoints are spared, as the user
    had asked to keep them. Otherwise those that config.json already lists as spared stay so.
    """
    config = read_run_config(settings.save)
    if not config:
        return []
    saved = folders.saved_steps(settings.save)
    kept_before = config.get("settings", {}).get("keep_checkpoints", 1) or math.inf  # 0 keeps all
    kept_now = settings.keep_checkpoints or math.inf
    if kept_now < kept_before:
        return saved
    return [step for step in saved if step in config["spared_steps"]]


def _lost_its_checkpoint(run: Path, config: Record, latest: Checkpoint | None) -> bool:
    """Return whether the run's rollouts show that it once had a later checkpoint than `latest`.

    Each step leaves a file in rollouts/. Steps beyond the last checkpoint are normal after a crash, so they
    count only if the run had finished, or should have saved once and has no checkpoint at all.
    """
    if (run / folders.TRACKER).exists():  # it names the step to go on from, and the user may set it
        return False
    steps_taken = len(list(run.glob("rollouts/step_*.jsonl")))
    steps_saved = latest.step if latest else 0
    if steps_taken <= steps_saved:
        return False
    if (run / "finished").exists():
        return True
    # A run that has passed its first --save-interval must have saved once.
    return latest is None and steps_taken > config["settings"]["save_interval"]


def _refuse_overwriting(run: Path, config: Record, current: Record) -> None:
    """Raise UserError if `run` has no checkpoint, but holds files that are not from this same run.

    `config` is the folder's config.json, or empty. `current` is this command's identity: its fixed flags, and
    the hashes of its model and data.
    """
    metrics = run / "metrics.jsonl"
    if metrics.exists() and metrics.stat().st_size:
        if not config:
            raise UserError(f"--save: {run} holds the metrics of something else. Choose another folder.")
        _require_same_identity(config["identity"], current, run)
    elif not config and (run / model_copy.FOLDER).exists():
        raise UserError(f"--save: {run} has a model/ that a run would overwrite. Choose another folder.")


def _refuse_going_back(settings: Settings, config: Record, latest: Checkpoint) -> None:
    """Raise UserError if --load names an earlier checkpoint of --save, which a resume would ignore."""
    load = settings.load
    if load is None or load.resolve().parent != settings.save.resolve():
        return
    if load.name == latest.path.name:
        return
    if config.get("settings", {}).get("load") == str(load):  # this is the command that began there
        return
    raise UserError(
        f"--load {load} would be ignored, as the run is at step {latest.step}. To go back to it, choose "
        f"another --save; or write its step into {settings.save / folders.TRACKER}, which gives up "
        "the later steps."
    )


def _start_from_load(settings: Settings, checkpoint: Checkpoint, current: Record) -> Checkpoint | None:
    """Return the checkpoint of --load as a new run should load it, or None if there is nothing to load.

    With --finetune it is reduced to the student's weights at step 0. `current` is this command's identity. A
    UserError is raised if the weights do not fit it, or if no step is left to train.
    """
    loaded_run = checkpoint.path.parent
    changes = identity.changes(checkpoint.identity, current, loaded_run, identity.FOR_WEIGHTS)
    if changes:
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
    for change in identity.changes(checkpoint.identity, current, loaded_run):
        log.warning("since --load %s, %s", settings.load, change)
    if checkpoint.identity.get("data_path") != current["data_path"]:
        return replace(checkpoint, left_out=None)  # its bad rows are those of other data
    return checkpoint


def _require_same_identity(stored: Record, current: Record, run: Path) -> None:
    """Raise UserError if this command's fixed flags, model or data differ from those stored in `run`."""
    require_resumable(stored, run)
    if changes := identity.changes(stored, current, run):
        raise UserError(
            f"this command does not fit the run in {run}: {'; '.join(changes)}. Undo the change, or choose "
            f"another --save; with --load {run} it goes on from this run's checkpoint."
        )
