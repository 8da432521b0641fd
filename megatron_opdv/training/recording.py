"""Turns a step of all ranks into rollout records and metrics, which rank 0 writes to the run folder.

A rollout is one response, and a group is one prompt with its responses. A token's margin is the teacher's
log-probability of it on the positive view less that on the negative. The "trust fraction" is the share of
response tokens with a non-zero loss weight.
"""

import resource
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

import torch

from megatron_opdv.checkpoint import model_copy
from megatron_opdv.config.settings import Settings
from megatron_opdv.distributed.world import World
from megatron_opdv.models.flops import peak_flops
from megatron_opdv.rollout.replay import DATA_MARK
from megatron_opdv.run.reader import FIELD_ACCURACY, field_accuracies
from megatron_opdv.run.recorder import Recorder
from megatron_opdv.run.samples import rows_to_keep, write_sample
from megatron_opdv.run.stale_scores import refresh_scores
from megatron_opdv.scoring.answers import verdicts_of
from megatron_opdv.storage import ROLLOUT_LINE, Record
from megatron_opdv.training.batches.batch import Batch, Group, Stats, Target, Targets
from megatron_opdv.training.meter import Meter
from megatron_opdv.training.planning.plan import Plan

_TRAINER_PHASES = ("vision", "teacher", "student", "optimizer")  # those that "mfu/trainer" is timed over


def open_run_folder(plan: Plan, stack: ExitStack) -> Recorder:
    """Store the plan's settings, model files and split in the run folder. Only rank 0 calls this.

    It also brings stored held-out scores up to date: `refresh_scores` scores them again, or moves them aside
    if they are of other rows.

    Returns:
        The writer of the folder's records, which `stack` closes.
    """
    run = plan.settings.save
    recorder = Recorder(plan.settings, plan.identity, plan.spared_steps, plan.start_step)
    stack.enter_context(closing(recorder))
    model_copy.write_copy(run, plan.source, plan.trainable, plan.identity["hf_model"])
    plan.separation.stored.write(run)
    if plan.separation.scored:
        refresh_scores(run, plan.separation.scored)
    return recorder


