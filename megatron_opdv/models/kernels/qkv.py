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


def split_qkv(qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, for a model with neither RoPE nor QK norm."""
    queries, keys, values = qkv.split([qkv.shape[2] - 2, 1, 1], dim=2)
    return queries.flatten(1, 2), keys.squeeze(2), values.squeeze(2)


@fused(switch="rope", linear=True)
def split_and_rotate(qkv: Tensor, rotation: Tensor) -> tuple[Tensor, ...]:
    """Queries, keys and values, for a model with RoPE and no QK norm."""
    queries, keys, values = split_qkv(qkv)
    return (
        _rotate(queries, rotation).to(qkv.dtype),
        _rotate(keys, rotation).to(qkv.dtype),
        _own_copy(values),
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
    """Queries, keys and values, and if `gated` the queries' gates, for a model with QK norm and RoPE."""

    def norm_and_rotate(heads: Tensor, weight: Tensor) -> Tensor:
        scale = 1 + weight.float() if zero_centred else weight.float()
        normed = functional.rms_norm(heads.float(), scale.shape, scale, eps)
        return _rotate(normed.flatten(1, 2), rotation).to(qkv.dtype)

    query_heads = (qkv.shape[2] - 2) // (2 if gated else 1)
    gate_heads = query_heads if gated else 0
    queries, gates, keys, values = qkv.split([query_heads, gate_heads, 1, 1], dim=2)
    results = (
        norm_and_rotate(queries, query_weight),
        norm_and_rotate(keys, key_weight),
        _own_copy(values.squeeze(2)),
    )
    return (*results, _own_copy(gates).flatten(1, 2)) if gated else results


def _rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    """Turn the first 2 * pairs channels of each head. Channel i is paired with channel i + pairs."""
    cos, sin = rotation.split(1, dim=1)
    pairs = rotation.shape[2]
    first, second, rest = heads.split([pairs, pairs, heads.shape[2] - 2 * pairs], dim=2)
    pieces = [first * cos - second * sin, second * cos + first * sin]
    if rest.shape[2]:
        pieces.append(rest.float())
    return torch.cat(pieces, dim=2)


def _own_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
