"""Turns what the replicas did in a step into its rollout records and its figures."""

from __future__ import annotations

import resource
from typing import Any

import torch

from megatron_opdv.distributed.world import World
from megatron_opdv.scoring.answers import is_correct
from megatron_opdv.storage import ROLLOUT_LINE, Record
from megatron_opdv.training.batches.batch import Batch, Group, Target
from megatron_opdv.training.passes import Targets

_SUMS = "loss", "head_tokens", "entropy", "gap", "gap_tokens", "tokens/student", "tokens/teacher"


def summarize(
    batch: Batch, targets: Targets, sums: dict[str, Any], world: World
) -> tuple[list[Record], Record]:
    """The step's records and figures. Only the first rank has all records, and the figures made of them."""
    speaks = world.last_stage and world.tensor.rank() == 0
    records = [
        record for group in batch.groups if speaks for record in _records(batch.step, group, targets[group])
    ]
    own = [float(sums.get(name, 0)) if speaks else 0.0 for name in _SUMS]
    total = dict(zip(_SUMS, world.all_reduce(own), strict=True))
    records_of, peaks = zip(*world.gather((records, _peak_mb(world.device))), strict=True)
    records = sorted((record for each in records_of for record in each), key=lambda record: record["group"])
    return records, {
        "step": batch.step,
        "loss": float(total["loss"]),
        "trust_fraction": _ratio(total["head_tokens"], batch.tokens),
        "margin_mean": _mean([margin for record in records for margin in record["margins"] or ()]),
        "entropy": _ratio(total["entropy"], total["head_tokens"]),
        "response_length": _ratio(batch.tokens, batch.responses),
        "truncated_fraction": _mean([record["truncated"] for record in records]),
        "accuracy": _mean([record["correct"] for record in records if record["correct"] is not None]),
        "rollout_logprob_gap": _ratio(total["gap"], total["gap_tokens"]),
        "tokens/student": int(total["tokens/student"]),
        "tokens/teacher": int(total["tokens/teacher"]),
        "memory_peak_mb": max(peaks),
    }


def speeds(metrics: Record, flops: float, seconds: dict[str, float], peak: float | None) -> Record:
    """`seconds` has the step's time and its phases', and `peak` is the FLOP/s of all the trainer's GPUs."""
    in_trainer = sum(seconds[phase] for phase in ("vision", "teacher", "student", "optimizer"))
    return {f"time/{phase}": each for phase, each in seconds.items()} | {
        "tokens_per_second": (metrics["tokens/student"] + metrics["tokens/teacher"]) / seconds["step"],
        "mfu": _ratio(flops, (peak or 0) * seconds["step"]),
        "mfu/trainer": _ratio(flops, (peak or 0) * in_trainer),
    }


def _records(step: int, group: Group, target: Target) -> list[Record]:
    row, weights = group.row, target.weights.split(group.lengths)
    margins = None if target.margins is None else target.margins.split(group.lengths)
    return [
        {
            "format_version": ROLLOUT_LINE.version,
            "step": step,
            "row": row.index,
            "group": group.slot,
            "response_ids": response.token_ids,
            "text": text,
            "truncated": response.truncated,
            "correct": None if row.answer is None else is_correct(text, row.answer, row.problem),
            "logprobs": response.logprobs,
            "margins": margins[index].tolist() if margins else None,
            "weights": weights[index].tolist(),
        }
        for index, (response, text) in enumerate(zip(group.responses, group.texts, strict=True))
    ]


def _peak_mb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _mean(values: list[float]) -> float | None:
    return sum(values) / len(values) if values else None
