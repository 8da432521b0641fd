"""Megatron's flags that we do not take: which values change nothing, and why the others are refused."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence

# Flags that are accepted with these values, which are what the trainer does in any case. A switch has none.
_ACCEPTED_VALUES: dict[str, list[str]] = {
    "--expert-tensor-parallel-size": ["1"],
    "--num-distributed-optimizer-instances": ["1"],
    "--log-interval": ["1"],
    "--tensorboard-log-interval": ["1"],
    "--optimizer-offload-fraction": ["1"],
    "--hidden-dropout": ["0"],
    "--attention-dropout": ["0"],
    "--optimizer": ["adam"],
    "--ckpt-format": ["torch_dist"],
    "--distributed-backend": ["nccl"],
    "--attention-backend": ["auto"],
    "--cp-comm-type": ["a2a"],
    "--moe-token-dispatcher-type": ["alltoall"],
    "--moe-router-dtype": ["fp32"],
    "--moe-router-load-balancing-type": ["aux_loss"],
    "--moe-grouped-gemm": [],
    "--use-mcore-models": [],
    "--use-flash-attn": [],
    "--accumulate-allreduce-grads-in-fp32": [],
    "--log-throughput": [],
    "--exit-signal-handler": [],
}
# Why a flag is refused: the first regular expression that matches its name gives the reason.
_REASONS = {
    "fp16|fp8|fp4|loss-scale|hysteresis": "training is in float32, or with --bf16",
    "context-parallel|^--cp-": "context parallelism always exchanges heads for tokens (a2a)",
    "expert|moe": "experts come from --hf-model, stay whole on a rank, and drop no token",
    "virtual|pipeline": "only the plain pipeline schedule is supported",
    "dropout": "there is no dropout, as the student must score its responses as it sampled them",
    "seq-length": "lengths vary; see --max-prompt-length and --max-response-length",
    "tokenizer|vocab|merge-file": "the tokenizer comes from --hf-model",
    "layers|hidden|heads|query|kv-|norm|position|rotary|rope|swiglu|bias|untie|init-|embedding": (
        "the model's shape and weights come from --hf-model"
    ),
    "samples|rampup": "a run is counted in steps of one size; see --train-iters and --global-batch-size",
    "data|split|eval-iters": "rows come from --data-path, and all the held-out ones are scored",
    "optim|sgd|muon": "the optimizer is always AdamW, and --optimizer-cpu-offload moves all of it",
    "ckpt|save|load|checkpoint": "checkpoints have one format, and are saved and loaded whole",
    "log|tensorboard|timing": "every step is logged, with the same figures",
    "": "this trainer does not use that part of Megatron",
}


def sort_leftover_flags(
    words: Sequence[str], megatron: argparse.ArgumentParser
) -> tuple[list[str], list[str]]:
    """Sort the command-line words that the trainer's parser did not take.

    Args:
        words: Those words.
        megatron: A parser with all of Megatron's flags.

    Returns:
        A message for each flag of Megatron's that is refused, and the flags that Megatron lacks too.
    """
    refusals = []
    unknown_flags = []
    for name, *values in _group_by_flag(words):
        if name not in megatron._option_string_actions:
            unknown_flags.append(name)
        elif not _is_accepted(name, values):
            refusals.append(f"Megatron's {name} would have no effect here: {_reason(name)}. Remove it.")
    return refusals, unknown_flags


def _group_by_flag(words: Sequence[str]) -> list[list[str]]:
    """Split words into lists that each hold a flag and its values."""
    groups: list[list[str]] = []
    for word in words:
        if word.startswith("--") or not groups:
            groups.append(word.split("=", 1))
        else:
            groups[-1].append(word)
    return groups


def _is_accepted(name: str, values: list[str]) -> bool:
    """Return whether this flag of Megatron's, with these values, asks for what the trainer does anyway."""
    whole_numbers = [re.sub(r"\.0*$", "", value) for value in values]  # "1.0" is "1"
    return whole_numbers == _ACCEPTED_VALUES.get(name)


def _reason(name: str) -> str:
    """Return why the flag of Megatron's with this name is refused."""
    return next(reason for pattern, reason in _REASONS.items() if re.search(pattern, name))
