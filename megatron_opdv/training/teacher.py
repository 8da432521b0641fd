"""What the loop needs of a teacher, how a model of ours scores views, and the teachers that do not learn.

A group is one row's prompt, its responses, and its views: the texts and images on which the teacher scores
them. The "distilled" views are the first few, whose logits make up the student's target. A pack is a packed
micro-batch, and a job in it is one view with the group's responses.
"""

from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from megatron_opdv.config.settings import Settings
from megatron_opdv.data.types import Prompt
from megatron_opdv.distributed.transfers import host_copy
from megatron_opdv.distributed.world import World
from megatron_opdv.loss import score_tokens
from megatron_opdv.models.fit import teacher_layout
from megatron_opdv.models.vlm import VisionLanguageModel
from megatron_opdv.models.weights import load_weights
from megatron_opdv.training.batches.batch import Group
from megatron_opdv.training.batches.packing import Job, Pack
from megatron_opdv.training.meter import Meter
from megatron_opdv.training.optimizer.shards import StateDict
from megatron_opdv.training.pipeline import counted_packs, run_packs
from megatron_opdv.training.planning.teacher import TeacherModel
from megatron_opdv.training.vision import Vision


class ViewScores(NamedTuple):
    """The teacher's scores of a group's R response tokens, after one of the group's views.

    Attributes:
        logprobs: Each token's log-probability, [R], on the host.
        lse: The log-sum-exp of the logits at each token, [R].
        hidden: The states that predict them, [R, hidden], as a `host_copy`. Only for distilled views.
        logit_cap: The teacher's cap on its logits, if it has one.
    """

    logprobs: Tensor
    lse: Tensor
    hidden: Tensor | None
    logit_cap: float | None = None


type Scored = dict[Group, list[ViewScores]]  # one for each view; empty except on the last stage


class Teacher(Protocol):
    """Scores the student's responses. Every rank makes every call.

    Attributes:
        head_weight: This rank's shard of its output layer, on the last stage.
    """

    head_weight: Tensor | None

    def score(self, groups: list[Group], distilled_views: int) -> Scored:
        """Score each group's responses after each view. The first `distilled_views` keep hidden states."""

    def follow(self) -> None:
        """Take up the student's new weights, if it does so. Called after each step."""

    def state_dict(self) -> StateDict:
        """Return its tensors, which a checkpoint saves, and loads in place."""

    def loaded(self, kinds: Collection[str]) -> None:
        """Called once a checkpoint with these kinds of tensor is loaded."""


def score_views(
    model: VisionLanguageModel,
    groups: list[Group],
    distilled_views: int,
    settings: Settings,
    vision: Vision,
    meter: Meter,
) -> Scored:
    """Compute the teacher's log-probabilities of each group's responses, after each of its views.

    A view is one prompt that the teacher is shown, such as the zoomed crop. The first `distilled_views`
    also keep their hidden states. Call it without gradients.
    """
    scores: dict[tuple[Group, Prompt], ViewScores] = {}

    def keep_scores(pack: Pack, hidden: Tensor) -> None:
        by_job = _score_pack(model, pack, hidden, distilled_views)
        for job, job_scores in zip(pack.jobs, by_job, strict=True):
            scores[job.group, job.prompt] = job_scores

    with meter("teacher"):
        jobs = []
        for group in groups:
            distinct_views = dict.fromkeys(group.views)
            jobs += [Job(group, view) for view in distinct_views]
        packs = counted_packs(jobs, model, settings, meter, "teacher")
        run_packs(model, vision, packs, keep_scores)
        if scores:
            # Read back once, after the last pack, so that the GPU never waits for the host between packs.
            on_device = [view_scores.logprobs for view_scores in scores.values()]
            on_host = torch.cat(on_device).cpu().split([len(logprobs) for logprobs in on_device])
            for key, logprobs in zip(list(scores), on_host, strict=True):
                scores[key] = scores[key]._replace(logprobs=logprobs)

    scored: Scored = {}
    if model.post_process:
        for group in groups:
            scored[group] = [scores[group, view] for view in group.views]
    return scored


def _score_pack(
    model: VisionLanguageModel, pack: Pack, hidden: Tensor, distilled_views: int
) -> list[ViewScores]:
    """The scores of each of the pack's jobs, with no read-back, from `hidden` [response tokens, hidden]."""
    lse, logprobs = score_tokens(hidden, model.head_weight, pack.labels, **model.vocabulary)
    by_job = []
    start = 0
    for job in pack.jobs:
        end = start + sum(job.group.lengths)
        job_hidden = None
        if job.prompt in job.group.views[:distilled_views]:
            job_hidden = hidden[start:end].clone()  # a slice would keep the whole pack's states in memory
            job_hidden = host_copy(job_hidden, model.device)  # a whole step's would fill a small card
        by_job.append(ViewScores(logprobs[start:end], lse[start:end], job_hidden, model.logit_cap))
        start = end
    return by_job


class NoTeacher:
    """The `Teacher` of a method that has none. It scores no view, and has no state."""

    head_weight: Tensor | None = None

    def __init__(self, last_stage: bool) -> None:
        self._last_stage = last_stage

    def score(self, groups: list[Group], distilled_views: int) -> Scored:
        if not self._last_stage:
            return {}
        return {group: [] for group in groups}

    def follow(self) -> None:
        pass

    def state_dict(self) -> StateDict:
        return {}

    def loaded(self, kinds: Collection[str]) -> None:
        pass


class FrozenTeacher(NoTeacher):
    """Another model, split over the same ranks. It has no state: a resume loads it from its source again.

    Attributes:
        model: This rank's part of it.
        vision: Encodes its images.
    """

    def __init__(
        self, teacher: TeacherModel, settings: Settings, world: World, vision: Vision, meter: Meter
    ) -> None:
        self._settings = settings
        self._meter = meter
        self.vision = vision
        layout = teacher_layout(settings.layout, teacher.family)
        self.model = VisionLanguageModel(teacher.family, layout, world.dims)
        self.model.to(world.device).requires_grad_(False)
        load_weights(self.model, teacher.source)
        self.head_weight = self.model.head_weight if self.model.post_process else None

    def score(self, groups: list[Group], distilled_views: int) -> Scored:
        with self.model.evaluating():
            return score_views(self.model, groups, distilled_views, self._settings, self.vision, self._meter)

    def decoding(self) -> AbstractContextManager[None]:
        """Return a context within which `model` holds the teacher's weights, as it always does."""
        return nullcontext()
