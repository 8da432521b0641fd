"""BlinkOPD: the target is the teacher on its positive view, moved away from what it says with eyes closed.

"Eyes open" is the positive view, such as a zoomed crop, and "eyes closed" is the same prompt with its visual
tokens dropped. The teacher's "first glance" is its own greedy answer with eyes open.
"""

from dataclasses import replace
from typing import Any, ClassVar

from megatron_opdv.data.types import View
from megatron_opdv.data.views import Sample
from megatron_opdv.methods.base import Scores, register_method
from megatron_opdv.methods.vision_opd import VisionOpd


@register_method("blink-opd")
class BlinkOpd(VisionOpd):
    """Distils softmax(log p_open + gain * (log p_open - log p_closed)) on every token, from a frozen teacher.

    A response's gain is --contrast-gain, times --first-glance-gain if its answer is not the teacher's own.
    """

    uses = VisionOpd.uses | {"contrast_gain", "first_glance_gain"}
    distilled_views = 2
    defaults: ClassVar[dict[str, Any]] = {"teacher_ema_rate": 0.0}

    @property
    def teacher_glances(self) -> bool:
        """Whether a response's gain depends on the teacher's own answer."""
        return self.settings.contrast_gain > 0 and self.settings.first_glance_gain != 1

    def teacher_views(self, sample: Sample, step: int) -> list[View]:
        """Return the positive view, and the same with every visual token left out."""
        (eyes_open,) = super().teacher_views(sample, step)
        # With no image to drop, both views are the same, and the contrast cancels.
        if not eyes_open.images:
            return [eyes_open, eyes_open]
        return [eyes_open, replace(eyes_open, drop_fraction=1.0)]

    def view_coefficients(self, scores: Scores) -> list[list[float]]:
        """Return each response's coefficients: 1 + gain for the view with images, -gain for that without.

        The gain is --contrast-gain, times --first-glance-gain if the response disagrees with the teacher's
        own answer. If no glance was taken, every response counts as agreeing.
        """
        agreements = scores.agrees_with_glance or [True] * len(scores.lengths)
        coefficients = []
        for agrees in agreements:
            gain = self.settings.contrast_gain
            if not agrees:
                gain *= self.settings.first_glance_gain
            coefficients.append([1 + gain, -gain])
        return coefficients
