"""OPSD: the teacher sees the student's image, and the answer as a hint."""

from megatron_opdv.data.types import View
from megatron_opdv.data.views import Sample, hint_view
from megatron_opdv.methods.base import Method, register_method


@register_method("opsd")
class Opsd(Method):
    """On-policy self-distillation from a teacher that is told the answer."""

    needs_answer = True

    def teacher_views(self, sample: Sample, step: int) -> list[View]:
        """Return the student's view, with the row's answer after the question."""
        return [hint_view(sample)]
