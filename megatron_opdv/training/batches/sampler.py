"""What the loop needs of a sampler, and the one that is the student itself."""

from collections.abc import Sequence
from functools import partial
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_opdv.data.types import Prompt
from megatron_opdv.distributed.transfers import host_copy
from megatron_opdv.models.vlm import VisionLanguageModel
from megatron_opdv.rollout.embedded.engine import EmbeddedEngine
from megatron_opdv.rollout.protocol import Request, Response, Sampling
from megatron_opdv.training.planning.plan import Plan
from megatron_opdv.training.student import Student
from megatron_opdv.training.vision import Vision

type Drawn = list[list[Response]]


class Sampler(Protocol):
    """Every rank makes every call."""

    def draw(self, requests: Sequence[Request], sampling: Sampling) -> Drawn:
        """The responses to this replica's requests, on all its ranks."""

    def follow(self, student: Student) -> None:
        """Draw with its present weights from now on."""

    def rest(self) -> None:
        """The trainer is about to need the GPU's memory."""


class EmbeddedSampler:
    """With a frozen encoder, it leaves its prompts' features with `vision`, for the student's pass."""

    def __init__(self, plan: Plan, student: Student, vision: Vision, budget: float) -> None:
        self._student = student
        self._context = student.model.dims.context
        self._features = partial(vision.features, keep=not plan.trainable.encoder)
        self._shared_out: dict[Prompt, Tensor] = {}  # with context ranks: this rank's features, on the host
        encode = self._features if self._context.size == 1 else self._upload_features
        self._engine = EmbeddedEngine(student.model, plan.source, plan.settings.layout, budget, encode)

    def draw(self, requests: Sequence[Request], sampling: Sampling) -> Drawn:
        model = self._student.gathered()
        ranks = self._context.size
        if ranks == 1:
            return self._engine.generate(requests, sampling)

        # Context ranks each have all the weights, so they draw for different prompts.
        if model.pre_process:
            self._share_out_features(model, requests)
        own = self._engine.generate(requests[self._context.rank :: ranks], sampling)
        self._shared_out.clear()
        by_rank = [own] * ranks
        dist.all_gather_object(by_rank, own, group=self._context.group)
        return [by_rank[index % ranks][index // ranks] for index in range(len(requests))]

    @torch.no_grad()
    def _share_out_features(self, model: VisionLanguageModel, requests: Sequence[Request]) -> None:
        """Context ranks encode each image together, as for training. The one that draws for it keeps it."""
        with model.evaluating():
            for index, request in enumerate(requests):
                features = self._features(model, [request.prompt])
                if features is not None and index % self._context.size == self._context.rank:
                    self._shared_out[request.prompt] = host_copy(features, model.device)

    def _upload_features(self, model: VisionLanguageModel, prompts: Sequence[Prompt]) -> Tensor | None:
        on_host = [self._shared_out[prompt] for prompt in prompts if prompt.pixels]
        uploaded = [features.to(model.device, non_blocking=True) for features in on_host]
        return torch.cat(uploaded, dim=1) if uploaded else None

    def follow(self, student: Student) -> None:
        pass

    def rest(self) -> None:
        pass
