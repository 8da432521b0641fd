"""Splits the output of Megatron's QKV projection into heads, with the QK norm and RoPE fused in.

`qkv` is [tokens, key heads, heads per key head, size]. Along its third dimension lie the query heads that
share a key head, then their gates if the model has any, then the key, and then the value.
`rotation` is [tokens, 2, pairs]: the cosines and the sines of RoPE, in float32.
The results are contiguous, [tokens, heads, size].
"""

import torch
from torch import Tensor
from torch.nn import functional

from megatron_opdv.models.kernels.fusion import fused
from megatron_opdv.models.kernels.pointwise import over_rms


def split_qkv(qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Split `qkv` into queries, keys and values, for a model with neither RoPE nor QK norm."""
    queries_per_key = qkv.shape[2] - 2
    queries, keys, values = qkv.split([queries_per_key, 1, 1], dim=2)
    return queries.flatten(1, 2), keys.squeeze(2), values.squeeze(2)


@fused(switch="rope", linear=True)
def split_and_rotate(qkv: Tensor, rotation: Tensor) -> tuple[Tensor, ...]:
    """Split `qkv` into queries, keys and values, and apply RoPE to the first two. There is no QK norm."""
    queries, keys, values = split_qkv(qkv)
    return (
        _rotate(queries, rotation).to(qkv.dtype),
        _rotate(keys, rotation).to(qkv.dtype),
        _contiguous_copy(values),
    )


@fused(switch="rope")
def split_norm_and_rotate(
    qkv: Tensor,
    rotation: Tensor,
    *,
    query_weight: Tensor,
    key_weight: Tensor,
    eps: float,
    zero_centred: bool,
    gated: bool,
) -> tuple[Tensor, ...]:
    """Split `qkv` into heads, and apply RMSNorm and then RoPE to the queries and the keys.

    Args:
        qkv: [tokens, key heads, heads per key head, size].
        rotation: RoPE's cosines and sines, [tokens, 2, pairs].
        query_weight: The scale of the queries' norm, [size].
        key_weight: The scale of the keys' norm, [size].
        eps: The norms' epsilon.
        zero_centred: Whether a norm's scale is 1 + its weight.
        gated: Whether `qkv` holds a gate for each query head.

    Returns:
        The queries, keys and values, and if `gated` the gates. Each is [tokens, its heads, size].
    """

    def norm_and_rotate(heads: Tensor, weight: Tensor) -> Tensor:
        scale = 1 + weight.float() if zero_centred else weight.float()
        normed = functional.rms_norm(heads.float(), scale.shape, scale, eps)
        return _rotate(normed.flatten(1, 2), rotation).to(qkv.dtype)

    query_and_gate_heads = qkv.shape[2] - 2
    gate_heads = query_and_gate_heads // 2 if gated else 0
    query_heads = query_and_gate_heads - gate_heads
    queries, gates, keys, values = qkv.split([query_heads, gate_heads, 1, 1], dim=2)
    results = (
        norm_and_rotate(queries, query_weight),
        norm_and_rotate(keys, key_weight),
        _contiguous_copy(values.squeeze(2)),
    )
    if not gated:
        return results
    return (*results, _contiguous_copy(gates).flatten(1, 2))


@fused(switch="rope")
def split_and_norm_all(
    qkv: Tensor,
    rotation: Tensor,
    *,
    query_weight: Tensor,
    key_weight: Tensor,
    eps: float,
    values_from_keys: bool,
) -> tuple[Tensor, ...]:
    """Like `split_norm_and_rotate`, but the values get an RMSNorm too, and the scores are not to be scaled.

    With `values_from_keys`, `qkv` holds no value: that is the key before its norm and RoPE.

    This is Gemma 4's form. The values' norm has no weight. The attention kernels always divide scores by
    sqrt(size), so the queries are multiplied by that here.
    """
    query_heads = qkv.shape[2] - (1 if values_from_keys else 2)
    queries = qkv[:, :, :query_heads].flatten(1, 2)
    keys = qkv[:, :, query_heads]
    values = qkv[:, :, -1]
    return (
        _unscaled_queries(queries, rotation, query_weight, eps),
        _rotate(over_rms(keys, eps) * key_weight, rotation).to(qkv.dtype),
        over_rms(values, eps).to(qkv.dtype),
    )


@fused(switch="rope")
def norm_and_rotate_unscaled(queries: Tensor, rotation: Tensor, *, weight: Tensor, eps: float) -> Tensor:
    """Apply RMSNorm and RoPE to `queries`, [tokens, heads, size], and multiply them by sqrt(size).

    That cancels the kernels' scale, as Gemma 4 does not scale its scores. It is for a layer that reuses an
    earlier layer's keys and values, and so projects only queries.
    """
    return _unscaled_queries(queries, rotation, weight, eps)


def _unscaled_queries(queries: Tensor, rotation: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Apply RMSNorm and RoPE, and undo the kernels' scale of 1 / sqrt(size) before anything is rounded."""
    scale = weight.float() * queries.shape[2] ** 0.5
    return _rotate(over_rms(queries, eps) * scale, rotation).to(queries.dtype)


def _rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    """Apply RoPE to `heads` [tokens, heads, size], with a float32 result.

    Only the first 2 * pairs channels are rotated. Channel i is paired with channel i + pairs.
    """
    cos, sin = rotation.split(1, dim=1)
    pairs = rotation.shape[2]
    first, second, rest = heads.split([pairs, pairs, heads.shape[2] - 2 * pairs], dim=2)
    pieces = [first * cos - second * sin, second * cos + first * sin]
    if rest.shape[2]:
        pieces.append(rest.float())
    return torch.cat(pieces, dim=2)


def _contiguous_copy(tensor: Tensor) -> Tensor:
    """A copy that shares no memory with `tensor`. `contiguous()` may return a view, of all of `qkv`."""
    return tensor.clone(memory_format=torch.contiguous_format)
