"""Shared-prefix attention with no mask: each segment attends to itself, and a response to its prompt too."""

from typing import Any

import torch
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor, nn

from megatron_opdv.models.kernels.flash_attention import attend, attend_backward
from megatron_opdv.models.kernels.segments import Segments


class SegmentAttention(nn.Module):
    """The core attention of Megatron's SelfAttention, for one packed row."""

    def __init__(self, *, attn_mask_type: AttnMaskType, **_: Any) -> None:
        super().__init__()
        self.causal = attn_mask_type == AttnMaskType.causal

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, _mask: None, *, packed_seq_params: Any, **_: Any
    ) -> Tensor:
        q, k, v = q.squeeze(1), k.squeeze(1), v.squeeze(1)
        if isinstance(packed_seq_params, Segments):
            context, heads = packed_seq_params.context, q.shape[1]
            q, k, v = (context.to_heads(each, heads) for each in (q, k, v))
            out = context.to_tokens(segment_attention(q, k, v, packed_seq_params, self.causal), heads)
        else:  # a sampler's cache
            out = packed_seq_params.attend(self, q, k, v)
        return out.reshape(len(out), 1, -1)


def segment_attention(q: Tensor, k: Tensor, v: Tensor, segments: Segments, causal: bool = True) -> Tensor:
    return _Attention.apply(q.contiguous(), k.contiguous(), v.contiguous(), segments, causal)


def merge(first: Tensor, first_lse: Tensor, second: Tensor, second_lse: Tensor) -> Tensor:
    """Attention over two sets of keys, from that over each."""
    share = torch.sigmoid(second_lse - first_lse)[..., None]
    return torch.lerp(first.float(), second.float(), share).to(first.dtype)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, segments: Segments, causal: bool) -> Tensor:
        # Prompts go apart from responses: being few and long, they suit another kernel.
        n, prompts, responses = segments.prompts.total, segments.prompts, segments.responses
        out, lse = attend(q[:n], k[:n], v[:n], prompts, prompts, causal)
        if segments.parents:
            own, own_lse = attend(q[n:], k[n:], v[n:], responses, responses, causal)
            shared, shared_lse = attend(q[n:], k[:n], v[:n], segments.groups, prompts, False)
            out = torch.cat([out, merge(own, own_lse, shared, shared_lse)])
            lse = torch.cat([lse, torch.logaddexp(own_lse, shared_lse)])
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.segments, ctx.causal = segments, causal
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        segments, causal, grad = ctx.segments, ctx.causal, grad.contiguous()
        n, prompts, responses = segments.prompts.total, segments.prompts, segments.responses
        grads = attend_backward(grad[:n], q[:n], k[:n], v[:n], out[:n], lse[:n], prompts, prompts, causal)
        if not segments.parents:
            return *grads, None, None
        own = attend_backward(grad[n:], q[n:], k[n:], v[n:], out[n:], lse[n:], responses, responses, causal)
        shared = attend_backward(
            grad[n:], q[n:], k[:n], v[:n], out[n:], lse[n:], segments.groups, prompts, False
        )
        for total, part in zip((own[0], *grads[1:]), shared, strict=True):
            total.add_(part)
        return *map(torch.cat, zip(grads, own, strict=True)), None, None
