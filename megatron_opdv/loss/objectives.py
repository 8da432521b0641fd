"""The losses. Rank r of `group` holds rows [r * V_local, (r + 1) * V_local) of each weight.

Rows at or past `vocab_size` are padding. Everything else is the same on all ranks of the group, results
and the hidden states' gradient included. With `sequence_parallel`, rank r passes the r-th equal part of
the hidden states and gets that part's gradient; per-token arguments and results still cover all tokens.

In shapes, T counts tokens, H is the hidden size and V the vocabulary.

A "view" is one prompt that the teacher is given, such as the question with a crop of the image.
"""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from megatron_opdv.loss.head import HeadOutput, run_head
from megatron_opdv.loss.ops import LossTerms, pop_logits
from megatron_opdv.loss.paths import ops_for
from megatron_opdv.loss.products import cap_logits_
from megatron_opdv.loss.shard import Scan, VocabShard

MAX_ROLLOUT_RATIO = 2.0  # caps the importance weight of a token that another policy sampled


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
    """Compute a weighted Jensen-Shannon divergence between a student and a teacher, from hidden states.

    Each token's divergence is over the student's top K ids and one bucket for all other ids.

    Args:
        student_hidden: [T, H].
        student_weight: The output layer, [V, H], or this rank's rows of it.
        teacher_hidden: [T, H'], where H' may differ from H.
        teacher_weight: [V, H'], or this rank's rows of it.
        token_weights: [T]. Tokens of zero weight cost nothing.
        top_k: K.
        alpha: The teacher's share of the mixture. 0 means KL(teacher || student), and 1 the reverse.
        vocab_size: The true size of the vocabulary, where V is padded.
        group: The tensor-parallel group, where the weights are sharded.

    Returns:
        The float32 sum of token_weights[t] * JSD[t]. It is differentiable once, in the two student tensors.

    Raises:
        ValueError: If shapes or devices do not match, or an option is out of range.
    """
    output = distill(
        student_hidden,
        student_weight,
        teacher_hidden,
        teacher_weight,
        token_weights,
        top_k=top_k,
        alpha=alpha,
        vocab_size=vocab_size,
        group=group,
    )
    return output.loss


