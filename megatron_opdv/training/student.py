"""The model that learns, and its training step."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatron_opdv.distributed.world import World
from megatron_opdv.errors import UserError
from megatron_opdv.loss import HeadOutput, distill, policy_loss
from megatron_opdv.models.vlm import VisionLanguageModel
from megatron_opdv.models.weight_gradients import accumulate_weight_gradients
from megatron_opdv.models.weights import load_weights
from megatron_opdv.training.batches.batch import Batch, Group, Stats, Target, Targets
from megatron_opdv.training.batches.packing import Job, Pack
from megatron_opdv.training.expert_load import take_load, weigh_balance
from megatron_opdv.training.meter import Meter
from megatron_opdv.training.optimizer.optimizer import Optimizer
from megatron_opdv.training.pipeline import counted_packs, run_packs
from megatron_opdv.training.planning.activations import RecomputeAsNeeded
from megatron_opdv.training.planning.plan import Plan
from megatron_opdv.training.vision import Vision

_HEAD_SUMS = "loss", "head_tokens", "entropy", "gap", "gap_tokens"  # each context rank has its own part
_SUMS = *_HEAD_SUMS, "tokens/student", "tokens/teacher"


class Student:
    def __init__(
        self, plan: Plan, world: World, vision: Vision, meter: Meter, recompute: RecomputeAsNeeded | None
    ) -> None:
        self._settings, self._method, self._world = plan.settings, plan.method, world
        self._vision, self._meter, self._recompute = vision, meter, recompute
        self.model = VisionLanguageModel(plan.family, plan.settings.layout, world.dims, plan.trainable.lora)
        self.model.to(world.device)
        load_weights(self.model, plan.source)
        for rule, parameter in self.model.mapped_parameters():
            parameter.requires_grad_(rule in plan.trainable)
        self.optimizer = Optimizer(self.model, plan.settings, plan.source)
        accumulate_weight_gradients(self.model)

    def gathered(self) -> VisionLanguageModel:
        """The model, once it has all of the last update. Whatever reads its weights must get it here."""
        self.optimizer.wait()
        return self.model

    def train_step(self, batch: Batch, targets: Targets) -> Stats:
        """There is no update without rows, with a gradient that is not finite, or after a drift."""
        settings, meter, dims = self._settings, self._meter, self._world.dims
        with meter("student"):
            self.optimizer.zero_gradients()
            jobs = [Job(group, group.prompt) for group in batch.groups]
            packs = counted_packs(jobs, self.model, settings, meter, "student")
            weigh_balance(packs, settings.moe_aux_loss_coeff, self._world)
            run_packs(
                self.optimizer.ddp, self._vision, packs, partial(self._loss, batch, targets), self._recompute
            )
        told = (
            (_SUMS if dims.is_stage_leader else _HEAD_SUMS)
            if dims.last_stage and dims.tensor.rank() == 0
            else ()
        )
        own = [float(meter.sums[name]) if name in told else 0.0 for name in _SUMS]
        sums = dict(zip(_SUMS, self._world.all_reduce(own), strict=True))
        gap = sums["gap"] / sums["gap_tokens"] if sums["gap_tokens"] else None
        drifted = gap is not None and gap > settings.max_logprob_gap and not settings.replay_rollouts
        lr, applies = self.optimizer.lr, batch.responses > 0 and not drifted
        with meter("optimizer"):
            norm = self.optimizer.step() if applies else 0.0
        return Stats(
            sums, gap, drifted, lr, norm, applies and math.isfinite(norm), take_load(self.model, self._world)
        )

    def _loss(self, batch: Batch, targets: Targets, pack: Pack, hidden: Tensor) -> Tensor:
        """The pack's share of the whole step's loss."""
        if not pack.jobs:  # with the head, so that its bucket is reduced when other replicas' are
            return hidden.sum() + self.model.head_weight[:0].sum()
        groups, sums = [job.group for job in pack.jobs], self._meter.sums
        sampled = _sampler_logprobs(groups, hidden.device)
        weights = torch.cat([targets.of[group].weights / self._divisors(group, batch) for group in groups])
        context = self._world.dims.context
        if context.size > 1:  # a token of no weight costs nothing, so this shares the head's work out
            weights = weights * ((weights != 0).cumsum(0) % context.size == context.rank)
        head = _Head(
            student=(hidden, self.model.head_weight),
            teacher_weight=targets.teacher_head,
            targets=[targets.of[group] for group in groups],
            labels=pack.labels,
            weights=weights.to(hidden.device, non_blocking=True),
            old_logprobs=sampled if batch.stale else None,
            options=self.model.vocabulary | {"accumulate_main_grad": True},
        )
        output = self._method.loss(head)
        sums["loss"] += output.loss.detach().double()
        sums["head_tokens"] += len(output.rows)
        sums["flops"] += self.model.flops.passes * self.model.flops.head(len(output.rows)) * context.size
        sums["entropy"] += output.entropy.sum()
        if sampled is not None:
            sums["gap_tokens"] += len(output.rows)
            sums["gap"] += (output.logprobs - sampled[output.rows]).abs().sum()
        return output.loss

    def _divisors(self, group: Group, batch: Batch) -> Tensor | int:
        if self._settings.loss_aggregation == "token":
            return batch.tokens
        lengths = torch.tensor(group.lengths)
        return (lengths * batch.responses).repeat_interleave(lengths)


@dataclass(frozen=True)
class _Head:
    student: tuple[Tensor, Tensor]
    teacher_weight: Tensor | None
    targets: list[Target]
    labels: Tensor
    weights: Tensor
    old_logprobs: Tensor | None
    options: dict[str, Any]

    def distill(self, top_k: int, alpha: float) -> HeadOutput:
        hidden = [target.teacher_hidden for target in self.targets if target.teacher_hidden is not None]
        lse = [target.teacher_lse for target in self.targets if target.teacher_lse is not None]
        if self.teacher_weight is None or len(hidden) != len(self.targets):
            raise UserError("a method that distils must have a teacher, and give it a view of every row.")
        return distill(
            *self.student,
            torch.cat(hidden),
            self.teacher_weight,
            self.weights,
            token_ids=self.labels,
            teacher_lse=torch.cat(lse),
            rollout_logprobs=self.old_logprobs,
            top_k=top_k,
            alpha=alpha,
            **self.options,
        )

    def policy(self, clip: tuple[float, float] | None = None) -> HeadOutput:
        old = self.old_logprobs if clip else None
        return policy_loss(
            *self.student, self.labels, self.weights, old_logprobs=old, clip=clip, **self.options
        )


def _sampler_logprobs(groups: list[Group], device: torch.device) -> Tensor | None:
    lists = [response.logprobs for group in groups for response in group.responses]
    if None in lists:
        return None
    return torch.tensor([logprob for each in lists for logprob in each or ()]).to(device, non_blocking=True)
