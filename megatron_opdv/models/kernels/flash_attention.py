"""PyTorch's fused attention kernels over spans of a row, with the log-sum-exp that lets results be merged.

This module is the `AttentionKernel` that runs wherever no other was chosen, and that protocol in choice.py
gives the shapes. 16-bit tensors on a GPU take one call of FlashAttention 2 for all spans. Others, and heads
too wide for it, take one call for each span: of the memory-efficient kernel on a GPU, and of PyTorch's flash
kernel on a CPU.

A "row" is several sequences packed end to end along the token axis, and its "spans" are those sequences.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from megatron_opdv.models.kernels.segments import Spans

aten = torch.ops.aten

MAX_HEAD_SIZE = 256  # of FlashAttention
_NO_DROPOUT = 0.0


def attend(
    q: Tensor, k: Tensor, v: Tensor, queries: Spans, keys: Spans, causal: bool
) -> tuple[Tensor, Tensor]:
    """Attend from query span i to key span i. Return the output, like `q`, and its log-sum-exp."""
    if can_use_flash(q):
        return_debug_mask = False
        out, lse, *_ = aten._flash_attention_forward(
            q, k, v, *span_arguments(queries, keys), _NO_DROPOUT, causal, return_debug_mask
        )
        return out, lse.T

    outs = []
    lses = []
    for span_q, span_k, span_v in zip(_split(q, queries), _split(k, keys), _split(v, keys), strict=True):
        out, lse = attend_batch(span_q, span_k, span_v, causal)
        outs.append(out)
        lses.append(lse)
    return _join(outs), _join(lses)


def attend_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    queries: Spans,
    keys: Spans,
    causal: bool,
) -> tuple[Tensor, ...]:
    """Return the gradients of q, k and v, given `grad`, the gradient of `attend`'s output.

    `out` and `lse` may be merged from attention to more keys than `k`. The results are then the part of
    the gradients that comes through these keys.
    """
    if can_use_flash(q):
        seed = torch.zeros(2, dtype=torch.uint64, device=q.device)  # required, though there is no dropout
        unused = q.new_empty(0)
        spans = span_arguments(queries, keys)
        return aten._flash_attention_backward(
            grad, q, k, v, out, lse.T.contiguous(), *spans, _NO_DROPOUT, causal, seed, unused
        )

    inputs_by_span = zip(
        _split(grad, queries),
        _split(q, queries),
        _split(k, keys),
        _split(v, keys),
        _split(out, queries),
        _split(lse, queries),
        strict=True,
    )
    dqs = []
    dks = []
    dvs = []
    for span_grad, span_q, span_k, span_v, span_out, span_lse in inputs_by_span:
        dq, dk, dv = _attend_batch_backward(span_grad, span_q, span_k, span_v, span_out, span_lse, causal)
        dqs.append(dq)
        dks.append(dk)
        dvs.append(dv)
    return _join(dqs), _join(dks), _join(dvs)


def can_use_flash(q: Tensor) -> bool:
    """Return whether FlashAttention 2 takes this tensor: 16-bit heads, not too wide, on a GPU."""
    return q.is_cuda and q.dtype != torch.float32 and q.shape[-1] <= MAX_HEAD_SIZE


def span_arguments(queries: Spans, keys: Spans) -> tuple[Tensor, Tensor, int, int]:
    """Return FlashAttention 2's `cum_seq_q`, `cum_seq_k`, `max_q` and `max_k` for these spans."""
    # With a longest query of 1 the kernel takes a special path, which our checks do not cover.
    return queries.offsets, keys.offsets, max(2, queries.longest), keys.longest


def attend_batch(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    """Attend within a batch of sequences of one length, without FlashAttention 2.

    Args:
        q: [batch, heads, queries, head size].
        k: [batch, key heads, keys, head size].
        v: Like `k`.
        causal: Whether query i sees only the keys up to i.

    Returns:
        The output, like `q`, and the log-sum-exp of each query's scores, [batch, heads, queries].
    """
    if not q.is_cuda:
        return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, _NO_DROPOUT, causal)
    heads = q.shape[1]
    out, lse, *_ = aten._scaled_dot_product_efficient_attention(
        q,
        _repeat_heads(k, heads),
        _repeat_heads(v, heads),
        None,  # attn_bias
        True,  # compute_log_sumexp
        _NO_DROPOUT,
        causal,
    )
    return out, lse[..., : q.shape[2]]  # the kernel pads it


def _attend_batch_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool
) -> tuple[Tensor, ...]:
    """The gradients of `attend_batch` in q, k and v, given its results and the gradient of `out`."""
    if not q.is_cuda:
        return aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad, q, k, v, out, lse, _NO_DROPOUT, causal
        )
    heads = q.shape[1]
    padding = -lse.shape[-1] % 32  # as the kernel's forward pass leaves it
    padded_lse = pad(lse, (0, padding), value=torch.inf).contiguous()
    seed = torch.zeros((), dtype=torch.long)
    dq, dk, dv, _ = aten._scaled_dot_product_efficient_attention_backward(
        grad,
        q,
        _repeat_heads(k, heads),
        _repeat_heads(v, heads),
        None,  # attn_bias
        out,
        padded_lse,
        seed,  # philox_seed
        seed,  # philox_offset
        _NO_DROPOUT,
        [True, True, True, False],  # grad_input_mask: all but the bias
        causal,
    )
    by_key_head = (k.shape[1], -1)  # sums the gradients of a key head's copies
    return dq, dk.unflatten(1, by_key_head).sum(2), dv.unflatten(1, by_key_head).sum(2)


def _split(tensor: Tensor, spans: Spans) -> tuple[Tensor, ...]:
    """From [tokens, heads, ...] to a view [1, heads, span's tokens, ...] of each span."""
    return tensor[None].transpose(1, 2).split(spans.lengths, dim=2)


def _join(parts: list[Tensor]) -> Tensor:
    """The inverse of `_split`, to [tokens, heads, ...]."""
    return torch.cat([part[0].transpose(0, 1) for part in parts])


def _repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    """Repeat keys or values [batch, key heads, ...] to `heads`. The efficient kernel has no shared heads."""
    key_heads = tensor.shape[1]
    if key_heads == heads:
        return tensor
    return tensor.repeat_interleave(heads // key_heads, dim=1)
