"""What a method decides: which views the teacher sees, and how scores become token weights and a loss.

The settings consult the methods before torch loads, so this package imports torch only inside functions.

A view is the text and images that a model is shown. The positive view shows the teacher more than the student
sees, such as a zoomed crop. The teacher's "first glance" is its own greedy answer on its first view.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from megatron_opdv.config.registry import CHOICES
from megatron_opdv.config.settings import Settings
from megatron_opdv.data.check import RowCheck
from megatron_opdv.data.prompts import PromptBuilder
from megatron_opdv.data.types import Row, View
from megatron_opdv.data.views import Sample
from megatron_opdv.scoring.answers import solves

if TYPE_CHECKING:
    from torch import Tensor

    from megatron_opdv.loss import HeadOutput


@dataclass(frozen=True)
class Scores:
    """One prompt's responses, and the teacher's scores of them.

    Attributes:
        row: The data row that the prompt was built from.
        texts: Each response as text.
        lengths: Each response's number of tokens.
        teacher_logprobs: For each of the teacher's views, a tensor [length] for each response, with the
            teacher's log-probability of each of its tokens.
        agrees_with_glance: For each response, whether it gives the answer of the teacher's first glance.
            None unless the method has `teacher_glances`.
    """

    row: Row
    texts: list[str]
    lengths: list[int]
    teacher_logprobs: list[list[Tensor]]
    agrees_with_glance: list[bool] | None = None

    @property
    def margins(self) -> list[Tensor]:
        """For each response, its tokens' log-probabilities on the teacher's first view less its second."""
        first_view, second_view = self.teacher_logprobs[:2]
        return [first - second for first, second in zip(first_view, second_view, strict=True)]


class Head(Protocol):
    """The student's LM head on one micro-batch's tokens. A method's `loss` calls one of these, once."""

    def distill(self, top_k: int, alpha: float) -> HeadOutput:
        """Compute the top-K Jensen-Shannon divergence between the student and the teacher's target.

        Args:
            top_k: How many of the student's likeliest tokens are compared one by one. The rest form a tail.
            alpha: The teacher's share of the mixture. 0 gives KL(teacher, student), and 1 the reverse.
        """

    def policy(self, clip: tuple[float, float] | None = None) -> HeadOutput:
        """Compute the cross-entropy of the tokens; or with `clip` (below, above), the PPO-clipped loss."""


class Method(ABC):
    """A training method. By default it distils the teacher's first view on every token.

    Attributes:
        uses: The flags that it obeys. A flag that only other methods obey is refused.
        has_teacher: Whether a teacher is built.
        samples: Whether responses are generated. If False, the row's answer is the response.
        teacher_responds: Whether the one response is the teacher's, decoded greedily on its first view.
        teacher_scores: Whether the teacher scores the responses. If False, it only writes them.
        distilled_views: How many of the teacher's views, from the first, make up the distilled target.
        needs_answer: Whether every row must have an answer.
        defaults: Its own defaults of flags, by name.
    """

    uses: ClassVar[frozenset[str]] = frozenset(
        {"distill_top_k", "jsd_alpha", "teacher_ema_rate", "teacher_temperature", "teacher_max_pixels"}
    )
    has_teacher: ClassVar[bool] = True
    samples: ClassVar[bool] = True
    teacher_responds: ClassVar[bool] = False
    teacher_scores: ClassVar[bool] = True
    distilled_views: ClassVar[int] = 1
    needs_answer: ClassVar[bool] = False
    defaults: ClassVar[dict[str, Any]] = {}

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @property
    def teacher_glances(self) -> bool:
        """Whether the teacher answers each row once, greedily, on its first view: its first glance."""
        return False

    def row_check(self, prompts: PromptBuilder | None, teacher_prompts: PromptBuilder | None) -> RowCheck:
        """Return the check that a row must pass under this method. With no builders, it skips lengths."""
        return RowCheck(
            positive_view=self.settings.positive_view if "positive_view" in self.uses else None,
            needs_answer=self.needs_answer,
            trains_on_answer=not self.samples,
            prompts=prompts,
            teacher_prompts=teacher_prompts,
            max_prompt_length=self.settings.max_prompt_length,
        )

    @abstractmethod
    def teacher_views(self, sample: Sample, step: int) -> list[View]:
        """Return the views of a row on which the teacher scores responses. The first is the one distilled."""

    def token_weights(self, scores: Scores) -> list[Tensor]:
        """Return a tensor [length] of loss weights for each response. A token of weight 0 costs nothing."""
        import torch

        return [torch.ones(length) for length in scores.lengths]

    def view_coefficients(self, scores: Scores) -> list[list[float]]:
        """Return, for each response, a coefficient for each of the `distilled_views`.

        The target is the softmax of the sum of those views' logits, each times its coefficient.
        """
        return [[1.0] for _ in scores.lengths]

    def loss(self, head: Head) -> HeadOutput:
        """Choose the per-token loss, by calling one method of `head`. The trainer applies the weights."""
        return head.distill(self.settings.distill_top_k, self.settings.jsd_alpha)


class WithoutTeacher(Method):
    """A method that learns from the rows' answers, and so builds no teacher."""

    uses: ClassVar[frozenset[str]] = frozenset()
    has_teacher = False
    needs_answer = True

    def teacher_views(self, sample: Sample, step: int) -> list[View]:
        """Return no views."""
        return []


type Reward = Callable[[str, Row], float]

METHODS: dict[str, type[Method]] = CHOICES["method"]
REWARDS: dict[str, Reward] = CHOICES["reward"]


def register_method[M: type[Method]](name: str) -> Callable[[M], M]:
    """Return a decorator that makes a subclass of Method the choice `name` of --method."""

    def register(method: M) -> M:
        METHODS[name] = method
        return method

    return register


def register_reward(name: str) -> Callable[[Reward], Reward]:
    """Return a decorator that makes `function(response_text, row) -> float` the choice `name` of --reward."""

    def register(reward: Reward) -> Reward:
        REWARDS[name] = reward
        return reward

    return register


@register_reward("correct")
def _correctness_reward(text: str, row: Row) -> float:
    """Return 1 if the response gives the row's answer, and 0 if it does not or cannot be read."""
    return 1.0 if solves(text, row) is True else 0.0