class Recording:
    """The run folder's records, as all ranks see them. Every rank makes every call, and rank 0 writes.

    Args:
        tokenizer: Decodes the tokens of the samples that the report shows.
        data_fingerprint: Of --data-path. Each rollout is marked with it, so that a replay can check its rows.
        open_folder: Returns the folder's writer. It is called on rank 0 alone.
    """

    def __init__(
        self,
        settings: Settings,
        world: World,
        meter: Meter,
        *,
        tokenizer: Any,
        data_fingerprint: str,
        open_folder: Callable[[], Recorder],
    ) -> None:
        self._settings = settings
        self._world = world
        self._meter = meter
        self._tokenizer = tokenizer
        self._data_mark = data_fingerprint[:DATA_MARK]
        with world.failing_together():
            device_peak = peak_flops(world.device, settings.layout.bf16) or 0
            self._peak_flops = device_peak * world.size
            self._recorder = open_folder() if world.rank == 0 else None

    def record(self, batch: Batch, targets: Targets, stats: Stats) -> Record:
        """Write the step's rollouts, and return its metrics. Only rank 0's cover all replicas."""
        local_records = []
        if self._world.dims.is_stage_leader:  # only the last stage has targets
            for group, target in targets.by_group.items():
                local_records += self._rollout_records(batch.step, group, target)

        records = []
        peaks = []
        for rank_records, peak_mb in self._world.gather((local_records, _peak_mb(self._world.device))):
            records += rank_records
            peaks.append(peak_mb)
        records.sort(key=lambda record: record["group"])
        self.write(lambda recorder: self._write_rollouts(recorder, batch, records))
        return _metrics(batch, records, stats) | {"memory_peak_mb": max(peaks)} | self._speeds(stats)

    def write(self, write: Callable[[Recorder], None]) -> None:
        """Call `write` with the folder's writer on rank 0. If it fails, all ranks fail together."""
        with self._world.failing_together():
            if self._recorder:
                write(self._recorder)

    def _write_rollouts(self, recorder: Recorder, batch: Batch, records: list[Record]) -> None:
        """Write all the step's responses, and for its first few prompts a sample for the report."""
        recorder.write_rollouts(batch.step, records)
        # This is 0 on most steps. The samples come from rank 0's replica alone.
        samples = rows_to_keep(batch.step, self._settings.train_iters)
        for group in batch.groups[:samples]:
            views = [prompt.view for prompt in (group.prompt, *group.views)]
            group_records = [record for record in records if record["group"] == group.slot]
            write_sample(self._settings.save, batch.step, group.row, views, group_records, self._tokenizer)

    def _speeds(self, stats: Stats) -> Record:
        """The metrics of time: each phase's seconds, tokens a second, and model FLOPs utilisation."""
        flops = self._meter.flops.total(self._world, trained_tokens=stats.sums["head_tokens"])
        seconds = self._meter.read()
        tokens = stats.sums["tokens/student"] + stats.sums["tokens/teacher"]
        trainer_seconds = sum(seconds[phase] for phase in _TRAINER_PHASES)
        times = {f"time/{phase}": duration for phase, duration in seconds.items()}
        return times | {
            "tokens_per_second": tokens / seconds["step"],
            "mfu": _ratio(flops, self._peak_flops * seconds["step"]),
            "mfu/trainer": _ratio(flops, self._peak_flops * trainer_seconds),
        }

    def _rollout_records(self, step: int, group: Group, target: Target) -> list[Record]:
        """Return a line of the rollouts file for each response to one prompt.

        Args:
            group: The prompt's row and responses.
            target: Each response token's loss weight, and its margin: the teacher's log-probability when it
                sees the helpful image (such as a zoomed crop) less that when it sees the spoiled one. A
                method with one teacher image has no margins.
        """
        weights = target.weights.split(group.lengths)
        margins = None if target.margins is None else target.margins.split(group.lengths)
        records = []
        for index, (response, text) in enumerate(zip(group.responses, group.texts, strict=True)):
            record = {
                "format_version": ROLLOUT_LINE.version,
                "step": step,
                "row": group.row.index,
                "group": group.slot,  # the prompt's index within the step
                "response_ids": response.token_ids,
                "text": text,
                "truncated": response.truncated,
                **verdicts_of(text, group.row),  # whether the response is correct
                "logprobs": response.logprobs,  # the sampler's
                "margins": margins[index].tolist() if margins else None,
                "weights": weights[index].tolist(),
                "data": self._data_mark,  # a fingerprint of the data file, which replay checks
            }
            # Under --method blink-opd: whether the response gives the teacher's own greedy answer.
            if group.agrees_with_glance is not None:
                record["agrees_with_glance"] = group.agrees_with_glance[index]
            records.append(record)
        return records


def _metrics(batch: Batch, records: list[Record], stats: Stats) -> Record:
    """The metrics of what a step drew and learnt, given its rollouts' records."""
    sums = stats.sums
    margins: list[float] = []
    for record in records:
        margins += record["margins"] or []
    verdicts = [record["correct"] for record in records if record["correct"] is not None]
    agreements = [record["agrees_with_glance"] for record in records if "agrees_with_glance" in record]
    of_glances = {"glance_agreement": _mean(agreements)} if agreements else {}
    return {
        "step": batch.step,
        "loss": sums["loss"],
        # "head_tokens" are the tokens with a non-zero loss weight, on which alone the LM head runs.
        "trust_fraction": _ratio(sums["head_tokens"], batch.tokens),
        "margin_mean": _mean(margins),
        "entropy": _ratio(sums["entropy"], sums["head_tokens"]),
        "response_length": _ratio(batch.tokens, batch.responses),
        "truncated_fraction": _mean([record["truncated"] for record in records]),
        "accuracy": _mean(verdicts),
        **field_accuracies(records, FIELD_ACCURACY),
        "rollout_logprob_gap": stats.gap,
        "tokens/student": int(sums["tokens/student"]),
        "tokens/teacher": int(sums["tokens/teacher"]),
        "grad_norm": stats.grad_norm,
        "lr": stats.lr,
        "skipped": not stats.updated,
        **of_glances,
        **stats.expert_load,
    }


def _peak_mb(device: torch.device) -> float:
    """The most MiB so far: of tensors on a GPU, or of the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10  # it counts KiB


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _mean(values: list[float]) -> float | None:
    return sum(values) / len(values) if values else None
