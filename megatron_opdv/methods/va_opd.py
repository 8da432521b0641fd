"""VA-OPD: reverse KL, weighted towards the responses and tokens that need the image's detail."""

import logging
from typing import ClassVar

import torch
from torch import Tensor

from megatron_opdv.config.settings import Settings
from megatron_opdv.data.types import View
from megatron_opdv.data.views import Sample, pixelated, positive_view
from megatron_opdv.loss import HeadOutput
from megatron_opdv.methods.base import Head, Method, Scores, register_method

log = logging.getLogger(__name__)

TOP_ONE_IN = 5  # this share of a response's tokens, rounded up, gets half of its weight


@register_method("va-opd")
class VaOpd(Method):
    uses = Method.uses - {"jsd_alpha"} | {"positive_view"}
    defaults: ClassVar = {"positive_view": "original"}

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if settings.positive_view == "original" and not (settings.teacher_max_pixels or settings.load):
            log.warning(
                "va-opd's teacher starts as the student and sees the same image, so the loss starts at zero. "
                "Give it more to see with --positive-view zoom or --teacher-max-pixels."
            )

    def teacher_views(self, sample: Sample, step: int) -> list[View]:
        view = positive_view(self.settings.positive_view, sample)
        return [view, pixelated(view)]

    def token_weights(self, scores: Scores) -> list[Tensor]:
        advantages = scores.margins
        means = torch.stack([advantage.mean() for advantage in advantages])
        # Without the floor, rounding differences between equal responses would be scaled up to whole units.
        shares = ((means - means.mean()) / means.std(correction=0).clamp(min=1e-3)).softmax(0)
        return [len(shares) * share * _spread(each) for share, each in zip(shares, advantages, strict=True)]

    def loss(self, head: Head) -> HeadOutput:
        return head.distill(self.settings.distill_top_k, alpha=1.0)


def _spread(advantage: Tensor) -> Tensor:
    """Weights with a mean of 1."""
    length, top = len(advantage), -(-len(advantage) // TOP_ONE_IN)
    if length == top:
        return torch.ones(length)
    weights = torch.full((length,), length / 2 / (length - top))
    weights[advantage.argsort(descending=True, stable=True)[:top]] = length / 2 / top
    return weights
