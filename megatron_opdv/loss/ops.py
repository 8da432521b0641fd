"""The operations on a chunk of logits between the matrix products, in PyTorch. The CUDA kernels mirror them.

`logits` is float32 [rows, width]: one row a token, over this rank's shard of the vocabulary. The shard starts
at token id `vocab_start`, and its width may be 0. "lse" is a log-sum-exp. The "buckets" of a row are its top
k ids and the "tail", which holds all other ids.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_opdv.loss.keys import ABSENT_LOGIT, NO_KEY, ids_of, logits_of, top_keys

MAX_LOG_MASS = -1e-7  # of the top K, so that the tail is never empty
MIN_LOG_TAIL = math.log(-math.expm1(MAX_LOG_MASS))

# The elements of a temporary. Rows are taken a few at a time, so that it stays small and fits a CPU's cache.
_GPU_BLOCK_ELEMENTS = 2**25
_CPU_BLOCK_ELEMENTS = 2**20


class LossTerms(NamedTuple):
    """A chunk's losses, and their gradient with respect to its logits in a compact form."""

    losses: Tensor  # [rows]
    tail_scale: Tensor  # [rows]; the gradient of a logit that is not at `ids` is this times its probability
    ids: Tensor  # [rows, k]
    top_gradients: Tensor  # [rows, k]; the gradients of the logits at `ids`