@torch.no_grad()
def score_tokens(
    hidden: Tensor,
    weight: Tensor,
    token_ids: Tensor,
    *,
    vocab_size: int | None = None,
    group: ProcessGroup | None = None,
    sequence_parallel: bool = False,
    logit_cap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute the log-probabilities of `token_ids`, with no gradient.

    Args:
        hidden: [T, H].
        weight: The output layer, [V, H], or this rank's rows of it.
        token_ids: [T].
        vocab_size: The true size of the vocabulary, where V is padded.
        group: The tensor-parallel group, where the weight is sharded.
        sequence_parallel: Whether `hidden` is only this rank's equal part of the tokens.
        logit_cap: If set, each logit becomes cap * tanh(logit / cap).

    Returns:
        The log-sum-exp of each token's logits, and the token's log-probability. Both are float32 [T].
    """
    shard = VocabShard(weight, vocab_size, group, ops_for(weight.device), logit_cap)
    tokens = token_ids.numel()
    _check_per_token(tokens, weight.device, token_ids=token_ids)
    token_ids = shard.checked_ids(token_ids)
    states = shard.gather_hidden("hidden", hidden, tokens, sequence_parallel)

    lse = weight.new_empty(tokens, dtype=torch.float32)
    logprobs = torch.empty_like(lse)
    with torch.autocast(weight.device.type, enabled=False):
        for chunk in shard.chunks(tokens):
            logits = shard.logits(states[chunk])
            scan = shard.scan(logits, token_ids[chunk])
            lse[chunk] = scan.lse
            logprobs[chunk] = scan.logprobs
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
    teacher_logit_cap: float | None = None,
    teacher_coefficients: Tensor | None = None,
    rollout_logprobs: Tensor | None = None,
    top_k: int = 100,
    alpha: float = 0.5,
    vocab_size: int | None = None,
    group: ProcessGroup | None = None,
    accumulate_main_grad: bool = False,
    sequence_parallel: bool = False,
    logit_cap: float | None = None,
) -> HeadOutput:
    """Compute the divergence of `topk_jsd`, which describes the shared arguments, with a trainer's options.

    Args:
        token_ids: [T]. If given, their log-probabilities under the student are returned.
        teacher_lse: The teacher's log-sum-exp from `score_tokens`, [T]. With it, the teacher costs K dot
            products a token, and not a whole row of logits.
        teacher_logit_cap: The teacher's `logit_cap`.
        teacher_coefficients: [T, views]. With them `teacher_hidden` is [T, views, H'], and the teacher's
            logits are the sum of each view's capped logits times its coefficient.
        rollout_logprobs: The sampling policy's log-probabilities of `token_ids`, [T]. With them, each token's
            weight is multiplied by the student's probability over that policy's, detached and capped.
        accumulate_main_grad: Whether to add the gradient of `student_weight` to its `main_grad` during this
            call. The loss must then reach `backward` unscaled.
        sequence_parallel: Whether `student_hidden` is only this rank's equal part of the tokens.
            `teacher_hidden` may then be split or whole.
        logit_cap: If set, each of the student's logits becomes cap * tanh(logit / cap).

    Returns:
        The loss, with the student's log-probabilities and entropy at the tokens whose weight is not zero.
    """
    if not isinstance(top_k, int) or top_k < 1:
        raise ValueError(f"top_k must be a positive integer, not {top_k}")
    if not 0 <= alpha <= 1:
        raise ValueError(f"alpha must be from 0 to 1, not {alpha}")
    if rollout_logprobs is not None and token_ids is None:
        raise ValueError("rollout_logprobs needs token_ids")
    if teacher_coefficients is not None and teacher_lse is not None:
        raise ValueError("teacher_lse cannot be used with teacher_coefficients")

    device = student_weight.device
    ops = ops_for(device)
    student = VocabShard(student_weight, vocab_size, group, ops, logit_cap)
    teacher = VocabShard(teacher_weight, vocab_size, group, ops, teacher_logit_cap)
    same_rows = student.vocab_size == teacher.vocab_size and student.vocab_start == teacher.vocab_start
    if not same_rows or teacher_weight.device != device:
        raise ValueError(
            f"the student's weight has {len(student_weight)} rows on {device}, "
            f"but the teacher's has {len(teacher_weight)} on {teacher_weight.device}"
        )

    tokens = token_weights.numel()
    _check_per_token(
        tokens,
        device,
        token_weights=token_weights,
        token_ids=token_ids,
        teacher_lse=teacher_lse,
        rollout_logprobs=rollout_logprobs,
    )
    teacher_is_split = sequence_parallel and len(teacher_hidden) != tokens
    views = (teacher_hidden,) if teacher_coefficients is None else teacher_hidden.unbind(1)
    states = [teacher.gather_hidden("the teacher's hidden", view, tokens, teacher_is_split) for view in views]

    def objective(rows: Tensor, ids: Tensor, weights: Tensor, scan: Scan) -> LossTerms:
        """Return the weighted JSD of one chunk of tokens, and its gradient in the student's logits.

        `rows` are the tokens' indices, `ids` their token ids, `weights` their loss weights, and `scan` has
        the student's top K. The "buckets" are the logits of those K ids, and one for all other ids.
        """
        if rollout_logprobs is not None:
            ratio = (scan.logprobs - rollout_logprobs[rows].float()).exp()
            weights = weights * ratio.clamp_max(MAX_ROLLOUT_RATIO)

        if teacher_lse is None:
            lse = None
            logits = _teacher_logits(teacher, states, teacher_coefficients, rows)
            buckets = _teacher_buckets(teacher, logits, ids, scan.top_ids)
        else:
            lse = teacher_lse[rows].float()
            local_logits = ops.dot(states[0][rows], teacher.weight, teacher.vocab_start, scan.top_ids)
            buckets = cap_logits_(teacher.all_reduce_sum(local_logits), teacher_logit_cap)
        losses, tail_scale, top_gradients = ops.divergence(scan.buckets, buckets, lse, weights, alpha)
        return LossTerms(losses, tail_scale, scan.top_ids, top_gradients)

    return run_head(
        objective,
        student,
        student_hidden,
        student_weight,
        token_ids,
        token_weights,
        top_k=min(top_k, student.vocab_size),
        accumulate_main_grad=accumulate_main_grad,
        sequence_parallel=sequence_parallel,
    )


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
    logit_cap: float | None = None,
) -> HeadOutput:
    """Compute the weighted cross-entropy of `token_ids` or, with `clip`, PPO's clipped surrogate.

    The last five arguments are those of `distill`.

    Args:
        hidden: [T, H].
        weight: The output layer, [V, H], or this rank's rows of it.
        token_ids: [T].
        token_weights: [T]. With `clip` they are signed advantages.
        old_logprobs: The sampling policy's log-probabilities, [T]. They default to the current ones.
        clip: How far the ratio of probabilities may go below 1 and above 1, such as (0.2, 0.28).

    Returns:
        The loss, with the log-probabilities and entropy at the tokens whose weight is not zero.
    """
    if clip is None and old_logprobs is not None:
        raise ValueError("old_logprobs has no effect without clip")
    if clip is not None and min(clip) < 0:
        raise ValueError(f"clip holds two distances from 1, such as (0.2, 0.28), not {clip}")
    shard = VocabShard(weight, vocab_size, group, ops_for(weight.device), logit_cap)
    _check_per_token(
        token_weights.numel(),
        weight.device,
        token_weights=token_weights,
        token_ids=token_ids,
        old_logprobs=old_logprobs,
    )

    def objective(rows: Tensor, ids: Tensor, weights: Tensor, scan: Scan) -> LossTerms:
        """Return the cross-entropy or PPO loss of one chunk of tokens, and its gradient in the logits.

        `rows` are the tokens' indices, `ids` their token ids, `weights` their loss weights, and `scan` has
        their log-probabilities.
        """
        # `tail_scale` is -d loss / d logprob. The gradient of a logit with probability p is tail_scale * p,
        # and tail_scale * (p - 1) for the token's own logit.
        if clip is None:
            losses = -weights * scan.logprobs
            tail_scale = weights
        else:
            old = scan.logprobs if old_logprobs is None else old_logprobs[rows].float()
            ratio = (scan.logprobs - old).exp()
            surrogate = weights * ratio
            clipped_surrogate = weights * ratio.clamp(1 - clip[0], 1 + clip[1])
            losses = -torch.minimum(surrogate, clipped_surrogate)
            tail_scale = surrogate.masked_fill(surrogate > clipped_surrogate, 0)
        token_gradients = tail_scale * scan.logprobs.expm1()
        return LossTerms(losses, tail_scale, ids[:, None], token_gradients[:, None])

    return run_head(
        objective,
        shard,
        hidden,
        weight,
        token_ids,
        token_weights,
        top_k=0,
        accumulate_main_grad=accumulate_main_grad,
        sequence_parallel=sequence_parallel,
    )


def _teacher_logits(
    teacher: VocabShard, states: list[Tensor], coefficients: Tensor | None, rows: Tensor
) -> Tensor:
    """Return the teacher's logits [len(rows), this rank's vocabulary] for the tokens at `rows`.

    `states` has the hidden states [T, H'] after each view, which is each prompt that the teacher is given.
    With `coefficients` [T, views], the result is the weighted sum of the views' logits. Without them there is
    one view.
    """
    logits = teacher.logits(states[0][rows])
    if coefficients is None:
        return logits
    mixed = logits * coefficients[rows, 0, None]
    for view in range(1, len(states)):
        mixed.addcmul_(teacher.logits(states[view][rows]), coefficients[rows, view, None])
    return mixed


def _teacher_buckets(teacher: VocabShard, logits: Tensor, token_ids: Tensor, top_ids: Tensor) -> Tensor:
    """The teacher's logits at `top_ids` [rows, k], then the log-sum-exp of all its others: [rows, k + 1]."""
    top_logits = teacher.all_reduce_sum(pop_logits(logits, teacher.vocab_start, top_ids))
    tail = teacher.scan(logits, token_ids).lse  # the top logits have just been removed
    return torch.cat([top_logits, tail[:, None]], 1)


def _check_per_token(tokens: int, device: torch.device, **tensors: Tensor | None) -> None:
    """Raise ValueError unless each of `tensors` is None, or has the shape [tokens] and is on `device`."""
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if tensor.shape != (tokens,) or tensor.device != device:
            found = f"{list(tensor.shape)} on {tensor.device}"
            raise ValueError(f"{name} is {found}, but must be [{tokens}] on {device}")
