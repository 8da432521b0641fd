"""Checks the flags against each other and fills in the defaults that depend on others."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from megatron_opdv.arguments.parser import read_flags
from megatron_opdv.config import Settings, flag
from megatron_opdv.data.views import NEGATIVE_VIEWS, POSITIVE_VIEWS
from megatron_opdv.errors import UserError
from megatron_opdv.flag_types import run_plugins
from megatron_opdv.methods.base import METHODS, REWARDS
from megatron_opdv.models.layout import FUSIONS, Layout
from megatron_opdv.rollout.options import server_options

# Every other number must be above 0.
_MAY_BE_ZERO = {"jsd_alpha", "teacher_ema_rate", "seed", "lr", "min_lr", "lr_warmup_iters", "lr_warmup_init"}
_MAY_BE_ZERO |= {
    "lr_warmup_fraction",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "clip_grad",
    "keep_checkpoints",
    "feature_cache_mb",
}
_AT_MOST = {
    "jsd_alpha": 1,
    "lr_warmup_fraction": 1,
    "teacher_ema_rate": 1,
    "adam_beta1": 0.999999,
    "adam_beta2": 0.999999,
    "seed": 2**32 - 1,
}


def parse_settings(argv: Sequence[str]) -> Settings:
    args = read_flags(argv)
    given = {name: value for name, value in vars(args).items() if value is not None and value is not False}
    if missing := [flag(name) for name in ("hf_model", "data_path", "save") if not given.get(name)]:
        raise UserError(f"{' and '.join(missing)} must be given. See --help.")
    _check_numbers(given)
    values = _with_paths(given)
    run_plugins(values["plugin"])
    registries: dict[str, Collection[str]] = {
        "method": METHODS,
        "reward": REWARDS,
        "positive_view": POSITIVE_VIEWS,
        "negative_view": NEGATIVE_VIEWS,
    }
    for name, known in registries.items():
        if name in given and given[name] not in known:
            raise UserError(f"{flag(name)} {given[name]} is unknown. Choose from {', '.join(known)}.")

    method = METHODS[values.get("method", Settings.method)]
    values = method.defaults | values
    values.setdefault("keep_checkpoints", 0 if "save_interval" in given else 2)
    embedded = not ({"rollout_url", "replay_rollouts"} & given.keys())
    values.setdefault(
        "feature_cache_mb", 2048 if embedded and values.get("vision_encoder") != "trained" else 0
    )
    settings = Settings(
        given=frozenset(given),
        layout=_layout(given),
        servers=server_options(args),
        **_fields_of(Settings, values),
    )
    for names, pointless, why in _idle_flags(settings):
        if pointless and (idle := sorted(given.keys() & names)):
            raise UserError(f"{flag(idle[0])} has no effect {why}; remove it.")
    if settings.lr_warmup_fraction is not None and given.get("lr_warmup_iters"):
        raise UserError("--lr-warmup-fraction and --lr-warmup-iters both set the warm-up; remove one.")
    if max(settings.min_lr, settings.lr_warmup_init) > settings.lr:
        raise UserError("--min-lr and --lr-warmup-init must not be above --lr.")
    if settings.lr_decay_style == "WSD":
        raise UserError("--lr-decay-style WSD is not supported. Use constant, linear or cosine.")
    if settings.wandb_project and not find_spec("wandb"):
        raise UserError("--wandb-project needs Weights & Biases: pip install wandb")
    return settings


def _idle_flags(settings: Settings) -> Iterator[tuple[set[str], bool, str]]:
    method, layout = METHODS[settings.method], settings.layout
    with_method = f"with --method {settings.method}"
    yield {name for each in METHODS.values() for name in each.uses} - method.uses, True, with_method
    yield (
        {"rollouts_per_prompt", "replay_rollouts", "overlap_rollouts", "max_logprob_gap"},
        not method.samples,
        with_method,
    )
    yield {"rollout_url"}, not (method.samples or settings.valid_data_path), with_method
    yield {"overlap_rollouts", "max_logprob_gap"}, bool(settings.replay_rollouts), "with --replay-rollouts"
    yield (
        {"rollout_url"},
        bool(settings.replay_rollouts and not settings.valid_data_path),
        "with --replay-rollouts",
    )
    yield {"overlap_rollouts"}, not settings.servers, "without --rollout-url"
    yield {"feature_cache_mb"}, settings.vision_encoder == "trained", "with --vision-encoder trained"
    yield {"eval_interval"}, not settings.valid_data_path, "without --valid-data-path"
    yield (
        {"wandb_exp_name", "wandb_entity", "wandb_save_dir"},
        not settings.wandb_project,
        "without --wandb-project",
    )
    yield {"world_size"}, not settings.dry_run, "without --dry-run"
    yield (
        {"min_lr"} | ({"lr_decay_iters"} if settings.lr_warmup_fraction is None else set()),
        settings.lr_decay_style == "constant",
        "with --lr-decay-style constant",
    )
    yield {"lr_warmup_init"}, settings.warmup_steps == 0, "without a warm-up"
    yield {"finetune"}, not settings.load, "without --load"
    yield (
        {"sequence_parallel"},
        layout.tensor_model_parallel_size == 1,
        "without --tensor-model-parallel-size",
    )
    ends = {"decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"}
    yield ends, layout.pipeline_model_parallel_size == 1, "without --pipeline-model-parallel-size"
    yield (
        {"overlap_param_gather"},
        not layout.use_distributed_optimizer,
        "without --use-distributed-optimizer",
    )
    yield (
        {"overlap_param_gather", "ddp_bucket_size"},
        not layout.overlap_grad_reduce,
        "without --overlap-grad-reduce",
    )
    granularity = layout.recompute_granularity
    yield (
        {"recompute_method", "recompute_num_layers"},
        granularity != "full",
        "without --recompute-granularity full",
    )
    yield (
        {"recompute_modules", "recompute_activations"},
        granularity != "selective",
        "without selective recomputation",
    )


def _check_numbers(given: dict[str, Any]) -> None:
    for name, value in given.items():
        if type(value) in (int, float) and not name.startswith(("rollout_", "weight_push")):
            zero, most = name in _MAY_BE_ZERO, _AT_MOST.get(name, math.inf)
            if not (0 < value <= most and value < 2**63) and not (zero and value == 0):
                limits = ("0 or more" if zero else "above 0") + (
                    f" and at most {most}" if most < math.inf else ""
                )
                raise UserError(f"{flag(name)} must be {limits}, not {value}.")


def _with_paths(given: dict[str, Any]) -> dict[str, Any]:
    values = dict(given)
    for name in given.keys() & {"data_path", "valid_data_path"}:
        if len(given[name]) != 1:
            raise UserError(f"{flag(name)} takes one file, with no weight. Join several files into one.")
        values[name] = given[name][0]
    for field in fields(Settings):
        if field.name in values and str(field.type).startswith("Path"):
            values[field.name] = Path(values[field.name]).expanduser()
    values["column"] = tuple(given.get("column", ()))
    values["plugin"] = tuple(Path(path) for path in given.get("plugin", ()))
    return values


def _layout(given: dict[str, Any]) -> Layout:
    values = _fields_of(Layout, given)
    if given.get("recompute_as_needed"):
        # The recipes pass it, so a user's own choice must win.
        chosen_by_user = any(name.startswith("recompute_") and "needed" not in name for name in given)
        values["recompute_as_needed"] = not chosen_by_user
        if not given.get("recompute_activations"):
            values.setdefault("recompute_granularity", "full")
        if not chosen_by_user:
            values["recompute_method"] = "block"
    if given.get("recompute_activations"):
        values.setdefault("recompute_granularity", "selective")
    if values.get("recompute_granularity") == "full":
        values = {"recompute_method": "uniform", "recompute_num_layers": 1} | values
    values["recompute_modules"] = tuple(values.get("recompute_modules", ()))
    if set(values["recompute_modules"]) - {"core_attn", "mlp"}:
        raise UserError("--recompute-modules takes core_attn and mlp.")
    engine = torch.cuda.is_available() and find_spec("transformer_engine") is not None
    chosen = values.setdefault("transformer_impl", "transformer_engine" if engine else "local")
    if chosen != "local" and not (engine and chosen == "transformer_engine"):
        raise UserError(
            f"--transformer-impl {chosen} is not available: Transformer Engine needs a GPU and its package."
        )
    # A dry run with no GPU plans for one. Only Transformer Engine has a fused RoPE.
    possible = FUSIONS if torch.cuda.is_available() or given.get("dry_run") else ()
    off = {"rope"} if chosen == "local" else set()
    off |= {name for name in FUSIONS if given.get(f"no_{name}_fusion")}
    return Layout(**values, fusions=tuple(name for name in possible if name not in off))


def _fields_of(kind: type, values: dict[str, Any]) -> dict[str, Any]:
    return {field.name: values[field.name] for field in fields(kind) if field.name in values}
