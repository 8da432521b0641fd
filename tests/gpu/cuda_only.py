"""Plain formulas in place of the operations that only CUDA has, with their kernels' demands and layouts.

Each function in CUDA_ONLY takes the arguments of the ATen operation that it stands in for.
"""

from itertools import pairwise
from typing import NamedTuple

import torch

aten = torch.ops.aten
cpu_attention = aten._scaled_dot_product_flash_attention_for_cpu
cpu_attention_backward = aten._scaled_dot_product_flash_attention_for_cpu_backward


class VarlenSpans(NamedTuple):
    """FlashAttention's description of the sequences in a packed row."""

    q_offsets: torch.Tensor
    k_offsets: torch.Tensor
    max_q: int
    max_k: int
    used_keys: torch.Tensor | None = None  # how many of each span's keys are read, if not all


def _checked_slices(q, k, v, spans):
    """Assert what FlashAttention demands. Yield the query rows and key rows of each span that has queries."""
    assert q.dtype == k.dtype == v.dtype == torch.bfloat16 and q.shape[2] % 8 == 0
    assert q.shape[2] <= 256
    assert spans.q_offsets.dtype == spans.k_offsets.dtype == torch.int32
    assert all(tensor.stride(2) == 1 for tensor in (q, k, v))
    key_counts = spans.k_offsets.diff()
    assert spans.q_offsets.diff().max() <= spans.max_q and key_counts.max() <= spans.max_k
    if spans.used_keys is not None:
        assert spans.used_keys.dtype == torch.int32 and (spans.used_keys <= key_counts).all()
        key_counts = spans.used_keys

    query_ranges = pairwise(spans.q_offsets.tolist())
    key_starts = spans.k_offsets.tolist()[:-1]
    for (start, stop), key_start, key_count in zip(
        query_ranges, key_starts, key_counts.tolist(), strict=True
    ):
        if start < stop:
            yield slice(start, stop), slice(key_start, key_start + key_count)


def _as_batches(*tensors):
    """Each tensor from [tokens, heads, size] to float32 [1, heads, tokens, size]."""
    return [tensor[None].transpose(1, 2).float() for tensor in tensors]


def attend(q, k, v, spans, causal):
    """FlashAttention's output and log-sum-exp [heads, tokens]. Rows outside every span are left as NaN."""
    out = torch.full_like(q, torch.nan)
    lse = torch.full((q.shape[1], len(q)), torch.nan)
    for query_rows, key_rows in _checked_slices(q, k, v, spans):
        inputs = _as_batches(q[query_rows], k[key_rows], v[key_rows])
        span_out, span_lse = cpu_attention(*inputs, 0, causal)
        out[query_rows] = span_out[0].transpose(0, 1)
        lse[:, query_rows] = span_lse[0]
    return out, lse


def attend_backward(grad, q, k, v, out, lse, spans, causal):
    """FlashAttention's gradients of q, k and v. Rows outside every span are left as NaN."""
    assert lse.shape == (q.shape[1], len(q)) and lse.is_contiguous() and lse.dtype == torch.float32
    dq = torch.full_like(q, torch.nan)
    dk = torch.full_like(k, torch.nan)
    dv = torch.full_like(v, torch.nan)
    for query_rows, key_rows in _checked_slices(q, k, v, spans):
        inputs = _as_batches(grad[query_rows], q[query_rows], k[key_rows], v[key_rows], out[query_rows])
        span_dq, span_dk, span_dv = cpu_attention_backward(*inputs, lse[None, :, query_rows], 0, causal)
        dq[query_rows] = span_dq[0].transpose(0, 1)
        dk[key_rows] = span_dk[0].transpose(0, 1)
        dv[key_rows] = span_dv[0].transpose(0, 1)
    return dq, dk, dv


def flash(q, k, v, q_offsets, k_offsets, max_q, max_k, dropout, causal, debug_mask, *, seqused_k=None):
    """FlashAttention 2. Its last three results, which we do not use, are empty."""
    out, lse = attend(q, k, v, VarlenSpans(q_offsets, k_offsets, max_q, max_k, seqused_k), causal)
    return out, lse, torch.empty(0), torch.empty(0), torch.empty(0)


def flash_backward(grad, q, k, v, out, lse, q_offsets, k_offsets, max_q, max_k, dropout, causal, *seeds):
    """FlashAttention 2's backward pass."""
    return attend_backward(grad, q, k, v, out, lse, VarlenSpans(q_offsets, k_offsets, max_q, max_k), causal)


