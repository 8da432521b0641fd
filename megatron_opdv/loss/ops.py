"""The operations on a chunk of logits between the matrix products, in PyTorch. The kernels mirror them.

A candidate for the top K is one int64 key: the logit's bits, reordered to sort as integers, above the
complement of its id. Keys are distinct, so ties go to the lower id however the vocabulary is sharded.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

NOTHING = -1e30  # the logit of an absent token; finite, so that 0 * NOTHING is 0
NO_KEY = -(2**63)
MAX_LOG_MASS = -1e-7  # of the top K, so that the tail is never empty
MIN_LOG_TAIL = math.log(-math.expm1(MAX_LOG_MASS))
_LOW_BITS = 2**31 - 1
_TILE = 32


class Terms(NamedTuple):
    """A chunk's losses, and their gradient with respect to its logits."""

    losses: Tensor  # [rows]
    outside: Tensor  # [rows]; the gradient of a logit outside `ids` is this times its probability
    ids: Tensor  # [rows, k]
    inside: Tensor  # [rows, k]; the gradients of the logits at `ids`


def _pack(values: Tensor, ids: Tensor) -> Tensor:
    bits = (values + 0.0).view(torch.int32)  # adding 0.0 turns -0.0 into 0.0
    return (bits ^ ((bits >> 31) & _LOW_BITS)).long() << 32 | (_LOW_BITS - ids)


def _ids(keys: Tensor) -> Tensor:
    return _LOW_BITS - (keys & _LOW_BITS)


def _values(keys: Tensor) -> Tensor:
    bits = (keys >> 32).int()
    return (bits ^ ((bits >> 31) & _LOW_BITS)).view(torch.float32).masked_fill(keys == NO_KEY, NOTHING)


def _top_keys(logits: Tensor, k: int) -> Tensor:
    """The k best keys of each row. They lie in the k tiles with the best maxima, or past the last tile."""
    rows, width = logits.shape
    tiles = width // _TILE
    ids = torch.arange(width, device=logits.device).expand(rows, -1)
    if tiles > k:
        maxima = logits[:, : tiles * _TILE].unflatten(1, (tiles, _TILE)).amax(2)
        best = _pack(maxima, ids[:, :tiles]).topk(k, sorted=False).indices
        ids = torch.cat([(best[..., None] * _TILE + ids[0, :_TILE]).flatten(1), ids[:, tiles * _TILE :]], 1)
    return _pack(logits.gather(1, ids), ids).topk(k).values


def _localise(ids: Tensor, first: int, width: int) -> tuple[Tensor, Tensor]:
    """Indices that are safe to use on this shard, and which of them are really its own."""
    return (ids - first).clamp(0, width - 1), (ids >= first) & (ids < first + width)


def take_out(logits: Tensor, first: int, ids: Tensor) -> Tensor:
    """Return the logits at `ids`, zero for those of other shards, and leave NOTHING in their place."""
    if not logits.shape[1]:
        return logits.new_zeros(ids.shape)
    local, own = _localise(ids, first, logits.shape[1])
    taken = logits.gather(1, local).where(own, 0)
    logits.scatter_add_(1, local, own.float() * NOTHING)
    return taken


