"""Vision-OPD: the Positive Teacher alone, on every token.

That is the teacher on its positive view, which shows more than the student sees, such as a zoomed crop.
"""

from megatron_opdv.data.types import View
from megatron_opdv.data.views import Sample, positive_view
from megatron_opdv.methods.base import Method, register_method


@register_method("vision-opd")
class VisionOpd(Method):
    """On-policy distillation from the positive view, with no negative view and no trust region."""

    uses = Method.uses | {"positive_view"}

    def teacher_views(self, sample: Sample, step: int) -> list[View]:
        """Return the positive view alone."""
        return [positive_view(self.settings.positive_view, sample)]
