"""What flows through a step.

A view is the text and images that a model is shown, and a prompt is a view as token ids and pixels. The
teacher's positive view shows more than the student's, such as a zoomed crop; its negative view hides that.
The teacher's first glance is its own greedy answer on the positive view.
"""

import hashlib
from dataclasses import dataclass, field

import torch
from torch import Tensor

from megatron_opdv.data.types import Prompt, Row
from megatron_opdv.rollout.protocol import Response


@dataclass(frozen=True, eq=False, kw_only=True)
class KeyedPrompt(Prompt):
    """A prompt whose image features can be looked up in the feature cache.

    Attributes:
        key: A hash of its pixels.
        recurs: Whether the same pixels may come again. Those of a negative view do not.
    """

    key: bytes
    recurs: bool

    @staticmethod
    def of(prompt: Prompt, recurs: bool) -> "KeyedPrompt":
        """Return `prompt` with a hash of the shapes and bytes of its pixel tensors."""
        digest = hashlib.sha256()
        for tensor in prompt.pixels.values():
            as_bytes = tensor.contiguous().view(torch.uint8)
            digest.update(str(tensor.shape).encode())
            digest.update(as_bytes.numpy().data)
        return KeyedPrompt(prompt.view, prompt.token_ids, prompt.pixels, key=digest.digest(), recurs=recurs)


@dataclass(eq=False)
class Group:
    """One prompt, the teacher's views of it, and its responses: the unit of all work.

    Attributes:
        slot: Its index among the prompts of its step.
        row: The data row that it was made from.
        prompt: What the student is shown.
        views: What the teacher is shown, the positive view first. Equal views are one object.
        responses: Empty until they are drawn.
        texts: The decoded text of each response.
        agrees_with_glance: For each response, whether it gives the answer of the teacher's first glance.
            None if the method takes no glance.
    """

    slot: int
    row: Row
    prompt: Prompt
    views: list[Prompt]
    responses: list[Response] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    agrees_with_glance: list[bool] | None = None

    @property
    def lengths(self) -> list[int]:
        """The number of tokens in each response."""
        return [len(response.token_ids) for response in self.responses]


@dataclass(frozen=True)
class Batch:
    """What one data-parallel replica trains on in one step.

    Attributes:
        step: Counted from 1.
        groups: This replica's groups.
        responses: The number of responses, summed over all replicas.
        tokens: The number of response tokens, summed over all replicas.
        stale: Whether the responses were drawn before the last update of the weights.
    """

    step: int
    groups: list[Group]
    responses: int
    tokens: int
    stale: bool


@dataclass(frozen=True)
class Target:
    """What the student learns from, for each response token of a group. Only the last stage has it.

    Attributes:
        weights: Each token's weight in the loss, before the step's mean. [response tokens], on the host.
        margins: The positive view's log-probability less the negative's. [response tokens], on the host.
        teacher_hidden: What the teacher's head turns into the target's logits, [response tokens, hidden].
            It is a `host_copy`, so upload it to read it.
        teacher_lse: The log-sum-exp of those logits, [response tokens]. If None, the loss computes it.
        teacher_logit_cap: The teacher's cap on its logits, if it has one.
        teacher_coefficients: [response tokens, views], where the loss must mix the views' capped logits.
            `teacher_hidden` is then [response tokens, views, hidden].
    """

    weights: Tensor
    margins: Tensor | None
    teacher_hidden: Tensor | None
    teacher_lse: Tensor | None
    teacher_logit_cap: float | None = None
    teacher_coefficients: Tensor | None = None


@dataclass(frozen=True)
class Targets:
    """The targets of a batch.

    Attributes:
        by_group: The target of each group.
        teacher_head: The output layer's weight, which makes logits of the teacher's hidden states.
    """

    by_group: dict[Group, Target]
    teacher_head: Tensor | None


@dataclass(frozen=True)
class Stats:
    """What a training step found, the same on every rank.

    Attributes:
        sums: The step's counters by name, such as its loss, summed over all replicas.
        gap: The mean difference between the sampler's log-probabilities and the student's, if it is known.
        drifted: Whether that gap kept the step from being applied.
        lr: The step's learning rate.
        grad_norm: The gradient's norm, before clipping.
        updated: Whether the weights were changed.
        expert_load: Metrics of how evenly the experts were used. Empty for a model without experts.
    """

    sums: dict[str, float]
    gap: float | None
    drifted: bool
    lr: float
    grad_norm: float
    updated: bool
    expert_load: dict[str, float | None]
