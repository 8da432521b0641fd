"""The losses. Rank r of `group` holds rows [r * V_local, (r + 1) * V_local) of each weight.

Rows at or past `vocab_size` are padding. Everything else is the same on all ranks of the group, results
and the hidden states' gradient included. With `sequence_parallel`, rank r passes the r-th equal part of
the hidden states and gets that part's gradient; per-token arguments and results still cover all tokens.
"""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from megatron_opdv.loss.head import HeadOutput, run_head
from megatron_opdv.loss.ops import Terms, take_out
from megatron_opdv.loss.paths import ops_for
from megatron_opdv.loss.shard import Scan, VocabShard

MAX_ROLLOUT_RATIO = 2.0


def topk_jsd(
    student_hidden: Tensor,
    student_weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    token_weights: Tensor,
    *,
    top_k: int = 100,
    alpha: float = 0.5,
    vocab_size: int | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    """The float32 sum of token_weights[t] * JSD[t], over the student's top K tokens and a tail.

    Hidden states are [T, H] and weights [V, H], or this rank's rows of them; the teacher may have another H.
    `vocab_size` is the true size where V is padded. alpha = 0 means KL(teacher || student), and alpha = 1 the
    reverse. Tokens of zero weight cost nothing. Differentiable once, in the two student tensors.
    """
    tensors = student_hidden, student_weight, teacher_hidden, teacher_weight, token_weights
    return distill(*tensors, top_k=top_k, alpha=alpha, vocab_size=vocab_size, group=group).loss


@torch.no_grad()
def score_tokens(
    hidden: Tensor,
    weight: Tensor,
    token_ids: Tensor,
    *,
    vocab_size: int | None = None,
    group: ProcessGroup | None = None,
    sequence_parallel: bool = False,
) -> tuple[Tensor, Tensor]:
    """Each row's log-sum-exp, and the log-probability of its token: float32 [T], with no gradient."""
    shard = VocabShard(weight, vocab_size, group, ops_for(weight.device))
    tokens = _count_tokens(weight, token_ids=token_ids)
    token_ids = shard.checked_ids(token_ids)
    states = shard.states("hidden", hidden, tokens, sequence_parallel)
    lse, logprobs = (weight.new_empty(tokens, dtype=torch.float32) for _ in range(2))
    with torch.autocast(weight.device.type, enabled=False):
        for chunk in shard.chunks(tokens):
            scan = shard.scan(shard.logits(states[chunk]), token_ids[chunk])
            lse[chunk], logprobs[chunk] = scan.lse, scan.logprobs
    return lse, logprobs


def distill(
    student_hidden: Tensor,
    student_weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    token_weights: Tensor,
    *,
    token_ids: Tensor | None = None,
    teacher_lse: Tensor | None = None,
    rollout_logprobs: Tensor | None = None,
    top_k: int = 100,
    alpha: float = 0.5,
    vocab_size: int | None = None,
    group: ProcessGroup | None = None,
    accumulate_main_grad: bool = False,
    sequence_parallel: bool = False,
) -> HeadOutput:
    """`topk_jsd` with what a trainer needs.

    With `teacher_lse`, from `score_tokens`, the teacher costs K dot products a token. With
    `rollout_logprobs`, weights are multiplied by the detached, capped ratio to the sampling policy.
    `accumulate_main_grad` adds the weight's gradient to its `main_grad` during this call, so the loss
    must reach `backward` unscaled. With `sequence_parallel`, `teacher_hidden` may be split or whole.
    """
    if not isinstance(top_k, int) or top_k < 1:
        raise ValueError(f"top_k must be a positive integer, not {top_k}")
    if not 0 <= alpha <= 1:
        raise ValueError(f"alpha must be from 0 to 1, not {alpha}")
    if rollout_logprobs is not None and token_ids is None:
        raise ValueError("rollout_logprobs needs token_ids")
    ops = ops_for(student_weight.device)
    student, teacher = (VocabShard(w, vocab_size, group, ops) for w in (student_weight, teacher_weight))
    same_rows = student.vocab_size == teacher.vocab_size and student.first == teacher.first
    if not same_rows or teacher_weight.device != student_weight.device:
        raise ValueError(
            f"the student's weight has {len(student_weight)} rows on {student_weight.device}, "
            f"but the teacher's has {len(teacher_weight)} on {teacher_weight.device}"
        )
    optional = {"token_ids": token_ids, "teacher_lse": teacher_lse, "rollout_logprobs": rollout_logprobs}
    tokens = _count_tokens(student_weight, token_weights=token_weights, **optional)
    split = sequence_parallel and len(teacher_hidden) != tokens
    teacher_states = teacher.states("the teacher's hidden", teacher_hidden, tokens, split)

    def objective(rows: Tensor, ids: Tensor, weights: Tensor, scan: Scan) -> Terms:
        if rollout_logprobs is not None:
            ratio = (scan.logprobs - rollout_logprobs[rows].float()).exp()
            weights = weights * ratio.clamp_max(MAX_ROLLOUT_RATIO)
        if teacher_lse is None:
            logits = teacher.logits(teacher_states[rows])
            top = teacher.add_up(take_out(logits, teacher.first, scan.top_ids))
            buckets, lse = torch.cat([top, teacher.scan(logits, ids).lse[:, None]], 1), None
        else:
            top = ops.dot(teacher_states[rows], teacher.weight, teacher.first, scan.top_ids)
            buckets, lse = teacher.add_up(top), teacher_lse[rows].float()
        losses, outside, inside = ops.divergence(scan.buckets, buckets, lse, weights, alpha)
        return Terms(losses, outside, scan.top_ids, inside)

    k = min(top_k, student.vocab_size)
    tensors = student_hidden, student_weight, token_ids, token_weights
    return run_head(objective, student, *tensors, k, accumulate_main_grad, sequence_parallel)


def policy_loss(
    hidden: Tensor,
    weight: Tensor,
    token_ids: Tensor,
    token_weights: Tensor,
    *,
    old_logprobs: Tensor | None = None,
    clip: tuple[float, float] | None = None,
    vocab_size: int | None = None,
    group: ProcessGroup | None = None,
    accumulate_main_grad: bool = False,
    sequence_parallel: bool = False,
) -> HeadOutput:
    """Weighted cross-entropy or, with `clip` = (below, above), PPO's clipped surrogate.

    For the latter, weights are signed advantages, and `old_logprobs` defaults to the current ones.
    """
    if clip is None and old_logprobs is not None:
        raise ValueError("old_logprobs has no effect without clip")
    if clip is not None and min(clip) < 0:
        raise ValueError(f"clip holds two distances from 1, such as (0.2, 0.28), not {clip}")
    shard = VocabShard(weight, vocab_size, group, ops_for(weight.device))
    _count_tokens(weight, token_weights=token_weights, token_ids=token_ids, old_logprobs=old_logprobs)

    def objective(rows: Tensor, ids: Tensor, weights: Tensor, scan: Scan) -> Terms:
        if clip is None:
            losses, pull = -weights * scan.logprobs, weights  # pull is -d loss / d logprob
        else:
            old = scan.logprobs if old_logprobs is None else old_logprobs[rows].float()
            ratio = (scan.logprobs - old).exp()
            gain, clipped_gain = weights * ratio, weights * ratio.clamp(1 - clip[0], 1 + clip[1])
            losses, pull = -torch.minimum(gain, clipped_gain), gain.masked_fill(gain > clipped_gain, 0)
        return Terms(losses, pull, ids[:, None], (pull * scan.logprobs.expm1())[:, None])

    tensors = hidden, weight, token_ids, token_weights
    return run_head(objective, shard, *tensors, 0, accumulate_main_grad, sequence_parallel)


def _count_tokens(weight: Tensor, **per_token: Tensor | None) -> int:
    given = {name: tensor for name, tensor in per_token.items() if tensor is not None}
    tokens = next(iter(given.values())).numel()
    for name, tensor in given.items():
        if tensor.shape != (tokens,) or tensor.device != weight.device:
            found = f"{[*tensor.shape]} on {tensor.device}"
            raise ValueError(f"{name} is {found}, but must be [{tokens}] on {weight.device}")
    return tokens
