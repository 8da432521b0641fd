"""Warns before step 1 of a learning-rate schedule that learns little, and of a disk that will fill."""

import logging
import math
import shutil
from pathlib import Path

from megatron_opdv.checkpoint import folders, model_copy
from megatron_opdv.config.settings import Settings
from megatron_opdv.errors import UserError
from megatron_opdv.models.trainable import count_elements
from megatron_opdv.training.planning.plan import Plan

log = logging.getLogger(__name__)


def forecast(plan: Plan) -> None:
    """Log any fault of the learning-rate schedule, and check the disk's free space."""
    warning = schedule_warning(plan.settings)
    if warning:
        log.warning("%s", warning)
    check_disk(plan)


def schedule_warning(settings: Settings) -> str | None:
    """Return a warning if the learning rate is 0 for some of the run, or never reaches --lr."""
    steps = settings.train_iters
    warmup = settings.warmup_steps
    fix = "Lower --lr-warmup-iters or --lr-warmup-fraction, or raise --train-iters."
    if not settings.lr:
        return "--lr is 0, so nothing will be learnt."
    if steps == 1 and warmup and not settings.lr_warmup_init:
        return f"the warm-up gives the only step a learning rate of 0, so nothing will be learnt. {fix}"
    if warmup >= steps:
        return f"the warm-up, {warmup:g} steps, is as long as the run, which so never reaches --lr. {fix}"
    decay_end = settings.lr_decay_iters or steps
    decays_to_zero = not settings.min_lr and settings.lr_decay_style in ("linear", "cosine")
    # One last step at a rate of 0 is not worth a warning.
    if decays_to_zero and decay_end + 1 < steps:
        return f"the learning rate is 0 after step {decay_end}. Raise --lr-decay-iters or --min-lr."
    return None


def check_disk(plan: Plan) -> None:
    """Log how much disk the run's checkpoints will take, and how much is free.

    It also counts the run folder's copy of the frozen weights, except in a dry run.

    Raises:
        UserError: If they do not fit. A dry run only warns, as it may plan for another machine.
    """
    settings = plan.settings
    parameters = count_elements(plan.trainable.tensors())
    checkpoint_bytes = plan.workload.state_bytes * parameters
    checkpoints = _more_checkpoints(settings, plan.start_step, plan.spared_steps)
    needed = checkpoints * checkpoint_bytes
    message = f"checkpoints need {needed / 1e9:.1f} GB more ({checkpoints} of {checkpoint_bytes / 1e9:.1f}), "

    copy_bytes = 0
    if not settings.dry_run:
        copy_bytes = model_copy.bytes_to_copy(settings.save, plan.source, plan.trainable)
    if copy_bytes:
        needed += copy_bytes
        message += f"the copy of the frozen weights {copy_bytes / 1e9:.1f} GB, "
    if settings.keep_best_checkpoint and not plan.start_step:
        needed += 4 * parameters  # step 0 is saved too, as float32 weights alone

    folder = _nearest_existing(settings.save)
    free = shutil.disk_usage(folder).free
    message += f"and {free / 1e9:.1f} GB are free"
    if needed <= free:
        log.info("Disk: %s.", message)
        return
    message += f" in {folder}. Make room, choose another --save, or keep fewer with --keep-checkpoints."
    if not settings.dry_run:
        raise UserError(message)
    log.warning("%s", message)


def _more_checkpoints(settings: Settings, start_step: int, spared_steps: list[int]) -> int:
    """Return the most checkpoints that will be on disk at once, beyond those that are there now.

    Args:
        start_step: The step that the run starts or resumes from.
        spared_steps: Steps whose checkpoints an earlier start chose to keep, so that none is deleted.
    """
    interval = settings.save_interval
    saves = math.ceil(settings.train_iters / interval) - start_step // interval
    keeps_all = settings.keep_checkpoints == 0
    if keeps_all:
        if settings.keep_best_checkpoint and settings.eval_interval:
            # Any validation may be the best so far, and its step is then saved too.
            saves += (settings.train_iters - start_step) // settings.eval_interval
        return saves

    # Step 0's checkpoint is smaller than the others, so deleting it would not make space for one.
    deletable = [step for step in folders.saved_steps(settings.save) if step > 0 and step not in spared_steps]
    # An old checkpoint is deleted only once the new one is whole, so at least one more must always fit.
    peak_on_disk = settings.keep_checkpoints + 1
    more = min(saves, max(1, peak_on_disk - len(deletable)))
    return more + 1 if settings.keep_best_checkpoint else more


def _nearest_existing(path: Path) -> Path:
    """The path itself if it exists, else its nearest parent that does."""
    path = path.absolute()
    while not path.exists():
        path = path.parent
    return path
