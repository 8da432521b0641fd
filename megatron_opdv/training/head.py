"""The student's output head over one pack, as a method's `loss` gets it.

A pack is a packed micro-batch of groups, and a group is one prompt with its responses. A view is one prompt
on which the teacher scored those responses.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron_opdv.errors import UserError
from megatron_opdv.loss import HeadOutput, distill, policy_loss
from megatron_opdv.training.batches.batch import Target


@dataclass(frozen=True)
class PackHead:
    """Implements `methods.Head` with the fused losses, for the R response tokens of a pack.

    Attributes:
        hidden: The student's hidden states that predict them, [R, hidden].
        weight: This rank's shard of the student's output layer, [vocabulary shard, hidden].
        teacher_weight: The same of the teacher, if there is one.
        targets: What the teacher gave each of the pack's groups.
        labels: The tokens' ids, [R].
        token_weights: Each token's weight in the whole step's loss, [R].
        old_logprobs: The sampler's log-probabilities [R], if it drew them before the last update.
        options: The losses' keyword arguments on how the vocabulary is sharded and the gradient is kept.
    """

    hidden: Tensor
    weight: Tensor
    teacher_weight: Tensor | None
    targets: list[Target]
    labels: Tensor
    token_weights: Tensor
    old_logprobs: Tensor | None
    options: dict[str, Any]

    def distill(self, top_k: int, alpha: float) -> HeadOutput:
        """Return the weighted top-k divergence from the teacher's target.

        `top_k` of the student's likeliest tokens are compared one by one. `alpha` is the teacher's share of
        the Jensen-Shannon mixture. Raises UserError if there is no teacher, or some group has no teacher's
        states.
        """
        hidden = [target.teacher_hidden for target in self.targets if target.teacher_hidden is not None]
        lse = [target.teacher_lse for target in self.targets if target.teacher_lse is not None]
        if self.teacher_weight is None or len(hidden) != len(self.targets):
            raise UserError("a method that distils must have a teacher, and give it a view of every row.")
        hidden = [states.to(self.hidden.device, non_blocking=True) for states in hidden]
        coefficients = None
        # A teacher that caps its logits keeps each view's states apart, and the loss mixes their logits. All
        # groups are then given the shape [response tokens, views, hidden].
        if any(target.teacher_coefficients is not None for target in self.targets):
            hidden = [states.view(len(states), -1, states.shape[-1]) for states in hidden]
            coefficients = torch.cat([self._coefficients_of(target) for target in self.targets])
        return distill(
            self.hidden,
            self.weight,
            torch.cat(hidden),
            self.teacher_weight,
            self.token_weights,
            token_ids=self.labels,
            teacher_lse=torch.cat(lse) if len(lse) == len(hidden) else None,
            teacher_logit_cap=self.targets[0].teacher_logit_cap,
            teacher_coefficients=coefficients,
            rollout_logprobs=self.old_logprobs,
            top_k=top_k,
            alpha=alpha,
            **self.options,
        )

    def _coefficients_of(self, target: Target) -> Tensor:
        """Return a group's coefficients, [response tokens, views]. With none, its one view counts once."""
        if target.teacher_coefficients is not None:
            return target.teacher_coefficients
        return self.token_weights.new_ones(len(target.weights), 1)

    def policy(self, clip: tuple[float, float] | None = None) -> HeadOutput:
        """Return the weighted policy-gradient loss of the tokens; with `clip`, PPO's clipped one."""
        return policy_loss(
            self.hidden,
            self.weight,
            self.labels,
            self.token_weights,
            old_logprobs=self.old_logprobs if clip else None,
            clip=clip,
            **self.options,
        )