class Ops:
    """`logits` is float32 [rows, width] and starts at token id `first`; width may be 0."""

    def scan(self, logits: Tensor, first: int, token_ids: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Reduce a shard to a summary [rows, 4] and its best keys [rows, k], best first.

        A summary holds the log-sum-exp, the entropy, the logit of `token_ids` (0 if on another shard),
        and the log-sum-exp of all but the top k. The last is summed directly: 1 - mass would be imprecise.
        """
        rows, width = logits.shape
        summary = logits.new_zeros(rows, 4)
        summary[:, ::3] = NOTHING
        keys = token_ids.new_full((rows, k), NO_KEY)
        if not width:
            return summary, keys
        local, own = _localise(token_ids[:, None], first, width)
        summary[:, 2:3] = logits.gather(1, local).where(own, 0)
        # A few rows at a time, so that the temporaries stay small and fit a CPU's cache.
        slab = min(rows, max(1, (2**25 if logits.is_cuda else 2**20) // width))
        scratch = logits.new_empty(2, slab, width)
        for part, out, best in zip(logits.split(slab), summary.split(slab), keys.split(slab), strict=True):
            peak = part.amax(1)
            shifted = torch.sub(part, peak[:, None], out=scratch[0, : len(part)])
            mass = torch.exp(shifted, out=scratch[1, : len(part)])
            rest = total = mass.sum(1)
            out[:, 0] = peak + total.log()
            out[:, 1] = total.log() - shifted.mul_(mass).sum(1) / total
            if k:
                top = _top_keys(part, min(k, width))
                best[:, :width] = top - first
                rest = mass.scatter_(1, _ids(top), 0.0).sum(1)
            out[:, 3] = (peak + rest.log()).clamp_min(NOTHING)
        return summary, keys

    def merge(self, summaries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Join the scans of all shards, stacked on a first axis.

        Returns [rows, 3] (log-sum-exp, entropy, token's log-probability), the top ids [rows, k], and
        the logits of the buckets [rows, k + 1], of which the last is the tail.
        """
        k = keys.shape[2]
        shard_lse, shard_entropy, token_logit, rest = summaries.unbind(2)
        lse, log_share = shard_lse.logsumexp(0), shard_lse.log_softmax(0)
        entropy = (log_share.exp() * (shard_entropy - log_share)).sum(0)
        ranked = keys.transpose(0, 1).flatten(1).sort(descending=True).values
        values = _values(ranked)
        tail = torch.cat([values[:, k:], rest.T], 1).logsumexp(1, keepdim=True)
        figures = torch.stack([lse, entropy, token_logit.sum(0) - lse], 1)
        return figures, _ids(ranked[:, :k]), torch.cat([values[:, :k], tail], 1)

    def dot(self, hidden: Tensor, weight: Tensor, first: int, ids: Tensor) -> Tensor:
        """The float32 logits at `ids` [rows, k] alone; zero for those of other shards."""
        out = hidden.new_zeros(ids.shape, dtype=torch.float32)
        if not len(weight):
            return out
        local, own = _localise(ids, first, len(weight))
        slab = max(1, (2**25 if hidden.is_cuda else 2**20) // (ids.shape[1] * hidden.shape[1]))
        for states, chosen, part in zip(hidden.split(slab), local.split(slab), out.split(slab), strict=True):
            vectors = weight.index_select(0, chosen.flatten()).unflatten(0, chosen.shape).float()
            torch.sum(vectors.mul_(states[:, None]), 2, out=part)
        return out.where(own, 0)

    def divergence(
        self, student: Tensor, teacher: Tensor, teacher_lse: Tensor | None, weights: Tensor, alpha: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Weighted JSD between bucket logits; given `teacher_lse`, the teacher's come without their tail.

        Returns the losses [rows], then the logits' gradient in two parts: outside the top K a multiple
        [rows] of the probability, and inside it values [rows, k].
        """
        if teacher_lse is not None:
            teacher = teacher - teacher_lse[:, None]
            log_mass = teacher.logsumexp(1, keepdim=True).clamp_max(MAX_LOG_MASS)
            teacher = torch.cat([teacher, (-log_mass.expm1()).log()], 1)
        log_p, log_q = student.log_softmax(1), teacher.log_softmax(1)
        tail_is_free = log_p[:, -1] > MIN_LOG_TAIL
        log_p[:, -1].clamp_min_(MIN_LOG_TAIL)
        log_q[:, -1].clamp_min_(MIN_LOG_TAIL)
        p, q, gap = log_p.exp(), log_q.exp(), log_q - log_p
        # Terms are computed from log q - log p, to stay precise when p is near q.
        # `slopes` is d loss / d log p.
        below, shrink = gap <= 0, (-gap.abs()).expm1()
        if alpha in (0, 1):
            excess = torch.where(below, p, -q) * shrink  # q - p, which sums to 0
            slopes = -p * gap if alpha else -excess
            terms = slopes + (excess if alpha else q * gap)
        else:
            log_m_over_p = torch.where(below, (alpha * shrink).log1p(), ((1 - alpha) * shrink).log1p() + gap)
            log_m_over_q = torch.where(below, log_m_over_p - gap, ((1 - alpha) * shrink).log1p())
            slopes = -(1 - alpha) * p * log_m_over_p
            terms = slopes - alpha * q * log_m_over_q
        slopes[:, -1] *= tail_is_free
        total = slopes.sum(1)
        outside = weights * (slopes[:, -1] / p[:, -1] - total)
        inside = weights[:, None] * (slopes - p * total[:, None])[:, :-1]
        return weights * terms.clamp_min(0).sum(1), outside, inside

    def write_gradient(
        self, logits: Tensor, first: int, lse: Tensor, terms: Terms, dtype: torch.dtype
    ) -> Tensor:
        """Overwrite the logits with their gradient, and return it as `dtype`."""
        _, outside, ids, inside = terms
        take_out(logits, first, ids)
        slab = len(logits) if logits.is_cuda else max(1, 2**20 // logits.shape[1])
        for part, shift, factor in zip(logits.split(slab), lse.split(slab), outside.split(slab), strict=True):
            part.sub_(shift[:, None]).exp_().mul_(factor[:, None])
        local, own = _localise(ids, first, logits.shape[1])
        return logits.scatter_add_(1, local, inside.where(own, 0)).to(dtype)
