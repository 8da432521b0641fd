"""Sequence-level distillation: the student learns the answer that the teacher gives on its own view.

It suits a small model that often reads the wrong place. On such a student's own responses the teacher can
say only that they are wrong, and the quickest way to agree is to stop reading the image.
"""

from typing import Any, ClassVar

from megatron_opdv.methods.base import register_method
from megatron_opdv.methods.vision_opd import VisionOpd


@register_method("seq-kd")
class SeqKd(VisionOpd):
    """Forward KL from a frozen, sharpened teacher, on that teacher's greedy response."""

    teacher_responds = True
    defaults: ClassVar[dict[str, Any]] = {
        "rollouts_per_prompt": 1,
        "jsd_alpha": 0.0,  # forward KL, whose gradient stays large where the student is far off
        "teacher_temperature": 0.5,
        "teacher_ema_rate": 0.0,
    }
