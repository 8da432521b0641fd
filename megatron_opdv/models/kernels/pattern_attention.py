"""Shared-prefix attention with a sliding window, or with images whose tokens attend both ways.

A "packed row" is one long sequence of all its prompts, then all their responses. A `Pattern` says which
keys a token sees, and `calls_for` cuts that into kernel calls that need no mask. "Rows" are token indices.
"""

from typing import Any

import torch
from torch import Tensor

from megatron_opdv.models.kernels.attention import kernel_for, segment_attention
from megatron_opdv.models.kernels.choice import AttentionKernel
from megatron_opdv.models.kernels.merge import merge
from megatron_opdv.models.kernels.patterns import CAUSAL, Calls, Pattern, calls_for
from megatron_opdv.models.kernels.segments import Segments


def pattern_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segments: Segments,
    pattern: Pattern,
    kernel: AttentionKernel | None = None,
) -> Tensor:
    """Compute causal attention over a packed row, as changed by `pattern`.

    The other arguments and the result are those of `segment_attention`.
    """
    if pattern == CAUSAL:
        return segment_attention(q, k, v, segments, kernel=kernel)
    calls = calls_for(segments, pattern, q.device)
    return _PatternAttention.apply(
        q.contiguous(), k.contiguous(), v.contiguous(), calls, kernel_for(q, kernel)
    )


class _PatternAttention(torch.autograd.Function):
    """The calls of a pattern. The rows that they gather are not kept for the backward pass."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, calls: Calls, kernel: AttentionKernel) -> Tensor:
        """Compute sliding-window or two-way image attention as several kernel calls with no mask.

        The first call is causal within each window-sized chunk. Each further call adds keys for some of
        the queries, and is merged into their rows by its log-sum-exp.
        """
        out, lse = kernel.attend(q, k, v, calls.chunks, calls.chunks, causal=True)
        lse = lse.contiguous()
        for query_rows, key_rows, queries, keys, causal in calls.others:
            call_q = q.index_select(0, query_rows)
            call_k, call_v = _gather(key_rows, k, v)
            call_out, call_lse = kernel.attend(call_q, call_k, call_v, queries, keys, causal)
            earlier_out, earlier_lse = _gather(query_rows, out, lse)
            merged_out, merged_lse = merge(earlier_out, earlier_lse, call_out, call_lse.contiguous())
            out.index_copy_(0, query_rows, merged_out)
            lse.index_copy_(0, query_rows, merged_lse)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.calls = calls
        ctx.kernel = kernel
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Run the backward pass of each call with the merged output and log-sum-exp, and add the results."""
        q, k, v, out, lse = ctx.saved_tensors
        grad = grad.contiguous()
        chunks = ctx.calls.chunks
        dq, dk, dv = ctx.kernel.attend_backward(grad, q, k, v, out, lse, chunks, chunks, causal=True)
        # A prompt's key may get a share from each response, and 16 bits would round every sum.
        dk = dk.float()
        dv = dv.float()
        for query_rows, key_rows, queries, keys, causal in ctx.calls.others:
            call_dq, call_dk, call_dv = ctx.kernel.attend_backward(
                *_gather(query_rows, grad, q),
                *_gather(key_rows, k, v),
                *_gather(query_rows, out, lse),
                queries,
                keys,
                causal,
            )
            dq.index_add_(0, query_rows, call_dq)
            dk.index_add_(0, key_rows, call_dk.float())
            dv.index_add_(0, key_rows, call_dv.float())
        return dq, dk.to(k.dtype), dv.to(v.dtype), None, None


def _gather(rows: Tensor, *tensors: Tensor) -> list[Tensor]:
    """Return a copy of these rows of each tensor."""
    return [tensor.index_select(0, rows) for tensor in tensors]
