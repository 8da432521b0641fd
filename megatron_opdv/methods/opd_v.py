"""OPD-V: learn from the Positive Teacher where it likes a token better than the Negative Teacher does."""

from torch import Tensor

from megatron_opdv.data.types import View
from megatron_opdv.data.views import Sample, opd_v_views
from megatron_opdv.methods.base import Method, Scores, register_method


@register_method("opd-v")
class OpdV(Method):
    uses = Method.uses | {"student_view", "positive_view", "negative_view"}

    def teacher_views(self, sample: Sample, step: int) -> list[View]:
        return opd_v_views(self.settings, sample, step)

    def token_weights(self, scores: Scores) -> list[Tensor]:
        return [margin.clamp(min=0) for margin in scores.margins]
