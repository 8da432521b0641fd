"""From a command line to settings, with the defaults that depend on the method and on the machine."""

from collections.abc import Collection, Sequence
from importlib.util import find_spec
from typing import Any

import torch

from megatron_opdv.config.flags import dashed, field_values, flags_of, refuse_idle, run_plugins
from megatron_opdv.config.layout import layout_of
from megatron_opdv.config.parser import read_flags
from megatron_opdv.config.servers import server_options
from megatron_opdv.config.settings import RolloutSettings, Settings, split_shares, view_defaults
from megatron_opdv.data.views import NEGATIVE_VIEWS, POSITIVE_VIEWS
from megatron_opdv.errors import UserError
from megatron_opdv.methods.base import METHODS, REWARDS

_REGISTRIES: dict[str, Collection[str]] = {
    "method": METHODS,
    "reward": REWARDS,
    "positive_view": POSITIVE_VIEWS,
    "negative_view": NEGATIVE_VIEWS,
}


def parse_settings(argv: Sequence[str]) -> Settings:
    given = read_flags(argv)
    if missing := [dashed(name) for name in ("hf_model", "data_path", "save") if not given.get(name)]:
        raise UserError(f"{' and '.join(missing)} must be given. See --help.")
    values = field_values(Settings, given)
    run_plugins(values.get("plugin", ()))
    for name, known in _REGISTRIES.items():
        if name in given and given[name] not in known:
            raise UserError(f"{dashed(name)} {given[name]} is unknown. Choose from {', '.join(known)}.")
    gpu = torch.cuda.is_available()
    adapters = bool({"lora_rank", "lora_init"} & given.keys())
    if adapters and given.get("transformer_impl", "local") != "local":
        raise UserError(
            "adapters need --transformer-impl local: the other layers hide their inputs. Remove the flag."
        )
    has_engine = gpu and not adapters and find_spec("transformer_engine") is not None
    layout = layout_of(given, has_engine)
    settings = Settings(
        given=given,
        layout=layout,
        servers=server_options(given),
        **_defaults(given, adapters) | values,
    )
    if settings.split is not None:
        split_shares(settings.split)
    if {"epochs", "train_iters"} <= given.keys():
        raise UserError("--epochs and --train-iters both set the run's length; remove one.")
    _refuse_unused(settings)
    refuse_idle(settings, given)
    refuse_idle(layout, given)
    if settings.lr_warmup_fraction is not None and given.get("lr_warmup_iters"):
        raise UserError("--lr-warmup-fraction and --lr-warmup-iters both set the warm-up; remove one.")
    if max(settings.min_lr, settings.lr_warmup_init) > settings.lr:
        raise UserError("--min-lr and --lr-warmup-init must not be above --lr.")
    if settings.lr_decay_style == "WSD":
        raise UserError("--lr-decay-style WSD is not supported. Use constant, linear or cosine.")
    if settings.wandb_project and not find_spec("wandb"):
        raise UserError("--wandb-project needs Weights & Biases: pip install wandb")
    return settings


def _defaults(given: dict[str, Any], adapters: bool) -> dict[str, Any]:
    embedded = not ({"rollout_url", "colocate_rollouts", "replay_rollouts"} & given.keys())
    # On a GPU an image takes milliseconds to encode, and the first rows of the paper's shape would fill it.
    caches = embedded and given.get("vision_encoder") != "trained" and not torch.cuda.is_available()
    defaults = {
        "keep_checkpoints": 0 if "save_interval" in given else 2,
        "feature_cache_mb": 2048 if caches else 0,
    }
    own = METHODS[given.get("method", Settings.method)].defaults
    if adapters:  # whose best rate is about ten times that of full training, whatever their rank
        own = own | {"lr": 10 * own.get("lr", Settings.lr)}
    return defaults | {name: own[name] for name in own.keys() & flags_of(Settings)} | view_defaults(given)


def _refuse_unused(settings: Settings) -> None:
    """Refuse the flags that the method would ignore."""
    method, why = METHODS[settings.method], f"with --method {settings.method}"
    unused = {name: why for each in METHODS.values() for name in each.uses - method.uses}
    if not method.has_teacher:
        unused["teacher_hf_model"] = why
    if method.teacher_responds:  # once, greedily, in the embedded sampler and in the student's own modules
        names = {*flags_of(RolloutSettings), "rollout_url", "colocate_rollouts", "teacher_hf_model"}
        unused |= dict.fromkeys(names - {"replay_rollouts"}, why)
    if not method.samples:
        unused |= dict.fromkeys(flags_of(RolloutSettings), why)
    if not settings.has_held_out_rows and (settings.replay_rollouts or not method.samples):
        why = "with --replay-rollouts" if method.samples else why
        unused |= dict.fromkeys(("rollout_url", "colocate_rollouts"), why)
    for name in sorted(unused.keys() & settings.given):
        raise UserError(f"{dashed(name)} has no effect {unused[name]}; remove it.")
