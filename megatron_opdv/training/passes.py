"""A step's two passes: the teacher's makes the targets, and the student's the gradient."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron_opdv.distributed.world import World
from megatron_opdv.errors import UserError
from megatron_opdv.loss import HeadOutput, distill, policy_loss, score_tokens
from megatron_opdv.methods.base import Method, Scores
from megatron_opdv.models.flops import Flops
from megatron_opdv.training.batches.batch import Batch, Group, Target
from megatron_opdv.training.batches.packing import Job, Pack, make_packs
from megatron_opdv.training.pipeline import run_packs
from megatron_opdv.training.planning.activations import AsNeeded
from megatron_opdv.training.student import Student
from megatron_opdv.training.teacher import Teacher
from megatron_opdv.training.vision import Vision

type Targets = dict[Group, Target]


class Passes:
    def __init__(
        self,
        method: Method,
        student: Student,
        teacher: Teacher | None,
        vision: Vision,
        world: World,
        recompute: AsNeeded | None = None,
    ) -> None:
        self._method, self._student, self._teacher = method, student, teacher
        self._vision, self._world, self._recompute = vision, world, recompute
        self._flops = Flops(student.model.family)
        self._vocabulary = {"vocab_size": student.model.family.text.vocab_size, "group": world.tensor}
        self.sums: dict[str, Any] = {}  # of this replica's latest step; whole on the last stage only

    @torch.no_grad()
    def targets(self, batch: Batch) -> Targets:
        """Score every view of every group, keeping a few numbers and one hidden state for each token."""
        scored: dict[tuple[Group, object], tuple[Tensor, Tensor | None]] = {}
        all_logprobs: list[Tensor] = []
        self.sums = Counter()

        def score(pack: Pack, hidden: Tensor) -> None:
            assert self._teacher
            lse, logprobs = score_tokens(
                hidden, self._teacher.model.head_weight, pack.labels, **self._vocabulary
            )
            all_logprobs.append(logprobs)
            self._count(self._flops.head(len(pack.labels)))
            sizes = [sum(job.group.lengths) for job in pack.jobs]
            for job, job_lse, job_hidden in zip(
                pack.jobs, lse.split(sizes), hidden.split(sizes), strict=True
            ):
                is_first = job.prompt is job.group.views[0]
                scored[job.group, job.prompt] = job_lse, job_hidden.clone() if is_first else None

        if self._teacher:
            jobs = [Job(group, view) for group in batch.groups for view in dict.fromkeys(group.views)]
            run_packs(self._teacher.gathered(), self._vision, self._packs(jobs, "teacher"), score)
        # Read back once, after the last pack, so that the GPU never waits for the host between packs.
        sizes = [sum(group.lengths) for group, _ in scored]
        on_host = torch.cat(all_logprobs).cpu().split(sizes) if scored else ()
        found = {key: (each, *scored[key]) for key, each in zip(scored, on_host, strict=True)}
        groups = batch.groups if self._world.last_stage else []
        return {group: self._target(group, [found[group, view] for view in group.views]) for group in groups}

    def gradient(self, batch: Batch, targets: Targets) -> None:
        """Leave the gradient of the whole step's loss in the student."""

        def finish(pack: Pack, hidden: Tensor) -> Tensor:
            if not pack.jobs:
                return hidden.sum()
            groups = [job.group for job in pack.jobs]
            sampled = _sampler_logprobs(groups, hidden.device)
            weights = torch.cat([targets[group].weights / self._divisors(group, batch) for group in groups])
            head = _Head(
                student=(hidden, self._student.model.head_weight),
                teacher_weight=self._teacher.model.head_weight if self._teacher else None,
                targets=[targets[group] for group in groups],
                labels=pack.labels,
                weights=weights.to(hidden.device, non_blocking=True),
                old_logprobs=sampled if batch.stale else None,
                options=self._vocabulary | {"accumulate_main_grad": True},
            )
            output = self._method.loss(head)
            self.sums["loss"] += output.loss.detach().double()
            self.sums["head_tokens"] += len(output.rows)
            self._count(3 * self._flops.head(len(output.rows)))
            self.sums["entropy"] += output.entropy.sum()
            if sampled is not None:
                self.sums["gap_tokens"] += len(output.rows)
                self.sums["gap"] += (output.logprobs - sampled[output.rows]).abs().sum()
            return output.loss

        self._student.zero_gradients()
        jobs = [Job(group, group.prompt) for group in batch.groups]
        run_packs(self._student.ddp, self._vision, self._packs(jobs, "student"), finish, self._recompute)
        self._count(self._vision.flops)

    def _packs(self, jobs: list[Job], whose: str) -> list[Pack]:
        packs = make_packs(jobs, self._student.model.family, self._method.settings, self._world.device)
        fed = [pack.segments for pack in packs if pack.jobs]
        self.sums[f"tokens/{whose}"] = sum(segments.all.total for segments in fed)
        if self._world.last_stage:
            self._count(sum(map(self._flops.decoder, fed)) * (3 if whose == "student" else 1))
        return packs

    def _count(self, flops: float) -> None:
        """Tensor-parallel ranks share the work that each of them counts."""
        self.sums["flops"] += flops / self._world.tensor.size()

    def _target(self, group: Group, scored: list[tuple[Tensor, Tensor, Tensor | None]]) -> Target:
        logprobs = [list(each.split(group.lengths)) for each, _, _ in scored]
        scores = Scores(group.row, group.texts, group.lengths, logprobs)
        weights = self._method.token_weights(scores)
        if [tuple(each.shape) for each in weights] != [(length,) for length in group.lengths]:
            raise UserError(f"--method {self._method.settings.method} must give one weight for each token.")
        margins = torch.cat(scores.margins) if len(scored) > 1 else None
        _, lse, hidden = scored[0] if scored else (None, None, None)
        return Target(torch.cat(weights).float(), margins, hidden, lse)

    def _divisors(self, group: Group, batch: Batch) -> Tensor | int:
        if self._method.settings.loss_aggregation == "token":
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
