"""GRPO: the clipped policy gradient of a response's reward less its group's mean."""

from __future__ import annotations

from statistics import mean
from typing import TYPE_CHECKING, ClassVar

from megatron_opdv.methods.base import REWARDS, Head, Scores, WithoutTeacher, register_method

if TYPE_CHECKING:
    from torch import Tensor

    from megatron_opdv.loss import HeadOutput

# PPO's ratio is clipped to [1 - CLIP_BELOW, 1 + CLIP_ABOVE]. The wider upper side is DAPO's "clip-higher".
CLIP_BELOW = 0.2
CLIP_ABOVE = 0.28


@register_method("grpo")
class Grpo(WithoutTeacher):
    """Reinforcement learning on --reward, with each prompt's mean reward as the baseline."""

    uses = frozenset({"reward"})
    defaults: ClassVar = {"lr": 1e-6}

    def token_weights(self, scores: Scores) -> list[Tensor]:
        """Give every token its response's advantage: the reward less the mean over the prompt's responses."""
        import torch

        reward_of = REWARDS[self.settings.reward]
        rewards = [float(reward_of(text, scores.row)) for text in scores.texts]
        baseline = mean(rewards)
        return [
            torch.full((length,), reward - baseline)
            for length, reward in zip(scores.lengths, rewards, strict=True)
        ]

    def loss(self, head: Head) -> HeadOutput:
        """Use the clipped policy gradient."""
        return head.policy(clip=(CLIP_BELOW, CLIP_ABOVE))
