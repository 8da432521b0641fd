"""cuDNN's attention over long spans, which uses Hopper's own instructions where FlashAttention 2 does not.

cuDNN makes a plan for each shape, in about 50 ms, and keeps it. So it only ever sees lengths from a short
ladder of sizes, one span at a time, and the result is still exact:

- Queries are padded up to the next size. A padding query changes no other.
- Under a causal mask, keys are padded too, as no real query sees them.
- With no mask, a padding key would take a share of the attention. So cuDNN gets the keys up to the last size
  that they fill, FlashAttention 2 gets the few that are left, and the two results are merged.

A "span" is one of the sequences that are packed end to end along the token axis.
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
MIN_WORK = 2**33
MIN_SIZE_STEP = 128  # tokens between two sizes of the ladder; the kernel works in tiles of this many
# Sizes between a length and its double. Attention to another span has two lengths, and so needs fewer.
SELF_ATTENTION_SIZES = 8
CROSS_ATTENTION_SIZES = 4

_NO_DROPOUT = 0.0


def is_available(device: torch.device) -> bool:
    """Return whether cuDNN's attention beats FlashAttention 2 here: on Hopper or Blackwell, from 9.18 on."""
    version = torch.backends.cudnn.version() or 0
    major, _ = torch.cuda.get_device_capability(device)
    return major in (9, 10) and version >= 91800  # cuDNN 9.18.0


class _Piece(NamedTuple):
    """One long span for cuDNN, or a run of short spans for FlashAttention 2."""

    queries: Spans  # the piece's own, counted from its start
    keys: Spans
    query_rows: slice  # where it is in the whole row
    key_rows: slice
    cudnn_queries: int  # the lengths that cuDNN is given; 0 for short spans
    cudnn_keys: int


@dataclass(frozen=True)
class CudnnAttention:
    """An `AttentionKernel`. Spans with fewer multiply-adds than `min_work` go to FlashAttention 2."""

    min_work: int

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, queries: Spans, keys: Spans, causal: bool
    ) -> tuple[Tensor, Tensor]:
        """Attend from query span i to key span i. Return the output, like `q`, and its log-sum-exp."""
        results: list[tuple[Tensor, ...]] = []
        for piece in self._pieces(q, queries, keys, causal):
            results.append(_forward(piece, q[piece.query_rows], k[piece.key_rows], v[piece.key_rows], causal))
        out, lse = _concatenate(results)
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
        """Return the gradients of q, k and v, as `AttentionKernel.attend_backward` describes."""
        results = []
        for piece in self._pieces(q, queries, keys, causal):
            gradients = _backward(
                piece,
                grad[piece.query_rows],
                q[piece.query_rows],
                k[piece.key_rows],
                v[piece.key_rows],
                out[piece.query_rows],
                lse[piece.query_rows],
                causal,
            )
            results.append(gradients)
        return _concatenate(results)

    def _pieces(self, q: Tensor, queries: Spans, keys: Spans, causal: bool) -> Iterator[_Piece]:
        """Divide the packed sequence into kernel calls, in order.

        Each long span is a piece for cuDNN, with its lengths rounded to a size whose plan cuDNN can reuse.
        Each run of short spans is one piece for FlashAttention 2.
        """
        _, heads, head_size = q.shape
        sizes_per_doubling = SELF_ATTENTION_SIZES if queries is keys else CROSS_ATTENTION_SIZES

        def index_if_long(index: int) -> int | None:
            """Return the key by which spans are grouped: a long span's own index, or None for a short one.

            So each long span is a group of its own, and neighbouring short ones form one group.
            """
            work = queries.lengths[index] * keys.lengths[index] * heads * head_size
            if causal:
                work //= 2
            is_long = work >= self.min_work and keys.lengths[index] >= MIN_SIZE_STEP
            return index if is_long else None

        for long_index, group in groupby(range(len(keys.lengths)), index_if_long):
            indices = list(group)
            start = indices[0]
            stop = indices[-1] + 1
            own_queries, query_rows = queries.part(start, stop)
            own_keys, key_rows = keys.part(start, stop)
            cudnn_queries = 0
            cudnn_keys = 0
            if long_index is not None:
                cudnn_queries = _round_up(own_queries.total, sizes_per_doubling)
                cudnn_keys = cudnn_queries if causal else _round_down(own_keys.total, sizes_per_doubling)
            yield _Piece(own_queries, own_keys, query_rows, key_rows, cudnn_queries, cudnn_keys)


