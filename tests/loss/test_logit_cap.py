"""Soft-capped logits in the fused losses, against float64 formulas on whole logits."""

import pytest
import torch

from megatron_opdv.loss import distill, policy_loss, score_tokens

TOKENS = 9
VOCABULARY = 40
CAP = 2.0
TEACHER_CAP = 3.0


def capped_logits(hidden, weight, cap):
    return cap * torch.tanh(hidden.double() @ weight.double().T / cap)


@pytest.fixture
def student():
    """Its hidden states and its head, whose products reach well past the cap."""
    torch.manual_seed(0)
    return torch.randn(TOKENS, 8, requires_grad=True), torch.randn(VOCABULARY, 8, requires_grad=True)


def assert_same_loss(loss, expected, inputs):
    torch.testing.assert_close(loss, expected.float())
    torch.testing.assert_close(torch.autograd.grad(loss, inputs), torch.autograd.grad(expected, inputs))


def test_scores_and_cross_entropy(student):
    ids = torch.randint(VOCABULARY, (TOKENS,))
    weights = torch.rand(TOKENS)
    logprobs = capped_logits(*student, CAP).log_softmax(1)[range(TOKENS), ids]
    _, scores = score_tokens(*student, ids, logit_cap=CAP)
    torch.testing.assert_close(scores, logprobs.float())
    loss = policy_loss(*student, ids, weights, logit_cap=CAP).loss
    assert_same_loss(loss, -(weights * logprobs).sum(), student)


@pytest.mark.parametrize("teacher", ["with its lse", "without", "mixed"])
def test_distillation(student, teacher):
    views = torch.randn(TOKENS, 2, 6)
    head = torch.randn(VOCABULARY, 6)
    weights = torch.rand(TOKENS).index_fill(0, torch.tensor([2]), 0)
    logits = capped_logits(views, head, TEACHER_CAP)
    if teacher == "mixed":
        coefficients = torch.randn(TOKENS, 2)
        target = (logits * coefficients[..., None]).sum(1)
        hidden = views
        options = {"teacher_coefficients": coefficients}
    else:
        target = logits[:, 0]
        hidden = views[:, 0]
        options = {"teacher_lse": target.logsumexp(1).float()} if teacher == "with its lse" else {}

    p = capped_logits(*student, CAP).softmax(1)
    top_ids = p.topk(5).indices

    def buckets(probabilities):
        top = probabilities.gather(1, top_ids)
        return torch.cat([top, 1 - top.sum(1, keepdim=True)], 1)

    p, q = buckets(p), buckets(target.softmax(1))
    expected = (weights * (q * (q / p).log()).sum(1)).sum()
    options |= {"logit_cap": CAP, "teacher_logit_cap": TEACHER_CAP}
    loss = distill(*student, hidden, head, weights, top_k=5, alpha=0, **options).loss
    assert_same_loss(loss, expected, student)
