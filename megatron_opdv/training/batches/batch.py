"""What flows through a step."""

import hashlib
from dataclasses import dataclass, field

import torch
from torch import Tensor

from megatron_opdv.data.types import Prompt, Row
from megatron_opdv.rollout.protocol import Response


@dataclass(frozen=True, eq=False, kw_only=True)
class KeyedPrompt(Prompt):
    """A prompt as the feature cache wants it."""

    key: bytes  # a hash of its pixels
    recurs: bool  # whether those may come again; a negative or a degraded view's do not

    @staticmethod
    def of(prompt: Prompt, recurs: bool) -> "KeyedPrompt":
        digest = hashlib.sha256()
        for tensor in prompt.pixels.values():
            digest.update(str(tensor.shape).encode())
            digest.update(tensor.contiguous().view(torch.uint8).numpy().data)
        return KeyedPrompt(prompt.view, prompt.token_ids, prompt.pixels, key=digest.digest(), recurs=recurs)


@dataclass(eq=False)
class Group:
    """One prompt, the teacher's views of it, and its responses: the unit of all work."""

    slot: int  # its place among the prompts of its step
    row: Row
    prompt: Prompt
    views: list[Prompt]  # equal views are one object
    responses: list[Response] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)

    @property
    def lengths(self) -> list[int]:
        return [len(response.token_ids) for response in self.responses]


@dataclass(frozen=True)
class Batch:
    step: int
    groups: list[Group]  # this data-parallel replica's
    responses: int  # of all replicas
    tokens: int  # of all replicas' responses
    stale: bool  # drawn before the last update


@dataclass(frozen=True)
class Target:
    """What the student learns from, for each response token of a group. Only the last stage has it."""

    weights: Tensor  # on the host, before the step's mean
    margins: Tensor | None  # on the host
    teacher_hidden: Tensor | None
    teacher_lse: Tensor | None


@dataclass(frozen=True)
class Targets:
    of: dict[Group, Target]
    teacher_head: Tensor | None  # the weight that makes logits of the teacher's hidden states


@dataclass(frozen=True)
class Stats:
    """What a training step found, the same on every rank."""

    sums: dict[str, float]  # over all replicas
    gap: float | None  # between the sampler's log-probabilities and the student's
    drifted: bool  # whether that gap kept the step from being applied
    lr: float
    grad_norm: float
    updated: bool
    expert_load: dict[str, float | None]  # empty without experts
