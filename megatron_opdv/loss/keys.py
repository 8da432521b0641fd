"""Sort keys for an exact top K. csrc/common.cuh has the same encoding.

A candidate for the top K is one int64 key. Its high half holds the logit's bits, reordered to sort as
integers, and its low half the complement of the token id. Keys are distinct, so ties go to the lower id
however the vocabulary is sharded.
"""

import torch
from torch import Tensor

ABSENT_LOGIT = -1e30  # stands for no token; finite, so that 0 * ABSENT_LOGIT is 0
NO_KEY = -(2**63)  # stands for no candidate, and sorts below every key
_LOW_BITS = 2**31 - 1
_TILE = 32  # consecutive logits that `top_keys` ranks by their maximum


def pack_keys(logits: Tensor, ids: Tensor) -> Tensor:
    """Join float32 logits and their int64 token ids into keys of the same shape.

    A key is an int64 with the logit in its high half and the id's complement in its low half. So keys sort by
    logit, and among equal logits the lower id ranks higher.
    """
    bits = (logits + 0.0).view(torch.int32)  # adding 0.0 turns -0.0 into 0.0
    return _reorder_bits(bits).long() << 32 | (_LOW_BITS - ids)


def ids_of(keys: Tensor) -> Tensor:
    """Return the token id that each int64 key from `pack_keys` holds in its low half."""
    return _LOW_BITS - (keys & _LOW_BITS)


def logits_of(keys: Tensor) -> Tensor:
    """Return the float32 logit in the high half of each key from `pack_keys`, or ABSENT_LOGIT for NO_KEY."""
    bits = (keys >> 32).int()
    logits = _reorder_bits(bits).view(torch.float32)
    return logits.masked_fill(keys == NO_KEY, ABSENT_LOGIT)


def top_keys(logits: Tensor, k: int) -> Tensor:
    """Return the keys of the k largest of each row of `logits` [rows, width], as [rows, k], best first.

    A key holds a logit and its column (see `pack_keys`). A tile is 32 consecutive logits. Only the k tiles
    with the largest maxima, and the logits after the last whole tile, can hold the top k. So only those are
    ranked, which is faster than ranking the whole row.
    """
    rows, width = logits.shape
    tiles = width // _TILE
    ids = torch.arange(width, device=logits.device).expand(rows, -1)
    if tiles > k:
        tiled_width = tiles * _TILE
        maxima = logits[:, :tiled_width].unflatten(1, (tiles, _TILE)).amax(2)
        best_tiles = pack_keys(maxima, ids[:, :tiles]).topk(k, sorted=False).indices
        ids_in_best_tiles = best_tiles[..., None] * _TILE + ids[0, :_TILE]
        ids = torch.cat([ids_in_best_tiles.flatten(1), ids[:, tiled_width:]], 1)
    return pack_keys(logits.gather(1, ids), ids).topk(k).values


def _reorder_bits(bits: Tensor) -> Tensor:
    """Flip all but the sign of negative floats' bits, so that they sort as int32. It is its own inverse."""
    return bits ^ ((bits >> 31) & _LOW_BITS)