def _forward(piece: _Piece, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    """Attend within one piece of the packed sequence. Return the output and its log-sum-exp.

    The tensors hold only the piece's tokens. cuDNN takes the first `piece.cudnn_keys` keys, and
    FlashAttention 2 any that are left; the two results are merged.
    """
    cudnn_keys = piece.cudnn_keys
    if not cudnn_keys:
        return flash_attention.attend(q, k, v, piece.queries, piece.keys, causal)

    batch_out, batch_lse, *_ = aten._scaled_dot_product_cudnn_attention(
        _as_batch(q, piece.cudnn_queries),
        _as_batch(k, cudnn_keys),
        _as_batch(v, cudnn_keys),
        None,  # attn_bias
        True,  # compute_log_sumexp
        _NO_DROPOUT,
        causal,
    )
    out = _as_rows(batch_out, len(q))
    heads = q.shape[1]
    lse = batch_lse.reshape(heads, -1).T[: len(q)].contiguous()
    if cudnn_keys >= len(k):
        return out, lse

    remaining_keys = spans_of((len(k) - cudnn_keys,), q.device)
    remaining_out, remaining_lse = flash_attention.attend(
        q, k[cudnn_keys:], v[cudnn_keys:], piece.queries, remaining_keys, causal=False
    )
    return merge(out, lse, remaining_out, remaining_lse)


def _backward(
    piece: _Piece, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool
) -> tuple[Tensor, ...]:
    """Return the gradients of q, k and v for one piece of the packed sequence.

    The tensors hold only the piece's tokens. As in `_forward`, cuDNN takes the first `piece.cudnn_keys`
    keys, and FlashAttention 2 any that are left.
    """
    cudnn_queries = piece.cudnn_queries
    cudnn_keys = piece.cudnn_keys
    if not cudnn_keys:
        return flash_attention.attend_backward(grad, q, k, v, out, lse, piece.queries, piece.keys, causal)

    no_seed = torch.zeros((), dtype=torch.long, device=q.device)
    batch_dq, batch_dk, batch_dv = aten._scaled_dot_product_cudnn_attention_backward(
        _as_batch(grad, cudnn_queries),
        _as_batch(q, cudnn_queries),
        _as_batch(k, cudnn_keys),
        _as_batch(v, cudnn_keys),
        _as_batch(out, cudnn_queries),
        _lse_as_batch(lse, cudnn_queries),
        no_seed,  # philox_seed
        no_seed,  # philox_offset
        None,  # attn_bias
        None,  # cum_seq_q
        None,  # cum_seq_k
        cudnn_queries,  # max_q
        cudnn_keys,  # max_k
        _NO_DROPOUT,
        causal,
    )
    dq = _as_rows(batch_dq, len(q))
    dk = _as_rows(batch_dk, len(k))
    dv = _as_rows(batch_dv, len(v))
    if cudnn_keys >= len(k):
        return dq, dk, dv

    remaining_keys = spans_of((len(k) - cudnn_keys,), q.device)
    remaining_dq, remaining_dk, remaining_dv = flash_attention.attend_backward(
        grad, q, k[cudnn_keys:], v[cudnn_keys:], out, lse, piece.queries, remaining_keys, causal=False
    )
    return dq.add_(remaining_dq), torch.cat([dk, remaining_dk]), torch.cat([dv, remaining_dv])


def _size_step(length: int, sizes_per_doubling: int) -> int:
    """Return the distance, near `length`, between the few sequence lengths that cuDNN is given."""
    power_of_two_below = 1 << (length.bit_length() - 1)
    return max(MIN_SIZE_STEP, power_of_two_below // sizes_per_doubling)


def _round_up(length: int, sizes_per_doubling: int) -> int:
    """Round `length` up to one of the few lengths that cuDNN is given, so that it reuses its plans."""
    return length + -length % _size_step(length, sizes_per_doubling)


def _round_down(length: int, sizes_per_doubling: int) -> int:
    """Round `length` down to one of the few lengths that cuDNN is given, so that it reuses its plans."""
    return length - length % _size_step(length, sizes_per_doubling)


def _as_batch(rows: Tensor, length: int) -> Tensor:
    """From [tokens, heads, size] to [1, heads, length, size], cut short or padded with zeros."""
    if length > len(rows):
        rows = functional.pad(rows, (0, 0, 0, 0, 0, length - len(rows)))
    return rows[:length].contiguous()[None].transpose(1, 2)


def _lse_as_batch(lse: Tensor, length: int) -> Tensor:
    """From [tokens, heads] to [1, heads, length, 1], padded with zeros."""
    padded = functional.pad(lse.T, (0, length - len(lse)))
    return padded.contiguous()[None, :, :, None]


def _as_rows(batch: Tensor, length: int) -> Tensor:
    """From [1, heads, tokens, size] to [at most `length` tokens, heads, size]."""
    return batch[0].transpose(0, 1)[:length].contiguous()


def _concatenate(results: list[tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
    """Join the pieces' results along the tokens, position by position. A single piece is not copied."""
    if len(results) == 1:
        return results[0]
    return tuple(torch.cat(parts) for parts in zip(*results, strict=True))
