"""The checks of a run's settings that involve more than one flag."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING

from megatron_opdv.config.flags import dashed, flags_of, refuse_ineffective_flags
from megatron_opdv.config.json_template import parse_template
from megatron_opdv.config.quantisation import check_four_bit_flags
from megatron_opdv.config.registry import CHOICES
from megatron_opdv.config.topics import RolloutSettings, split_shares
from megatron_opdv.errors import UserError

if TYPE_CHECKING:
    from megatron_opdv.config.settings import Settings

_SERVER_FLAGS = ("rollout_url", "colocate_rollouts")


def check_combination(settings: Settings) -> None:
    """Raise UserError if two flags contradict each other, or if one would have no effect.

    It also raises if --load-in-4bit or --wandb-project lacks its package.
    """
    given = settings.given
    if settings.split is not None:
        split_shares(settings.split)
    if "epochs" in given and "train_iters" in given:
        raise UserError("--epochs and --train-iters both set the run's length; remove one.")

    ignored = _flags_that_the_method_ignores(settings)
    refused = sorted(ignored.keys() & given.keys())
    if refused:
        raise UserError(f"{dashed(refused[0])} has no effect {ignored[refused[0]]}; remove it.")
    refuse_ineffective_flags(settings, given)
    refuse_ineffective_flags(settings.layout, given)

    if "json_template" in CHOICES["method"][settings.method].uses:
        parse_template(settings.json_template)
    _check_learning_rate(settings)
    if settings.load_in_4bit:
        check_four_bit_flags(given.keys() & _SERVER_FLAGS)
    if settings.wandb_project and not find_spec("wandb"):
        raise UserError("--wandb-project needs Weights & Biases: pip install wandb")


def _check_learning_rate(settings: Settings) -> None:
    """Raise UserError if the flags of the learning rate's schedule conflict or are not supported."""
    if settings.lr_warmup_fraction is not None and settings.given.get("lr_warmup_iters"):
        raise UserError("--lr-warmup-fraction and --lr-warmup-iters both set the warm-up; remove one.")
    if max(settings.min_lr, settings.lr_warmup_init) > settings.lr:
        raise UserError("--min-lr and --lr-warmup-init must not be above --lr.")
    if settings.lr_decay_style == "WSD":
        raise UserError("--lr-decay-style WSD is not supported. Use constant, linear or cosine.")


def _flags_that_the_method_ignores(settings: Settings) -> dict[str, str]:
    """Return each flag that this run's method would ignore, with the end of "has no effect ..."."""
    methods = CHOICES["method"]
    method = methods[settings.method]
    rollout_flags = set(flags_of(RolloutSettings))

    names: set[str] = set()
    for other_method in methods.values():
        names |= other_method.uses - method.uses  # the flags that only other methods read
    if not method.has_teacher:
        names.add("teacher_hf_model")
    if method.teacher_responds:
        # The teacher responds once, greedily, in the in-process engine and in the student's own modules.
        names |= rollout_flags - {"replay_rollouts"}
        names |= {*_SERVER_FLAGS, "teacher_hf_model"}
    if not method.samples:
        names |= rollout_flags
    ignored = dict.fromkeys(names, f"with --method {settings.method}")

    # A run that draws no responses needs servers only to answer held-out rows.
    if not settings.has_held_out_rows:
        if not method.samples:
            ignored |= dict.fromkeys(_SERVER_FLAGS, f"with --method {settings.method}")
        elif settings.replay_rollouts:
            ignored |= dict.fromkeys(_SERVER_FLAGS, "with --replay-rollouts")
    return ignored
