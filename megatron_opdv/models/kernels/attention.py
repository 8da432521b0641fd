"""Shared-prefix attention with no mask: each segment attends to itself, and a response to its prompt too.

A "packed row" is one long sequence of all its prompts, then all their responses; each is a "segment".
`segments.groups` has one span for each prompt, over all of its responses. `lse` is the log-sum-exp of a
query's scores.
"""

from typing import Any

import torch
from torch import Tensor

from megatron_opdv.models.kernels import flash_attention
from megatron_opdv.models.kernels.choice import AttentionKernel, chosen
from megatron_opdv.models.kernels.merge import merge
from megatron_opdv.models.kernels.segments import Segments, Spans


def segment_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segments: Segments,
    causal: bool = True,
    kernel: AttentionKernel | None = None,
) -> Tensor:
    """Compute attention over a packed row, in which each response also attends to its whole prompt.

    Args:
        q: [tokens, heads, head size].
        k: [tokens, key heads, head size].
        v: Like `k`.
        segments: Where the prompts and the responses are in the row.
        causal: Whether a token sees only the tokens up to itself in its own segment.
        kernel: What runs 16-bit tensors on a GPU. The default is the one chosen at start-up.

    Returns:
        The output, like `q`.
    """
    kernel = kernel_for(q, kernel)
    return _Attention.apply(q.contiguous(), k.contiguous(), v.contiguous(), segments, causal, kernel)


def kernel_for(q: Tensor, preferred: AttentionKernel | None) -> AttentionKernel:
    """Return the attention kernel for these queries: `preferred`, or else the one chosen at start-up.

    Tensors that FlashAttention cannot take, such as float32 or CPU ones, always get PyTorch's own.
    """
    if not flash_attention.can_use_flash(q):
        return flash_attention
    head_size = q.shape[2]
    return preferred or chosen.attention.get(head_size, flash_attention)


class _Attention(torch.autograd.Function):
    """Three calls of a kernel: prompts to themselves, responses to themselves, and responses to prompts.

    The prompts are the row's first `n` tokens. Being few and long, they get a call of their own.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, segments: Segments, causal: bool, kernel: AttentionKernel
    ) -> Tensor:
        """Attend within each segment, and from each response to its prompt. Return the output, like `q`.

        A response's two results are merged by their log-sum-exps.
        """
        prompts = segments.prompts
        responses = segments.responses
        n = prompts.total  # the prompts' tokens come first, and the responses' after them
        out, lse = kernel.attend(q[:n], k[:n], v[:n], prompts, prompts, causal)
        if segments.parents:  # there are responses
            own_out, own_lse = kernel.attend(q[n:], k[n:], v[n:], responses, responses, causal)
            shared_out, shared_lse = kernel.attend(
                q[n:], k[:n], v[:n], segments.groups, prompts, causal=False
            )
            response_out, response_lse = merge(own_out, own_lse, shared_out, shared_lse)
            out = torch.cat([out, response_out])
            lse = torch.cat([lse, response_lse])
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.segments = segments
        ctx.causal = causal
        ctx.kernel = kernel
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Run the backward pass of each call with the merged output and log-sum-exp, and add the results."""
        q, k, v, out, lse = ctx.saved_tensors
        segments = ctx.segments
        prompts = segments.prompts
        responses = segments.responses
        prompt_rows = slice(None, prompts.total)
        response_rows = slice(prompts.total, None)
        grad = grad.contiguous()

        def gradients(
            query_rows: slice, key_rows: slice, queries: Spans, keys: Spans, causal: bool
        ) -> tuple[Tensor, ...]:
            return ctx.kernel.attend_backward(
                grad[query_rows],
                q[query_rows],
                k[key_rows],
                v[key_rows],
                out[query_rows],
                lse[query_rows],
                queries,
                keys,
                causal,
            )

        dq, dk, dv = gradients(prompt_rows, prompt_rows, prompts, prompts, ctx.causal)
        if segments.parents:  # there are responses
            own_dq, own_dk, own_dv = gradients(response_rows, response_rows, responses, responses, ctx.causal)
            shared_dq, shared_dk, shared_dv = gradients(
                response_rows, prompt_rows, segments.groups, prompts, causal=False
            )
            dq = torch.cat([dq, own_dq.add_(shared_dq)])
            dk = torch.cat([dk.add_(shared_dk), own_dk])
            dv = torch.cat([dv.add_(shared_dv), own_dv])
        return dq, dk, dv, None, None, None
