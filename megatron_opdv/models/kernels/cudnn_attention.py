"""cuDNN's attention over long spans, which uses Hopper's own instructions where FlashAttention 2 does not.

cuDNN makes a plan for each shape, in about 50 ms, and keeps it. So it only ever sees lengths from a short
ladder of sizes, one span at a time, and the result is still exact:

- Queries are padded up to the next size. A padding query changes no other.
- Under a causal mask, keys are padded too, as no real query sees them.
- With no mask, a padding key would take a share of the attention. So cuDNN gets the keys up to the last size
  that they fill, FlashAttention 2 gets the few that are left, and the two results are merged.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from megatron_opdv.models.kernels import flash_attention
from megatron_opdv.models.kernels.merge import merge
from megatron_opdv.models.kernels.segments import Spans, spans_of

aten = torch.ops.aten

# Multiply-adds in a span's scores, below which the extra calls and copies cost about what the kernel saves.
LEAST_WORK = 2**33
SMALLEST_STEP = 128  # tokens between two sizes; the kernel works in tiles of this many
# Sizes between a length and its double. Attention to another span has two lengths, and so needs fewer.
SELF_ATTENTION_SIZES = 8
CROSS_ATTENTION_SIZES = 4


def is_offered(device: torch.device) -> bool:
    """Whether this is a GPU and a release on which cuDNN's attention beats FlashAttention 2."""
    version = torch.backends.cudnn.version() or 0
    return torch.cuda.get_device_capability(device)[0] in (9, 10) and version >= 91800


class _Piece(NamedTuple):
    """One long span, or a run of short ones."""

    queries: Spans
    keys: Spans
    query_rows: slice
    key_rows: slice
    cudnn_queries: int  # the lengths that cuDNN is given; 0 for short spans
    cudnn_keys: int


@dataclass(frozen=True)
class CudnnAttention:
    """An AttentionKernel. Spans with less work than `least_work` go to FlashAttention 2."""

    least_work: int

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, queries: Spans, keys: Spans, causal: bool
    ) -> tuple[Tensor, Tensor]:
        results = [
            _forward(piece, q[piece.query_rows], k[piece.key_rows], v[piece.key_rows], causal)
            for piece in self._pieces(q, queries, keys, causal)
        ]
        out, lse = _joined(results)
        return out, lse

    def attend_backward(
        self,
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
        results = []
        for piece in self._pieces(q, queries, keys, causal):
            rows = piece.query_rows
            inputs = grad[rows], q[rows], k[piece.key_rows], v[piece.key_rows], out[rows], lse[rows]
            results.append(_backward(piece, *inputs, causal))
        return _joined(results)

    def _pieces(self, q: Tensor, queries: Spans, keys: Spans, causal: bool) -> Iterator[_Piece]:
        width = q.shape[1] * q.shape[2]
        sizes = SELF_ATTENTION_SIZES if queries is keys else CROSS_ATTENTION_SIZES

        def long_span_index(index: int) -> int | None:
            """None for every short span, so that neighbours among those form one group."""
            work = queries.lengths[index] * keys.lengths[index] * width // (2 if causal else 1)
            return index if work >= self.least_work and keys.lengths[index] >= SMALLEST_STEP else None

        for long_index, group in groupby(range(len(keys.lengths)), long_span_index):
            indices = list(group)
            own_queries, query_rows = queries.part(indices[0], indices[-1] + 1)
            own_keys, key_rows = keys.part(indices[0], indices[-1] + 1)
            cudnn_queries = cudnn_keys = 0
            if long_index is not None:
                cudnn_queries = _size_above(own_queries.total, sizes)
                cudnn_keys = cudnn_queries if causal else _size_below(own_keys.total, sizes)
            yield _Piece(own_queries, own_keys, query_rows, key_rows, cudnn_queries, cudnn_keys)


def _forward(piece: _Piece, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    if not piece.cudnn_keys:
        return flash_attention.attend(q, k, v, piece.queries, piece.keys, causal)

    taken = piece.cudnn_keys
    batch_out, batch_lse, *_ = aten._scaled_dot_product_cudnn_attention(
        _as_batch(q, piece.cudnn_queries), _as_batch(k, taken), _as_batch(v, taken), None, True, 0.0, causal
    )
    out = _as_rows(batch_out, len(q))
    lse = batch_lse.reshape(q.shape[1], -1).T[: len(q)].contiguous()
    if taken >= len(k):
        return out, lse

    left = spans_of((len(k) - taken,), q.device)
    return merge(out, lse, *flash_attention.attend(q, k[taken:], v[taken:], piece.queries, left, False))


def _backward(
    piece: _Piece, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool
) -> tuple[Tensor, ...]:
    if not piece.cudnn_keys:
        return flash_attention.attend_backward(grad, q, k, v, out, lse, piece.queries, piece.keys, causal)

    padded = piece.cudnn_queries
    taken = piece.cudnn_keys
    no_seed = torch.zeros((), dtype=torch.long, device=q.device)
    batch_dq, batch_dk, batch_dv = aten._scaled_dot_product_cudnn_attention_backward(
        _as_batch(grad, padded),
        _as_batch(q, padded),
        _as_batch(k, taken),
        _as_batch(v, taken),
        _as_batch(out, padded),
        functional.pad(lse.T, (0, padded - len(q))).contiguous()[None, :, :, None],
        no_seed,
        no_seed,
        None,
        None,
        None,
        padded,
        taken,
        0.0,
        causal,
    )
    dq = _as_rows(batch_dq, len(q))
    dk = _as_rows(batch_dk, len(k))
    dv = _as_rows(batch_dv, len(v))
    if taken >= len(k):
        return dq, dk, dv

    left = spans_of((len(k) - taken,), q.device)
    left_dq, left_dk, left_dv = flash_attention.attend_backward(
        grad, q, k[taken:], v[taken:], out, lse, piece.queries, left, False
    )
    return dq.add_(left_dq), torch.cat([dk, left_dk]), torch.cat([dv, left_dv])


def _step(length: int, sizes_per_doubling: int) -> int:
    power_of_two_below = 1 << (length.bit_length() - 1)
    return max(SMALLEST_STEP, power_of_two_below // sizes_per_doubling)


def _size_above(length: int, sizes_per_doubling: int) -> int:
    return length + -length % _step(length, sizes_per_doubling)


def _size_below(length: int, sizes_per_doubling: int) -> int:
    return length - length % _step(length, sizes_per_doubling)


def _as_batch(rows: Tensor, length: int) -> Tensor:
    """From [tokens, heads, size] to [1, heads, length, size], cut short or padded with zeros."""
    if length > len(rows):
        rows = functional.pad(rows, (0, 0, 0, 0, 0, length - len(rows)))
    return rows[:length].contiguous()[None].transpose(1, 2)


def _as_rows(batch: Tensor, length: int) -> Tensor:
    """From [1, heads, tokens, size] to [at most `length` tokens, heads, size]."""
    return batch[0].transpose(0, 1)[:length].contiguous()


def _joined(results: list[tuple[Tensor, ...]] | list[tuple[Tensor, Tensor]]) -> tuple[Tensor, ...]:
    if len(results) == 1:
        return results[0]
    return tuple(torch.cat(parts) for parts in zip(*results, strict=True))
