"""Supervised fine-tuning: cross-entropy on the row's answer."""

from __future__ import annotations

from typing import TYPE_CHECKING

from megatron_opdv.methods.base import Head, WithoutTeacher, register_method

if TYPE_CHECKING:
    from megatron_opdv.loss import HeadOutput


@register_method("sft")
class Sft(WithoutTeacher):
    """The supervised baseline. It samples nothing."""

    samples = False

    def loss(self, head: Head) -> HeadOutput:
        """Use the cross-entropy of the answer's tokens."""
        return head.policy()
