"""The loss as it is defined, on whole logits: the reference for tests, checks and benchmarks."""

import math

import torch
from torch import Tensor


def plain_jsd(student_logits: Tensor, teacher_logits: Tensor, top_ids: Tensor, alpha: float) -> Tensor:
    """Compute each token's Jensen-Shannon divergence over `top_ids` and one bucket for all other ids.

    Args:
        student_logits: [tokens, vocabulary].
        teacher_logits: [tokens, vocabulary]. They get no gradient.
        top_ids: [tokens, k].
        alpha: The teacher's share of the mixture. 0 means KL(teacher || student), and 1 the reverse.

    Returns:
        [tokens], at the precision of the logits.
    """
    log_p = _bucket_logprobs(student_logits, top_ids)
    log_q = _bucket_logprobs(teacher_logits.detach(), top_ids)
    if alpha == 0:
        return _kl(log_q, log_p)
    if alpha == 1:
        return _kl(log_p, log_q)
    log_mixture = torch.logaddexp(log_p + math.log(1 - alpha), log_q + math.log(alpha))
    return (1 - alpha) * _kl(log_p, log_mixture) + alpha * _kl(log_q, log_mixture)


def _bucket_logprobs(logits: Tensor, top_ids: Tensor) -> Tensor:
    """The log-probabilities of `top_ids`, and last that of all other ids together: [tokens, k + 1]."""
    top = logits.log_softmax(1).gather(1, top_ids)
    log_top_mass = top.logsumexp(1, keepdim=True).clamp_max(-1e-7)  # so that the tail is never empty
    tail = torch.log(-torch.expm1(log_top_mass))
    return torch.cat([top, tail], 1)


def _kl(log_a: Tensor, log_b: Tensor) -> Tensor:
    """KL(a || b) for each row of two matrices of log-probabilities."""
    return (log_a.exp() * (log_a - log_b)).sum(1)
