"""Takes a run folder for one job, and decides whether that job starts, resumes or is refused."""

from __future__ import annotations

import errno
import fcntl
import logging
from pathlib import Path
from typing import IO, Any

from megatron_opdv.config import Settings, flag
from megatron_opdv.errors import UserError
from megatron_opdv.formats import read_record
from megatron_opdv.training import checkpoints, model_copy
from megatron_opdv.training.checkpoints import Checkpoint

log = logging.getLogger(__name__)

# With any of these changed, a run would not be the same run. The first two are compared by content.
_IDENTITY = (
    "hf_model",
    "data_path",
    "method",
    "vision_encoder",
    "positive_view",
    "negative_view",
    "reward",
    "distill_top_k",
    "jsd_alpha",
    "loss_aggregation",
    "box_format",
    "seed",
    "global_batch_size",
)
_FOR_WEIGHTS = ("hf_model", "vision_encoder")  # what --load into a new folder must still share


def identity(settings: Settings, model_fingerprint: str | None, data_fingerprint: str) -> dict[str, Any]:
    values = {name: getattr(settings, name) for name in _IDENTITY}
    return values | {
        "hf_model": model_fingerprint,
        "data_path": data_fingerprint,
        "bf16": settings.layout.bf16,
    }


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
    folder, metrics = settings.save, settings.save / "metrics.jsonl"
    config = read_record(folder / "config.json") if (folder / "config.json").exists() else None
    if checkpoint := checkpoints.latest(folder):
        if checkpoint.path == folder:
            raise UserError(f"--save: {folder} is a checkpoint. Name its run folder, or pass it as --load.")
        _require_same(checkpoint.identity, current, _IDENTITY, f"the run in {folder}")
        return checkpoint
    if metrics.exists() and metrics.stat().st_size:
        if config is None:
            raise UserError(f"--save: {folder} holds the metrics of something else. Choose another folder.")
        _require_same(config["identity"], current, _IDENTITY, f"the run in {folder}")
    elif config is None and (folder / model_copy.FOLDER).exists():
        raise UserError(f"--save: {folder} has a model/ that a run would overwrite. Choose another folder.")
    if settings.load is None or settings.load.resolve() == folder.resolve():
        return None
    checkpoint = checkpoints.require_latest(settings.load)
    _require_same(checkpoint.identity, current, _FOR_WEIGHTS, f"--load {settings.load}")
    for name in _changed(checkpoint.identity, current, _IDENTITY):
        log.warning("%s is not that of --load %s", flag(name), settings.load)
    return checkpoint


def _changed(before: dict[str, Any], now: dict[str, Any], names: tuple[str, ...]) -> list[str]:
    return [name for name in names if name in before and now[name] is not None and before[name] != now[name]]


def _require_same(before: dict[str, Any], now: dict[str, Any], names: tuple[str, ...], what: str) -> None:
    changes = [
        f"{flag(name)} has other content"
        if name in _IDENTITY[:2]
        else f"{flag(name)} was {before[name]} and is {now[name]}"
        for name in _changed(before, now, names)
    ]
    if changes:
        raise UserError(
            f"this command does not fit {what}: {'; '.join(changes)}. Undo the change, or start a new run "
            "with another --save."
        )