class Ops:
    """The five operations in PyTorch. They run on any device, and are the reference for the CUDA kernels."""

    def scan(self, logits: Tensor, vocab_start: int, token_ids: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Reduce each token's logits, over this rank's shard of the vocabulary, to statistics and a top k.

        Args:
            logits: [rows, width].
            vocab_start: The token id of the first column.
            token_ids: [rows], the token whose logit is wanted from each row.
            k: How many candidates for the top K to keep. It may be 0.

        Returns:
            A summary [rows, 4], and the keys of the top k [rows, k], best first (see keys.py). The summary
            holds the log-sum-exp, the entropy, the logit of `token_ids` (0 if it is on another shard), and
            the log-sum-exp of all but the top k. The last is summed directly: 1 - mass would be imprecise.
        """
        rows, width = logits.shape
        summary = logits.new_zeros(rows, 4)
        summary[:, ::3] = ABSENT_LOGIT  # columns 0 and 3, the log-sum-exps, for a shard of width 0
        keys = token_ids.new_full((rows, k), NO_KEY)
        if not rows or not width:
            return summary, keys

        columns, is_local = _local_columns(token_ids[:, None], vocab_start, width)
        summary[:, 2:3] = logits.gather(1, columns).where(is_local, 0)

        # Rows go in blocks, so that the two temporaries stay small and are allocated once.
        block_rows = min(rows, _rows_per_block(logits, width))
        scratch = logits.new_empty(2, block_rows, width)
        for start in range(0, rows, block_rows):
            block = slice(start, start + block_rows)
            count = len(logits[block])
            maximum = logits[block].amax(1)
            shifted = torch.sub(logits[block], maximum[:, None], out=scratch[0, :count])
            masses = torch.exp(shifted, out=scratch[1, :count])
            total = masses.sum(1)
            summary[block, 0] = maximum + total.log()
            summary[block, 1] = total.log() - shifted.mul_(masses).sum(1) / total

            tail_mass = total
            if k:
                top = top_keys(logits[block], min(k, width))
                keys[block, :width] = top - vocab_start  # a key holds its id's complement
                tail_mass = masses.scatter_(1, ids_of(top), 0.0).sum(1)
            summary[block, 3] = (maximum + tail_mass.log()).clamp_min(ABSENT_LOGIT)
        return summary, keys

    def merge(self, summaries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Join the results of `scan` on all tensor-parallel shards into results for the whole vocabulary.

        Args:
            summaries: [shards, rows, 4].
            keys: [shards, rows, k].

        Returns:
            Statistics [rows, 3] (the log-sum-exp, the entropy and the token's log-probability), the top ids
            [rows, k], and the logits of the buckets [rows, k + 1], of which the last is the tail.
        """
        k = keys.shape[2]
        shard_lse, shard_entropy, token_logit, shard_tail = summaries.unbind(2)
        lse = shard_lse.logsumexp(0)
        log_share = shard_lse.log_softmax(0)  # the log of each shard's share of the probability
        entropy = (log_share.exp() * (shard_entropy - log_share)).sum(0)
        logprob = token_logit.sum(0) - lse
        statistics = torch.stack([lse, entropy, logprob], 1)

        candidates = keys.transpose(0, 1).flatten(1)
        ranked = candidates.sort(descending=True).values
        ranked_logits = logits_of(ranked)
        # The tail is every id outside the top k: the candidates that lost, and each shard's own tail.
        tail = torch.cat([ranked_logits[:, k:], shard_tail.T], 1).logsumexp(1, keepdim=True)
        buckets = torch.cat([ranked_logits[:, :k], tail], 1)
        return statistics, ids_of(ranked[:, :k]), buckets

    def dot(self, hidden: Tensor, weight: Tensor, vocab_start: int, ids: Tensor) -> Tensor:
        """Compute only the logits at `ids`, as one dot product each.

        Args:
            hidden: [rows, hidden size].
            weight: This shard of the output layer, [width, hidden size].
            vocab_start: The token id of the weight's first row.
            ids: [rows, k].

        Returns:
            Float32 [rows, k], with 0 for the ids of other shards.
        """
        logits = hidden.new_zeros(ids.shape, dtype=torch.float32)
        if not len(weight):
            return logits

        weight_rows, is_local = _local_columns(ids, vocab_start, len(weight))
        k = ids.shape[1]
        # Rows go in blocks, as the gathered vectors take k * hidden size elements for each row.
        block_rows = _rows_per_block(hidden, k * hidden.shape[1])
        for start in range(0, len(hidden), block_rows):
            block = slice(start, start + block_rows)
            indices = weight_rows[block]
            vectors = weight.index_select(0, indices.flatten()).unflatten(0, indices.shape).float()
            torch.sum(vectors.mul_(hidden[block, None]), 2, out=logits[block])
        return logits.where(is_local, 0)

    def divergence(
        self, student: Tensor, teacher: Tensor, teacher_lse: Tensor | None, weights: Tensor, alpha: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Compute each token's weighted Jensen-Shannon divergence from the teacher, and its gradient.

        Both distributions are over k + 1 buckets: the student's top k ids, and a "tail" of all other ids.

        Args:
            student: The logits of the student's buckets, [rows, k + 1].
            teacher: The same for the teacher. With `teacher_lse` they come without the tail, as [rows, k].
            teacher_lse: The teacher's log-sum-exp over the whole vocabulary, [rows], or None.
            weights: Each token's weight in the loss, [rows].
            alpha: The teacher's share of the mixture. 0 means KL(teacher || student), and 1 the reverse.

        Returns:
            The `losses`, `tail_scale` and `top_gradients` of `LossTerms`.
        """
        if teacher_lse is not None:
            teacher = _append_tail(teacher - teacher_lse[:, None])
        log_p = student.log_softmax(1)
        log_q = teacher.log_softmax(1)
        tail_is_unclamped = log_p[:, -1] > MIN_LOG_TAIL
        log_p[:, -1].clamp_min_(MIN_LOG_TAIL)
        log_q[:, -1].clamp_min_(MIN_LOG_TAIL)
        p = log_p.exp()

        terms, slopes = _bucket_terms(p, log_q.exp(), log_q - log_p, alpha)  # slopes: d loss / d log p
        losses = weights * terms.clamp_min(0).sum(1)

        # Back through the softmax. A clamped tail passes no gradient on.
        slopes[:, -1] *= tail_is_unclamped
        slope_sum = slopes.sum(1)
        tail_scale = weights * (slopes[:, -1] / p[:, -1] - slope_sum)
        bucket_gradients = slopes - p * slope_sum[:, None]
        return losses, tail_scale, weights[:, None] * bucket_gradients[:, :-1]

    def write_gradient(
        self, logits: Tensor, vocab_start: int, lse: Tensor, terms: LossTerms, dtype: torch.dtype
    ) -> Tensor:
        """Expand the gradient in `terms` to one value a logit. This overwrites `logits`.

        The logits at `terms.ids` get `terms.top_gradients`. Every other logit gets its probability times
        `terms.tail_scale`. The work is in place, so that the gradient needs no buffer of its own.

        Args:
            logits: [rows, width].
            vocab_start: The token id of the first column.
            lse: The log-sum-exp of each row over the whole vocabulary, [rows].
            terms: The gradient in its compact form.
            dtype: The type of the result.

        Returns:
            The gradient, [rows, width].
        """
        rows, width = logits.shape
        pop_logits(logits, vocab_start, terms.ids)  # so that their probabilities come out as 0 below
        # A CPU takes rows in blocks that stay in its cache over the three passes.
        block_rows = rows if logits.is_cuda else _rows_per_block(logits, width)
        for start in range(0, rows, block_rows):
            block = slice(start, start + block_rows)
            probabilities = logits[block].sub_(lse[block, None]).exp_()
            probabilities.mul_(terms.tail_scale[block, None])

        columns, is_local = _local_columns(terms.ids, vocab_start, width)
        logits.scatter_add_(1, columns, terms.top_gradients.where(is_local, 0))
        return logits.to(dtype)


def pop_logits(logits: Tensor, vocab_start: int, ids: Tensor) -> Tensor:
    """Return the logits at `ids` [rows, k], and leave ABSENT_LOGIT in their place in `logits` [rows, width].

    `logits` starts at token id `vocab_start`. The result is 0 for the ids of other shards.
    """
    width = logits.shape[1]
    if not width:
        return logits.new_zeros(ids.shape)
    columns, is_local = _local_columns(ids, vocab_start, width)
    popped = logits.gather(1, columns).where(is_local, 0)
    # Add, and do not assign: another shard's id is clamped to a valid column, which must stay as it is.
    logits.scatter_add_(1, columns, is_local.float() * ABSENT_LOGIT)
    return popped


def _local_columns(ids: Tensor, vocab_start: int, width: int) -> tuple[Tensor, Tensor]:
    """The column of each token id in this shard, clamped to be valid, and whether the id is in the shard."""
    columns = (ids - vocab_start).clamp(0, width - 1)
    is_local = (ids >= vocab_start) & (ids < vocab_start + width)
    return columns, is_local


def _rows_per_block(tensor: Tensor, elements_per_row: int) -> int:
    """How many rows to take at once on the device of `tensor`, so that a temporary stays small."""
    elements = _GPU_BLOCK_ELEMENTS if tensor.is_cuda else _CPU_BLOCK_ELEMENTS
    return max(1, elements // elements_per_row)


def _append_tail(top_logprobs: Tensor) -> Tensor:
    """From log-probabilities [rows, k] to [rows, k + 1], with the log of the remaining probability last."""
    log_mass = top_logprobs.logsumexp(1, keepdim=True).clamp_max(MAX_LOG_MASS)
    log_tail = (-log_mass.expm1()).log()
    return torch.cat([top_logprobs, log_tail], 1)


def _bucket_terms(p: Tensor, q: Tensor, log_ratio: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    """Each bucket's term of the divergence, and its slope: the derivative of the loss with respect to log p.

    `p` is the student's probability and `q` the teacher's. Both results are computed from `log_ratio`, which
    is log q - log p, so that they stay precise when p is near q.
    """
    p_is_larger = log_ratio <= 0
    relative_gap = (-log_ratio.abs()).expm1()  # the smaller of p and q over the larger, minus 1

    if alpha in (0, 1):
        # q - p sums to 0 over the buckets. Adding it makes every term of a KL divergence at least 0.
        q_minus_p = torch.where(p_is_larger, p, -q) * relative_gap
        if alpha == 1:
            slopes = -p * log_ratio
            return slopes + q_minus_p, slopes
        slopes = -q_minus_p
        return slopes + q * log_ratio, slopes

    # m is the mixture, (1 - alpha) * p + alpha * q.
    if_p_is_larger = (alpha * relative_gap).log1p()  # log(m / p)
    if_q_is_larger = ((1 - alpha) * relative_gap).log1p()  # log(m / q)
    log_m_over_p = torch.where(p_is_larger, if_p_is_larger, if_q_is_larger + log_ratio)
    log_m_over_q = torch.where(p_is_larger, log_m_over_p - log_ratio, if_q_is_larger)
    slopes = -(1 - alpha) * p * log_m_over_p
    return slopes - alpha * q * log_m_over_q, slopes
