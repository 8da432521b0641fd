"""GRPO: the clipped policy gradient of a response's reward less its group's mean."""

from statistics import mean
from typing import ClassVar

import torch
from torch import Tensor

from megatron_opdv.loss import HeadOutput
from megatron_opdv.methods.base import REWARDS, Head, Scores, WithoutTeacher, register_method


@register_method("grpo")
class Grpo(WithoutTeacher):
    uses = frozenset({"reward"})
    defaults: ClassVar = {"lr": 1e-6}

    def token_weights(self, scores: Scores) -> list[Tensor]:
        rewards = [float(REWARDS[self.settings.reward](text, scores.row)) for text in scores.texts]
        return [
            torch.full((n,), reward - mean(rewards))
            for n, reward in zip(scores.lengths, rewards, strict=True)
        ]

    def loss(self, head: Head) -> HeadOutput:
        return head.policy(clip=(0.2, 0.28))
