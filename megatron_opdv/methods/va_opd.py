"""VA-OPD: reverse KL, weighted towards the responses and tokens that need the image's detail.

The positive view is the text and images that the teacher is shown: by default, the student's own.
"""

from __future__ import annotations

import logging
import math
from typing import TYPE_CHECKING, ClassVar

from megatron_opdv.config.settings import Settings
from megatron_opdv.data.types import View
from megatron_opdv.data.views import Sample, pixelated, positive_view
from megatron_opdv.methods.base import Head, Method, Scores, register_method

if TYPE_CHECKING:
    from torch import Tensor

    from megatron_opdv.loss import HeadOutput

log = logging.getLogger(__name__)

TOP_ONE_IN = 5  # one token in this many, rounded up, shares half of a response's weight
# Without this minimum, rounding differences between equal responses would be scaled up to whole z-scores.
MIN_STD = 1e-3


@register_method("va-opd")
class VaOpd(Method):
    """A token's visual advantage is its log-probability on the image less that on a pixelated copy."""

    uses = Method.uses - {"jsd_alpha"} | {"positive_view"}
    defaults: ClassVar = {"positive_view": "original"}

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        # With either flag, the teacher may see more pixels, or be loaded with other weights than the
        # student's.
        teacher_may_differ = settings.teacher_max_pixels or settings.load
        if settings.positive_view == "original" and not teacher_may_differ:
            log.warning(
                "va-opd's teacher starts as the student and sees the same image, so the loss starts at zero. "
                "Give it more to see with --positive-view zoom or --teacher-max-pixels."
            )

    def teacher_views(self, sample: Sample, step: int) -> list[View]:
        """Return the positive view and its pixelated copy."""
        view = positive_view(self.settings.positive_view, sample)
        return [view, pixelated(view)]

    def token_weights(self, scores: Scores) -> list[Tensor]:
        """Weight responses by the softmax of their z-scored mean advantage, and tokens by their rank.

        A token's advantage is the teacher's log-probability on the image less that on a pixelated copy.
        """
        import torch

        advantages = scores.margins
        means = torch.stack([advantage.mean() for advantage in advantages])
        z_scores = (means - means.mean()) / means.std(correction=0).clamp(min=MIN_STD)
        response_weights = len(advantages) * z_scores.softmax(0)  # their mean is 1
        return [
            response_weight * _weights_by_rank(advantage)
            for response_weight, advantage in zip(response_weights, advantages, strict=True)
        ]

    def loss(self, head: Head) -> HeadOutput:
        """Use the reverse KL divergence."""
        return head.distill(self.settings.distill_top_k, alpha=1.0)


def _weights_by_rank(advantage: Tensor) -> Tensor:
    """Return token weights [length] with mean 1, half of whose sum goes to the most advantaged tokens.

    Those are the top one in TOP_ONE_IN. A response of one token has no others, and gets the weight 1.
    """
    length = len(advantage)
    top_count = math.ceil(length / TOP_ONE_IN)
    if length == top_count:
        return advantage.new_ones(length)
    weights = advantage.new_full((length,), length / 2 / (length - top_count))
    top_tokens = advantage.argsort(descending=True, stable=True)[:top_count]
    weights[top_tokens] = length / 2 / top_count
    return weights
