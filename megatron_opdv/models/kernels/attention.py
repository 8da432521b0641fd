"""Shared-prefix attention with no mask: each segment attends to itself, and a response to its prompt too."""

from typing import Any

import torch
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor, nn

from megatron_opdv.models.kernels import flash_attention
from megatron_opdv.models.kernels.choice import AttentionKernel, chosen
from megatron_opdv.models.kernels.merge import merge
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


def segment_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segments: Segments,
    causal: bool = True,
    kernel: AttentionKernel | None = None,
) -> Tensor:
    """Attention over a packed row, [tokens, heads, size], by `kernel` or the one chosen at start-up."""
    if not flash_attention.has_flash(q):
        kernel = flash_attention
    elif kernel is None:
        kernel = chosen.attention.get(q.shape[2], flash_attention)
    return _Attention.apply(q.contiguous(), k.contiguous(), v.contiguous(), segments, causal, kernel)


class _Attention(torch.autograd.Function):
    """The first `n` tokens are the prompts. Being few and long, they get a call of their own."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, segments: Segments, causal: bool, kernel: AttentionKernel
    ) -> Tensor:
        prompts = segments.prompts
        responses = segments.responses
        n = prompts.total
        out, lse = kernel.attend(q[:n], k[:n], v[:n], prompts, prompts, causal)
        if segments.parents:
            to_themselves = kernel.attend(q[n:], k[n:], v[n:], responses, responses, causal)
            to_prompts = kernel.attend(q[n:], k[:n], v[:n], segments.groups, prompts, False)
            response_out, response_lse = merge(*to_themselves, *to_prompts)
            out = torch.cat([out, response_out])
            lse = torch.cat([lse, response_lse])
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.settings = segments, causal, kernel
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        segments, causal, kernel = ctx.settings
        prompts = segments.prompts
        responses = segments.responses
        n = prompts.total
        grad = grad.contiguous()

        def gradients(query_rows: slice, key_rows: slice, *spans_and_mask: Any) -> tuple[Tensor, ...]:
            inputs = q[query_rows], k[key_rows], v[key_rows], out[query_rows], lse[query_rows]
            return kernel.attend_backward(grad[query_rows], *inputs, *spans_and_mask)

        prompt_rows = slice(None, n)
        dq, dk, dv = gradients(prompt_rows, prompt_rows, prompts, prompts, causal)
        if segments.parents:
            response_rows = slice(n, None)
            own_dq, own_dk, own_dv = gradients(response_rows, response_rows, responses, responses, causal)
            shared_dq, shared_dk, shared_dv = gradients(
                response_rows, prompt_rows, segments.groups, prompts, False
            )
            dq = torch.cat([dq, own_dq.add_(shared_dq)])
            dk = torch.cat([dk.add_(shared_dk), own_dk])
            dv = torch.cat([dv.add_(shared_dv), own_dv])
        return dq, dk, dv, None, None, None
