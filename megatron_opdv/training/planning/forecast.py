"""What can be said before step 1 of a schedule that learns little, and of a disk that will fill."""

import logging
import math
import shutil

from megatron_opdv.checkpoint import folders, model_copy
from megatron_opdv.config.settings import Settings
from megatron_opdv.errors import UserError
from megatron_opdv.models.trainable import count
from megatron_opdv.training.planning.plan import Plan

log = logging.getLogger(__name__)


def forecast(plan: Plan) -> None:
    if warning := schedule_warning(plan.settings):
        log.warning("%s", warning)
    check_disk(plan)


def schedule_warning(settings: Settings) -> str | None:
    steps, warmup = settings.train_iters, settings.warmup_steps
    cure = "Lower --lr-warmup-iters or --lr-warmup-fraction, or raise --train-iters."
    if not settings.lr:
        return "--lr is 0, so nothing will be learnt."
    if steps == 1 and warmup and not settings.lr_warmup_init:
        return f"the warm-up gives the only step a learning rate of 0, so nothing will be learnt. {cure}"
    if warmup >= steps:
        return f"the warm-up, {warmup:g} steps, is as long as the run, which so never reaches --lr. {cure}"
    ends = settings.lr_decay_iters or steps
    if ends + 1 < steps and not settings.min_lr and settings.lr_decay_style in ("linear", "cosine"):
        return f"the learning rate is 0 after step {ends}. Raise --lr-decay-iters or --min-lr."
    return None


def check_disk(plan: Plan) -> None:
    """An old checkpoint goes only once the new one is whole, so there must be room for one more."""
    settings, done = plan.settings, plan.done
    each = plan.state_bytes * count(plan.trainable.tensors())
    saves = math.ceil(settings.train_iters / settings.save_interval) - done // settings.save_interval
    replaced = [step for step in folders.saved_steps(settings.save) if step and step not in plan.spared]
    more = min(
        saves, max(1, settings.keep_checkpoints + 1 - len(replaced)) if settings.keep_checkpoints else saves
    )
    if settings.keep_best_checkpoint:  # which saves between the intervals too
        more += (
            1 if settings.keep_checkpoints else (settings.train_iters - done) // (settings.eval_interval or 1)
        )
    folder = next(
        path for path in [settings.save.absolute(), *settings.save.absolute().parents] if path.exists()
    )
    free = shutil.disk_usage(folder).free
    said = f"checkpoints need {more * each / 1e9:.1f} GB more ({more} of {each / 1e9:.1f}), "
    copy = 0 if settings.dry_run else model_copy.bytes_to_copy(settings.save, plan.source, plan.trainable)
    if copy:
        said += f"the copy of the frozen weights {copy / 1e9:.1f} GB, "
    said += f"and {free / 1e9:.1f} GB are free"
    first = 4 * count(plan.trainable.tensors()) if settings.keep_best_checkpoint and not done else 0  # step 0
    if more * each + copy + first <= free:
        log.info("Disk: %s.", said)
        return
    said += f" in {folder}. Make room, choose another --save, or keep fewer with --keep-checkpoints."
    if not settings.dry_run:  # which may plan for another machine
        raise UserError(said)
    log.warning("%s", said)
