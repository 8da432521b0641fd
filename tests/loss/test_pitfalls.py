"""What has gone wrong in other trainers' heads. Padding, ties and K above a shard are in test_ranks.py."""

import pytest
import torch

from megatron_opdv.loss import distill, score_tokens, topk_jsd
from megatron_opdv.loss.formula import plain_jsd
from megatron_opdv.verify.loss_accuracy import Case, draw_inputs, failures, measure

pytestmark = pytest.mark.usefixtures("either_path")


def per_token(hidden, weight, teacher_hidden, teacher_weight, ids, alpha=0.5):
    """Each token's loss as the trainer gets it, and in float64; and the teacher's logits."""
    lse, _ = score_tokens(teacher_hidden, teacher_weight, ids)
    tensors = hidden, weight, teacher_hidden, teacher_weight
    ours = [distill(*tensors, one, teacher_lse=lse, alpha=alpha).loss for one in torch.eye(len(ids))]
    logits = hidden.double() @ weight.double().T
    teacher_logits = teacher_hidden.double() @ teacher_weight.double().T
    return (
        torch.stack(ours),
        plain_jsd(logits, teacher_logits, logits.topk(100).indices, alpha),
        teacher_logits,
    )


@pytest.mark.parametrize("alpha", [0, 0.5, 1])
def test_nearly_equal_bf16_models_give_a_small_positive_loss(alpha):
    hidden, weight, *_, ids = draw_inputs(Case(tokens=16, dtype=torch.bfloat16))
    teacher_hidden = hidden.clone()
    teacher_hidden[:, :4] *= 1.01
    ours, wanted, _ = per_token(hidden, weight, teacher_hidden, weight, ids, alpha)
    assert (ours > 0).all() and wanted.max() < 1e-3
    torch.testing.assert_close(ours.double(), wanted, rtol=1e-2, atol=0)


def test_confident_bf16_teacher_keeps_its_mass():
    *tensors, _, ids = draw_inputs(Case(tokens=16, rows="peaked", dtype=torch.bfloat16))
    ours, wanted, teacher_logits = per_token(*tensors, ids)
    mass_if_rounded = (teacher_logits.logsumexp(1) - teacher_logits.bfloat16().double().logsumexp(1)).exp()
    assert mass_if_rounded.max() > 1.05
    torch.testing.assert_close(ours.double(), wanted, rtol=1e-4, atol=1e-5)
    for seed in range(10):
        case = Case(rows="peaked", dtype=torch.bfloat16, loss="scored", seed=seed)
        assert failures(case, measure(case)) == []


@pytest.mark.parametrize("alpha", [0, 1])
def test_a_scored_teachers_tail_is_right_to_1e_5(alpha):
    """KL takes the tail's logarithm, so this shows as more than rounding when the teacher is sure."""
    hidden, weight, teacher_hidden, teacher_weight, _, ids = draw_inputs(Case(tokens=16, rows="peaked"))
    ours, wanted, teacher_logits = per_token(hidden / 4, weight, teacher_hidden, teacher_weight, ids, alpha)
    logits = (hidden / 4).double() @ weight.double().T
    top = logits.topk(100).indices
    p, q = ((1 - z.softmax(1).gather(1, top).sum(1)).clamp_min(1e-7) for z in (logits, teacher_logits))
    allowed = p * ((q + 1e-5) / (q - 1e-5).clamp_min(1e-7)).log() if alpha else 1e-5 * (q / p).log().abs()
    assert ((ours - wanted).abs() <= allowed + 1e-5 * wanted).all()


@pytest.mark.parametrize("rows", ["plain", "peaked"])
@pytest.mark.parametrize("alpha", [0, 0.5, 1])
def test_identical_sides_give_no_loss_and_no_gradient(alpha, rows):
    hidden, weight, _, _, weights, ids = draw_inputs(Case(rows=rows, dtype=torch.bfloat16))
    lse, logprobs = score_tokens(hidden, weight, ids)
    for teacher_lse, most in ((None, 1e-10), (lse, 1e-4)):
        tensors = hidden.requires_grad_(), weight, hidden, weight, weights
        out = distill(*tensors, token_ids=ids, teacher_lse=teacher_lse, alpha=alpha)
        assert 0 <= out.loss < most
        assert torch.autograd.grad(out.loss, hidden)[0].abs().max() < 1e-4
        torch.testing.assert_close(out.logprobs, logprobs[out.rows])


def test_sum_does_not_depend_on_how_tokens_are_split():
    hidden, weight, teacher_hidden, teacher_weight, weights, _ = draw_inputs(Case(tokens=12))
    student = hidden.requires_grad_(), weight.requires_grad_()

    def total(*parts):
        loss = sum(topk_jsd(hidden[p], weight, teacher_hidden[p], teacher_weight, weights[p]) for p in parts)
        return loss, *torch.autograd.grad(loss, student)

    torch.testing.assert_close(total(slice(0, 1), slice(1, 2), slice(2, 2), slice(2, 12)), total(slice(12)))


@pytest.mark.parametrize("tokens", [0, 5])
def test_no_trusted_token_gives_zeros_whatever_the_states_hold(tokens):
    hidden, weight, teacher_hidden, teacher_weight, weights, _ = draw_inputs(Case(tokens=tokens))
    student = hidden.fill_(torch.nan).requires_grad_(), weight.requires_grad_()
    loss = topk_jsd(*student, teacher_hidden, teacher_weight, weights * 0)
    loss.backward()
    assert loss == 0 and not hidden.grad.any() and not weight.grad.any()
