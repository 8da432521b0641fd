"""OPD-V: learn from the Positive Teacher where it likes a token better than the Negative Teacher does.

Both are one model on different views. The positive view shows more than the student sees, such as a zoomed
crop. The negative view is by default that image with a part masked. A token's margin is its log-probability
on the first less that on the second.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from megatron_opdv.data.types import View
from megatron_opdv.data.views import Sample, opd_v_views
from megatron_opdv.methods.base import Method, Scores, register_method

if TYPE_CHECKING:
    from torch import Tensor


@register_method("opd-v")
class OpdV(Method):
    """The paper's method: distillation from the positive view, weighted by each token's margin."""

    uses = Method.uses | {"positive_view", "negative_view"}

    def teacher_views(self, sample: Sample, step: int) -> list[View]:
        """Return the positive view, and the negative view that is made from it for this step."""
        return opd_v_views(self.settings, sample, step)

    def token_weights(self, scores: Scores) -> list[Tensor]:
        """Weight each token by max(0, its log-probability on the positive view less that on the negative)."""
        return [margin.clamp(min=0) for margin in scores.margins]
