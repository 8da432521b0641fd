"""Plain formulas in place of the operations that only CUDA has, with their kernels' demands and layouts."""

from itertools import pairwise

import torch

aten = torch.ops.aten


def _spans(q, k, v, q_offsets, k_offsets, most_q, most_k, used_keys=None):
    assert q.dtype == k.dtype == v.dtype == torch.bfloat16 and q.shape[2] % 8 == 0
    assert q_offsets.dtype == k_offsets.dtype == torch.int32
    assert all(each.stride(2) == 1 for each in (q, k, v))
    assert q_offsets.diff().max() <= most_q and k_offsets.diff().max() <= most_k
    key_ranges = list(pairwise(k_offsets.tolist()))
    if used_keys is not None:
        assert used_keys.dtype == torch.int32 and (used_keys <= k_offsets.diff()).all()
        key_ranges = [
            (start, start + int(used)) for (start, _), used in zip(key_ranges, used_keys, strict=True)
        ]
    for rows, columns in zip(pairwise(q_offsets.tolist()), key_ranges, strict=True):
        if rows[0] < rows[1]:
            yield slice(*rows), slice(*columns)


def _heads_first(*tensors):
    return (each[None].transpose(1, 2).float() for each in tensors)


def attend(q, k, v, spans, causal):
    """Rows outside every span are left as the kernel finds them."""
    out, lse = torch.full_like(q, torch.nan), torch.full((q.shape[1], len(q)), torch.nan)
    for rows, columns in _spans(q, k, v, *spans):
        inputs = _heads_first(q[rows], k[columns], v[columns])
        own, lse[:, rows] = (
            each[0] for each in aten._scaled_dot_product_flash_attention_for_cpu(*inputs, 0, causal)
        )
        out[rows] = own.transpose(0, 1)
    return out, lse


def attend_backward(grad, q, k, v, out, lse, spans, causal):
    assert lse.shape == (q.shape[1], len(q)) and lse.is_contiguous() and lse.dtype == torch.float32
    grads = [torch.full_like(each, torch.nan) for each in (q, k, v)]
    for rows, columns in _spans(q, k, v, *spans):
        inputs = _heads_first(grad[rows], q[rows], k[columns], v[columns], out[rows])
        own = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *inputs, lse[None, :, rows], 0, causal
        )
        for whole, place, part in zip(grads, (rows, columns, columns), own, strict=True):
            whole[place] = part[0].transpose(0, 1)
    return tuple(grads)


def flash(q, k, v, *rest, seqused_k=None):
    return *attend(q, k, v, (*rest[:4], seqused_k), rest[5]), *(torch.empty(0) for _ in range(3))


def flash_backward(grad, q, k, v, out, lse, *rest):
    return attend_backward(grad, q, k, v, out, lse, rest[:4], rest[5])


def cudnn(q, k, v, bias, wants_lse, dropout=0.0, causal=False):
    """Tensors are [batch, heads, tokens, size], and the log-sum-exp is [batch, heads, tokens, 1]."""
    assert wants_lse and q.dtype == torch.bfloat16 and all(each.stride(3) == 1 for each in (q, k, v))
    out, lse = aten._scaled_dot_product_flash_attention_for_cpu(q.float(), k.float(), v.float(), 0, causal)
    seeds = torch.empty((), dtype=torch.long), torch.empty((), dtype=torch.long)
    return out.to(q.dtype), lse.contiguous()[..., None], None, None, q.shape[2], k.shape[2], *seeds, None


def cudnn_backward(grad, q, k, v, out, lse, *rest):
    assert lse.shape == (*q.shape[:3], 1) and lse.is_contiguous() and grad.stride() == out.stride()
    inputs = (each.float() for each in (grad, q, k, v, out))
    grads = aten._scaled_dot_product_flash_attention_for_cpu_backward(*inputs, lse[..., 0], 0, rest[-1])
    return tuple(each.to(q.dtype) for each in grads)


def efficient(q, k, v, bias, wants_lse, dropout=0.0, causal=False):
    assert q.shape[1] == k.shape[1] and wants_lse
    assert all(each.stride(3) == 1 and each.stride(2) % 8 == 0 for each in (q, k, v))
    out, lse = aten._scaled_dot_product_flash_attention_for_cpu(q.float(), k.float(), v.float(), 0, causal)
    lse = torch.nn.functional.pad(lse, (0, -q.shape[2] % 32), value=torch.nan)
    return out.to(q.dtype), lse, torch.empty(0), torch.empty(0)


def efficient_backward(grad, q, k, v, bias, out, lse, seed, offset, dropout, wanted, causal=False):
    assert lse.shape[2] % 32 == 0 and lse.is_contiguous()
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return *backward(grad, q, k, v, out, lse[..., : q.shape[2]], 0, causal), None


def mm(left, right, out_dtype, *, out):
    assert left.dtype == right.dtype
    return out.copy_(left.float() @ right.float())


def addmm(start, left, right, out_dtype, *, alpha=1, out):
    return out.copy_(start + alpha * (left.float() @ right.float()))


def rms_norm(x, shape, weight, eps):
    scale = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return (x * scale * weight).to(x.dtype), scale


def rms_norm_backward(grad, x, shape, scale, weight, wanted):
    unit, pulled = x * scale, grad.float() * weight
    to_x = scale * (pulled - unit * (pulled * unit).mean(-1, keepdim=True))
    return to_x.to(x.dtype), (grad * unit).flatten(0, -2).sum(0).to(weight.dtype)


def layer_norm(x, shape, weight, bias, eps):
    out, *statistics = aten.native_layer_norm(x.float(), shape, weight.float(), bias.float(), eps)
    return out.to(x.dtype), *statistics


def layer_norm_backward(grad, x, shape, mean, scale, weight, bias, wanted):
    inputs = grad.float(), x.float(), shape, mean, scale, weight.float(), bias.float(), wanted
    return tuple(
        each if each is None else each.to(x.dtype) for each in aten.native_layer_norm_backward(*inputs)
    )


CUDA_ONLY = {
    aten._flash_attention_forward.default: flash,
    aten._flash_attention_backward.default: flash_backward,
    aten._scaled_dot_product_cudnn_attention.default: cudnn,
    aten._scaled_dot_product_cudnn_attention_backward.default: cudnn_backward,
    aten._scaled_dot_product_efficient_attention.default: efficient,
    aten._scaled_dot_product_efficient_attention_backward.default: efficient_backward,
    aten.mm.dtype: lambda left, right, kind: mm(
        left, right, kind, out=torch.empty(len(left), right.shape[1])
    ),
    aten.mm.dtype_out: mm,
    aten.addmm.dtype_out: addmm,
    aten._fused_rms_norm.default: rms_norm,
    aten._fused_rms_norm_backward.default: rms_norm_backward,
    aten.native_layer_norm.default: layer_norm,
    aten.native_layer_norm_backward.default: layer_norm_backward,
}
