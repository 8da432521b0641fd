"""The loss as it is defined, on whole logits: the reference for tests, checks and benchmarks."""

import math

import torch
from torch import Tensor


def plain_jsd(student_logits: Tensor, teacher_logits: Tensor, top_ids: Tensor, alpha: float) -> Tensor:
    """Each row's JSD over `top_ids` and a tail, at the precision of the logits."""

    def buckets(logits: Tensor) -> Tensor:
        top = logits.log_softmax(1).gather(1, top_ids)
        log_mass = top.logsumexp(1, keepdim=True).clamp_max(-1e-7)
        return torch.cat([top, torch.log(-torch.expm1(log_mass))], 1)

    def kl(log_a: Tensor, log_b: Tensor) -> Tensor:
        return (log_a.exp() * (log_a - log_b)).sum(1)

    log_p, log_q = buckets(student_logits), buckets(teacher_logits.detach())
    if alpha == 0:
        return kl(log_q, log_p)
    if alpha == 1:
        return kl(log_p, log_q)
    log_m = torch.logaddexp(log_p + math.log(1 - alpha), log_q + math.log(alpha))
    return (1 - alpha) * kl(log_p, log_m) + alpha * kl(log_q, log_m)
