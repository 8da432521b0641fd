"""OPD-V: learn from the Positive Teacher where it likes a token better than the Negative Teacher does."""

from torch import Tensor

from megatron_opdv.data.types import View
from megatron_opdv.data.views import Sample, negative_view, positive_view
from megatron_opdv.methods.base import Method, Scores, register_method


@register_method("opd-v")
class OpdV(Method):
    uses = Method.uses | {"positive_view", "negative_view"}

    def teacher_views(self, sample: Sample, step: int) -> list[View]:
        positive = positive_view(self.settings.positive_view, sample)
        return [
            positive,
            negative_view(self.settings.negative_view, sample, positive, self.settings.seed, step),
        ]

    def token_weights(self, scores: Scores) -> list[Tensor]:
        return [margin.clamp(min=0) for margin in scores.margins]
