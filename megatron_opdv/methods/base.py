"""What a method decides: which views the teacher sees, and how scores become token weights and a loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from megatron_opdv.config.settings import Settings
from megatron_opdv.data.check import RowCheck
from megatron_opdv.data.prompts import PromptBuilder
from megatron_opdv.data.types import Row, View
from megatron_opdv.data.views import Sample
from megatron_opdv.loss import HeadOutput
from megatron_opdv.scoring.answers import solves


@dataclass(frozen=True)
class Scores:
    """What is known of one prompt's responses. Each list has an item for each response."""

    row: Row
    texts: list[str]
    lengths: list[int]
    teacher_logprobs: list[list[Tensor]]  # for each of the teacher's views

    @property
    def margins(self) -> list[Tensor]:
        """How much better the first view likes each token than the second does."""
        return [first - second for first, second in zip(*self.teacher_logprobs[:2], strict=True)]


class Head(Protocol):
    """The student's output layer on a pack of weighted tokens. A method calls one of these, once."""

    def distill(self, top_k: int, alpha: float) -> HeadOutput:
        """The top-K divergence from the teacher on its first view."""

    def policy(self, clip: tuple[float, float] | None = None) -> HeadOutput:
        """Cross-entropy, or with `clip` the clipped policy gradient."""


class Method(ABC):
    """By default: distil the teacher's first view on every token."""

    uses: ClassVar[frozenset[str]] = frozenset(
        {"distill_top_k", "jsd_alpha", "teacher_ema_rate", "teacher_temperature", "teacher_max_pixels"}
    )
    has_teacher: ClassVar[bool] = True
    samples: ClassVar[bool] = True  # False trains on the row's answer
    teacher_responds: ClassVar[bool] = False  # True trains on the teacher's greedy response to its first view
    needs_answer: ClassVar[bool] = False
    defaults: ClassVar[dict[str, Any]] = {}  # of settings, where they are not OPD-V's

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def row_check(self, prompts: PromptBuilder | None, teacher_prompts: PromptBuilder | None) -> RowCheck:
        view = self.settings.positive_view if "positive_view" in self.uses else None
        longest = self.settings.max_prompt_length
        return RowCheck(view, self.needs_answer, not self.samples, prompts, teacher_prompts, longest)

    @abstractmethod
    def teacher_views(self, sample: Sample, step: int) -> list[View]: ...

    def token_weights(self, scores: Scores) -> list[Tensor]:
        """A weight for each token of each response; the trainer then takes the mean. Zero costs nothing."""
        return [torch.ones(length) for length in scores.lengths]

    def loss(self, head: Head) -> HeadOutput:
        return head.distill(self.settings.distill_top_k, self.settings.jsd_alpha)


class WithoutTeacher(Method):
    uses: ClassVar[frozenset[str]] = frozenset()
    has_teacher = False
    needs_answer = True

    def teacher_views(self, sample: Sample, step: int) -> list[View]:
        return []


type Reward = Callable[[str, Row], float]

METHODS: dict[str, type[Method]] = {}
REWARDS: dict[str, Reward] = {}


def register_method[M: type[Method]](name: str) -> Callable[[M], M]:
    """Make a subclass of Method a choice of --method."""

    def register(method: M) -> M:
        METHODS[name] = method
        return method

    return register


def register_reward(name: str) -> Callable[[Reward], Reward]:
    """Make `function(response_text, row) -> float` a choice of --reward."""

    def register(reward: Reward) -> Reward:
        REWARDS[name] = reward
        return reward

    return register


@register_reward("correct")
def _correct(text: str, row: Row) -> float:
    return float(solves(text, row) is True)
