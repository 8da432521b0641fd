"""Turns a step of all ranks into rollout records and metrics, which the first rank writes."""

import resource
from collections.abc import Callable

import torch

from megatron_opdv.checkpoint import model_copy
from megatron_opdv.distributed.world import World
from megatron_opdv.errors import RunError
from megatron_opdv.models.flops import peak_flops
from megatron_opdv.rollout.replay import DATA_MARK
from megatron_opdv.run.outcome import Outcome
from megatron_opdv.run.recorder import Recorder
from megatron_opdv.run.samples import rows_to_keep, write_sample
from megatron_opdv.run.stale_scores import refresh_scores
from megatron_opdv.scoring.answers import solves
from megatron_opdv.storage import ROLLOUT_LINE, Record
from megatron_opdv.training.batches.batch import Batch, Group, Stats, Target, Targets
from megatron_opdv.training.meter import Meter
from megatron_opdv.training.planning.plan import Plan


class Recording:
    """Every rank makes every call."""

    def __init__(self, plan: Plan, world: World, meter: Meter, outcome: Outcome) -> None:
        self._plan, self._settings, self._world = plan, plan.settings, world
        self._meter, self._outcome = meter, outcome
        self._recorder: Recorder | None = None
        with world.failing_together():
            self._peak = (peak_flops(world.device, plan.settings.layout.bf16) or 0) * world.size
            if world.rank == 0:
                self._open_folder()

    def _open_folder(self) -> None:
        plan = self._plan
        run = plan.settings.save
        self._recorder = Recorder(plan.settings, plan.identity, plan.spared, plan.done)
        model_copy.keep_source(run, plan.source, plan.trainable, plan.identity["hf_model"])
        assert plan.separation
        plan.separation.stored.write(run)
        if plan.separation.scored:
            refresh_scores(run, plan.separation.scored)

    def record(self, batch: Batch, targets: Targets, stats: Stats) -> Record:
        """Write the step's rollouts, and return its metrics."""
        step = batch.step
        world = self._world
        groups = targets.of if world.dims.is_stage_leader else {}
        own = [record for group, target in groups.items() for record in self._records(step, group, target)]
        records_of, peaks = zip(*world.gather((own, _peak_mb(world.device))), strict=True)
        records = sorted((record for each in records_of for record in each), key=lambda each: each["group"])
        self.write(lambda recorder: self._write_rollouts(recorder, batch, records, stats))
        self._outcome.count_step(step, stats.updated, empty=not batch.responses)
        return _metrics(batch, records, stats) | {"memory_peak_mb": max(peaks)} | self._speeds(stats)

    def write(self, write: Callable[[Recorder], None]) -> None:
        with self._world.failing_together():
            if self._recorder:
                write(self._recorder)

    def close(self) -> None:
        if self._recorder:
            self._recorder.close()

    def _write_rollouts(self, recorder: Recorder, batch: Batch, records: list[Record], stats: Stats) -> None:
        settings, tokenizer = self._settings, self._plan.data.prompts.tokenizer
        recorder.write_rollouts(batch.step, records)
        for group in batch.groups[: rows_to_keep(batch.step, settings.train_iters)]:
            views = [prompt.view for prompt in (group.prompt, *group.views)]
            own = [record for record in records if record["group"] == group.slot]
            write_sample(settings.save, batch.step, group.row, views, own, tokenizer)
        if stats.drifted:  # only now, as the rollouts may show why
            raise RunError(
                f"the sampler has drifted from the student: at step {batch.step}, rollout_logprob_gap is "
                f"{stats.gap:.3g}, above --max-logprob-gap {settings.max_logprob_gap}. That step was not "
                "applied. Check that the servers get each push, and run in the trainer's precision."
                + " With --overlap-rollouts a large step shows here too: lower --lr, or raise the limit."
                * settings.overlap_rollouts
            )

    def _speeds(self, stats: Stats) -> Record:
        dims = self._world.dims  # each tensor and context rank has counted the work that they share
        (flops,) = self._world.all_reduce(
            [self._meter.sums["flops"] / dims.tensor.size() / dims.context.size]
        )
        seconds, tokens = self._meter.read(), stats.sums["tokens/student"] + stats.sums["tokens/teacher"]
        in_trainer = sum(seconds[phase] for phase in ("vision", "teacher", "student", "optimizer"))
        return {f"time/{phase}": each for phase, each in seconds.items()} | {
            "tokens_per_second": tokens / seconds["step"],
            "mfu": _ratio(flops, self._peak * seconds["step"]),
            "mfu/trainer": _ratio(flops, self._peak * in_trainer),
        }

    def _records(self, step: int, group: Group, target: Target) -> list[Record]:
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
                "correct": solves(text, row),
                "logprobs": response.logprobs,
                "margins": margins[index].tolist() if margins else None,
                "weights": weights[index].tolist(),
                "data": self._plan.identity["data_path"][:DATA_MARK],
            }
            for index, (response, text) in enumerate(zip(group.responses, group.texts, strict=True))
        ]


def _metrics(batch: Batch, records: list[Record], stats: Stats) -> Record:
    total = stats.sums
    return {
        "step": batch.step,
        "loss": total["loss"],
        "trust_fraction": _ratio(total["head_tokens"], batch.tokens),
        "margin_mean": _mean([margin for record in records for margin in record["margins"] or ()]),
        "entropy": _ratio(total["entropy"], total["head_tokens"]),
        "response_length": _ratio(batch.tokens, batch.responses),
        "truncated_fraction": _mean([record["truncated"] for record in records]),
        "accuracy": _mean([record["correct"] for record in records if record["correct"] is not None]),
        "rollout_logprob_gap": stats.gap,
        "tokens/student": int(total["tokens/student"]),
        "tokens/teacher": int(total["tokens/teacher"]),
        "grad_norm": stats.grad_norm,
        "lr": stats.lr,
        "skipped": not stats.updated,
        **stats.expert_load,
    }


def _peak_mb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _mean(values: list[float]) -> float | None:
    return sum(values) / len(values) if values else None
