"""Megatron's flags that we do not take: which values change nothing, and why the others are refused."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence

# What the trainer does in any case. An empty list is a switch.
_ALREADY_SO: dict[str, list[str]] = {
    **{
        name: ["1"]
        for name in (
            "--expert-tensor-parallel-size",
            "--num-distributed-optimizer-instances",
            "--log-interval",
            "--tensorboard-log-interval",
        )
    },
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
# The first pattern that fits a flag's name gives the reason.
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


def judge(words: Sequence[str], megatron: argparse.ArgumentParser) -> tuple[list[str], list[str]]:
    """A line for each of Megatron's flags among `words` that is refused; and the words that are not its."""
    given: list[list[str]] = []
    for word in words:
        if word.startswith("--") or not given:
            given.append(word.split("=", 1))
        else:
            given[-1].append(word)
    refused, unknown = [], []
    for name, *values in given:
        if name not in megatron._option_string_actions:
            unknown.append(name)
        elif [re.sub(r"\.0*$", "", value) for value in values] != _ALREADY_SO.get(name):
            reason = next(text for pattern, text in _REASONS.items() if re.search(pattern, name))
            refused.append(f"Megatron's {name} would have no effect here: {reason}. Remove it.")
    return refused, unknown
