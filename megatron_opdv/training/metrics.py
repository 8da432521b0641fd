"""Turns what the replicas did in a step into its rollout records and its figures."""

from __future__ import annotations

import resource
from collections import Counter
from typing import Any

import torch

from megatron_opdv.evaluation.scoring import is_correct
from megatron_opdv.formats import FORMAT_VERSION
from megatron_opdv.training.batch import Batch, Group, Target
from megatron_opdv.training.passes import Targets
from megatron_opdv.training.world import World

type Record = dict[str, Any]


def summarize(
    batch: Batch, targets: Targets, sums: dict[str, Any], world: World
) -> tuple[list[Record], Record]:
    """The whole step's records and figures, on every rank."""
    speaks = world.last_stage and world.tensor.rank() == 0
    records = [
        record for group in batch.groups if speaks for record in _records(batch.step, group, targets[group])
    ]
    own_sums = {name: float(value) for name, value in sums.items() if speaks}
    records_of, sums_of, peaks = zip(
        *world.exchange((records, own_sums, _peak_mb(world.device))), strict=True
    )
    records = sorted((record for each in records_of for record in each), key=lambda record: record["group"])
    total: Counter[str] = Counter()
    for each in sums_of:
        total.update(each)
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


def _records(step: int, group: Group, target: Target) -> list[Record]:
    row, weights = group.row, target.weights.split(group.lengths)
    margins = None if target.margins is None else target.margins.split(group.lengths)
    return [
        {
            "format_version": FORMAT_VERSION,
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
