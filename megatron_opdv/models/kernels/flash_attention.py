"""PyTorch's fused attention kernels over spans of a row, with the log-sum-exp that lets results be merged.

Tensors are [tokens, heads, size]; a log-sum-exp is [tokens, heads]. Query span i attends to key span i.
This module is the AttentionKernel that runs wherever no other was chosen.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from megatron_opdv.models.kernels.segments import Spans

aten = torch.ops.aten


def attend(
    q: Tensor, k: Tensor, v: Tensor, queries: Spans, keys: Spans, causal: bool
) -> tuple[Tensor, Tensor]:
    if has_flash(q):
        out, lse, *_ = aten._flash_attention_forward(
            q, k, v, *span_arguments(queries, keys), 0.0, causal, False
        )
        return out, lse.T
    spans = zip(_split(q, queries), _split(k, keys), _split(v, keys), strict=True)
    outs, lses = zip(*(attend_batch(*span, causal) for span in spans), strict=True)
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
    """The gradients of q, k and v. `out` and `lse` may cover more keys; these then get their share."""
    if has_flash(q):
        seed, unused = torch.zeros(2, dtype=torch.uint64, device=q.device), q.new_empty(0)
        return aten._flash_attention_backward(
            grad, q, k, v, out, lse.T.contiguous(), *span_arguments(queries, keys), 0.0, causal, seed, unused
        )
    inputs = (grad, queries), (q, queries), (k, keys), (v, keys), (out, queries), (lse, queries)
    grads = [_span_backward(causal, *span) for span in zip(*(_split(*each) for each in inputs), strict=True)]
    return tuple(_join(parts) for parts in zip(*grads, strict=True))


def has_flash(q: Tensor) -> bool:
    """Whether FlashAttention 2 takes this tensor."""
    return q.is_cuda and q.dtype != torch.float32


def span_arguments(queries: Spans, keys: Spans) -> tuple[Tensor, Tensor, int, int]:
    # With a longest query of 1 the kernel takes a special path, which our checks do not cover.
    return queries.offsets, keys.offsets, max(2, queries.longest), keys.longest


def _split(tensor: Tensor, spans: Spans) -> tuple[Tensor, ...]:
    return tensor[None].transpose(1, 2).split(spans.lengths, dim=2)


def _join(parts: tuple[Tensor, ...]) -> Tensor:
    return torch.cat([part[0].transpose(0, 1) for part in parts])


def attend_batch(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    """Here tensors are [batch, heads, tokens, size]."""
    if not q.is_cuda:
        return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal)
    out, lse, *_ = aten._scaled_dot_product_efficient_attention(
        q, _widen(k, q), _widen(v, q), None, True, 0.0, causal
    )
    return out, lse[..., : q.shape[2]]


def _span_backward(
    causal: bool, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
) -> tuple[Tensor, ...]:
    if not q.is_cuda:
        return aten._scaled_dot_product_flash_attention_for_cpu_backward(grad, q, k, v, out, lse, 0.0, causal)
    lse = pad(
        lse, (0, -lse.shape[-1] % 32), value=torch.inf
    ).contiguous()  # as that kernel's forward leaves it
    seed = torch.zeros((), dtype=torch.long)
    dq, dk, dv, _ = aten._scaled_dot_product_efficient_attention_backward(
        grad,
        q,
        _widen(k, q),
        _widen(v, q),
        None,
        out,
        lse,
        seed,
        seed,
        0.0,
        [True, True, True, False],
        causal,
    )
    return dq, *(each.unflatten(1, (k.shape[1], -1)).sum(2) for each in (dk, dv))


def _widen(keys: Tensor, q: Tensor) -> Tensor:
    """CUDA's float32 kernel wants a key head for each query head."""
    return keys if keys.shape[1] == q.shape[1] else keys.repeat_interleave(q.shape[1] // keys.shape[1], dim=1)
