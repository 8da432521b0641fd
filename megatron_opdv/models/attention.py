"""Shared-prefix attention with no mask: each segment attends to itself, and a response to its prompt too."""

from __future__ import annotations

from typing import Any

import torch
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor, nn

from megatron_opdv.models.attention_kernels import attend, attend_backward
from megatron_opdv.models.segments import Segments


class SegmentAttention(nn.Module):
    """The core attention of Megatron's SelfAttention, for one packed row."""

    def __init__(self, *, attn_mask_type: AttnMaskType, **_: Any) -> None:
        super().__init__()
        self.causal = attn_mask_type == AttnMaskType.causal

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, _mask: None, *, packed_seq_params: Segments, **_: Any
    ) -> Tensor:
        out = segment_attention(q.squeeze(1), k.squeeze(1), v.squeeze(1), packed_seq_params, self.causal)
        return out.reshape(len(out), 1, -1)


def segment_attention(q: Tensor, k: Tensor, v: Tensor, segments: Segments, causal: bool = True) -> Tensor:
    return _Attention.apply(q.contiguous(), k.contiguous(), v.contiguous(), segments, causal)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, segments: Segments, causal: bool) -> Tensor:
        out, lse = attend(q, k, v, segments.all, segments.all, causal)
        if segments.parents:
            n = segments.prompts.total
            shared, shared_lse = attend(q[n:], k[:n], v[:n], segments.groups, segments.prompts, False)
            share = torch.sigmoid(shared_lse - lse[n:])[..., None]
            out[n:] = torch.lerp(out[n:].float(), shared.float(), share)
            lse[n:] = torch.logaddexp(lse[n:], shared_lse)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.segments, ctx.causal = segments, causal
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, out, lse), segments, grad = ctx.saved_tensors, ctx.segments, grad.contiguous()
        dq, dk, dv = attend_backward(grad, q, k, v, out, lse, segments.all, segments.all, ctx.causal)
        if segments.parents:
            n = segments.prompts.total
            shared = attend_backward(
                grad[n:], q[n:], k[:n], v[:n], out[n:], lse[n:], segments.groups, segments.prompts, False
            )
            for total, part in zip((dq[n:], dk[:n], dv[:n]), shared, strict=True):
                total.add_(part)
        return dq, dk, dv, None, None
