"""The training methods, and the names that a --plugin file needs to add a method, a view or a reward."""

from megatron_opdv.data.types import Row, View
from megatron_opdv.data.views import Sample, register_negative_view, register_positive_view
from megatron_opdv.methods import (  # noqa: F401  (they register)
    blink_opd,
    grpo,
    json_kd,
    opd_v,
    opsd,
    seq_kd,
    sft,
    va_opd,
    vision_opd,
)
from megatron_opdv.methods.base import Head, Method, Scores, register_method, register_reward
from megatron_opdv.methods.opd_v import OpdV

__all__ = [
    "Head",
    "Method",
    "OpdV",
    "Row",
    "Sample",
    "Scores",
    "View",
    "register_method",
    "register_negative_view",
    "register_positive_view",
    "register_reward",
]
