"""What the loop needs of a sampler, and the one that is the student itself."""

from collections.abc import Sequence
from typing import Protocol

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
        self._student = student
        self._engine = EmbeddedEngine(
            student.model, plan.source, plan.settings.layout, budget, vision.features
        )

    def draw(self, requests: Sequence[Request], sampling: Sampling) -> Drawn:
        self._student.gathered()
        return self._engine.generate(requests, sampling)

    def follow(self, student: Student) -> None:
        pass

    def rest(self) -> None:
        pass