def cudnn(q, k, v, bias, wants_lse, dropout=0.0, causal=False):
    """cuDNN's attention over [batch, heads, tokens, size]. Its log-sum-exp is [batch, heads, tokens, 1]."""
    assert wants_lse and q.dtype == torch.bfloat16
    assert all(tensor.stride(3) == 1 for tensor in (q, k, v))
    out, lse = cpu_attention(q.float(), k.float(), v.float(), 0, causal)
    seed = torch.empty((), dtype=torch.long)
    offset = torch.empty((), dtype=torch.long)
    return (
        out.to(q.dtype),
        lse.contiguous()[..., None],
        None,
        None,
        q.shape[2],
        k.shape[2],
        seed,
        offset,
        None,
    )


def cudnn_backward(grad, q, k, v, out, lse, *rest):
    """The backward pass of cuDNN's attention."""
    assert lse.shape == (*q.shape[:3], 1) and lse.is_contiguous() and grad.stride() == out.stride()
    causal = rest[-1]
    inputs = [tensor.float() for tensor in (grad, q, k, v, out)]
    gradients = cpu_attention_backward(*inputs, lse[..., 0], 0, causal)
    return tuple(gradient.to(q.dtype) for gradient in gradients)


def efficient(q, k, v, bias, wants_lse, dropout=0.0, causal=False):
    """The memory-efficient attention, which pads its log-sum-exp to a multiple of 32 queries."""
    assert q.shape[1] == k.shape[1] and wants_lse
    assert all(tensor.stride(3) == 1 and tensor.stride(2) % 8 == 0 for tensor in (q, k, v))
    out, lse = cpu_attention(q.float(), k.float(), v.float(), 0, causal)
    lse = torch.nn.functional.pad(lse, (0, -q.shape[2] % 32), value=torch.nan)
    return out.to(q.dtype), lse, torch.empty(0), torch.empty(0)


def efficient_backward(grad, q, k, v, bias, out, lse, seed, offset, dropout, wanted, causal=False):
    """The backward pass of the memory-efficient attention."""
    assert lse.shape[2] % 32 == 0 and lse.is_contiguous()
    dq, dk, dv = cpu_attention_backward(grad, q, k, v, out, lse[..., : q.shape[2]], 0, causal)
    return dq, dk, dv, None


def mm(left, right, out_dtype, *, out=None):
    """A product of 16-bit matrices with a float32 result."""
    assert left.dtype == right.dtype
    product = left.float() @ right.float()
    return product if out is None else out.copy_(product)


def addmm(start, left, right, out_dtype, *, alpha=1, out):
    """A product of 16-bit matrices, added to the float32 `start`."""
    return out.copy_(start + alpha * (left.float() @ right.float()))


def rms_norm(x, shape, weight, eps):
    """The fused RMSNorm, which keeps one float32 scale a row for its backward pass."""
    scale = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return (x * scale * weight).to(x.dtype), scale


def rms_norm_backward(grad, x, shape, scale, weight, wanted):
    """The fused RMSNorm's gradients of `x` and `weight`."""
    normed = x * scale
    normed_grad = grad.float() * weight
    x_grad = scale * (normed_grad - normed * (normed_grad * normed).mean(-1, keepdim=True))
    weight_grad = (grad * normed).flatten(0, -2).sum(0)
    return x_grad.to(x.dtype), weight_grad.to(weight.dtype)


def layer_norm(x, shape, weight, bias, eps):
    """LayerNorm, with float32 statistics as on CUDA."""
    out, mean, scale = aten.native_layer_norm(x.float(), shape, weight.float(), bias.float(), eps)
    return out.to(x.dtype), mean, scale


def layer_norm_backward(grad, x, shape, mean, scale, weight, bias, wanted):
    """LayerNorm's backward pass, from float32 statistics."""
    gradients = aten.native_layer_norm_backward(
        grad.float(), x.float(), shape, mean, scale, weight.float(), bias.float(), wanted
    )
    return tuple(None if gradient is None else gradient.to(x.dtype) for gradient in gradients)


CUDA_ONLY = {
    aten._flash_attention_forward.default: flash,
    aten._flash_attention_backward.default: flash_backward,
    aten._scaled_dot_product_cudnn_attention.default: cudnn,
    aten._scaled_dot_product_cudnn_attention_backward.default: cudnn_backward,
    aten._scaled_dot_product_efficient_attention.default: efficient,
    aten._scaled_dot_product_efficient_attention_backward.default: efficient_backward,
    aten.mm.dtype: mm,
    aten.mm.dtype_out: mm,
    aten.addmm.dtype_out: addmm,
    aten._fused_rms_norm.default: rms_norm,
    aten._fused_rms_norm_backward.default: rms_norm_backward,
    aten.native_layer_norm.default: layer_norm,
    aten.native_layer_norm_backward.default: layer_norm_backward,
}
