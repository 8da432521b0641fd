"""Supervised fine-tuning: cross-entropy on the row's answer."""

from megatron_opdv.loss import HeadOutput
from megatron_opdv.methods.base import Head, WithoutTeacher, register_method


@register_method("sft")
class Sft(WithoutTeacher):
    samples = False

    def loss(self, head: Head) -> HeadOutput:
        return head.policy()
