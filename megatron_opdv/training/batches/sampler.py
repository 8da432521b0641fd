"""What the loop needs of a sampler, and the one that is the student itself."""

from collections.abc import Sequence
from typing import Protocol

import torch.distributed as dist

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
    def __init__(self, plan: Plan, student: Student, vision: Vision, budget: float) -> None:
        self._student, self._context = student, student.model.dims.context
        # Context ranks each have all the weights, so they draw for different prompts, with whole images.
        encode = [vision.features] * (self._context.size == 1)
        self._engine = EmbeddedEngine(student.model, plan.source, plan.settings.layout, budget, *encode)

    def draw(self, requests: Sequence[Request], sampling: Sampling) -> Drawn:
        self._student.gathered()
        ranks = self._context.size
        drawn = [self._engine.generate(requests[self._context.rank :: ranks], sampling)] * ranks
        if ranks > 1:
            dist.all_gather_object(drawn, drawn[0], group=self._context.group)
        return [drawn[place % ranks][place // ranks] for place in range(len(requests))]

    def follow(self, student: Student) -> None:
        pass

    def rest(self) -> None:
        pass
