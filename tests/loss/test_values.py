"""One process against float64."""

import math
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_opdv.bench.meters import peak_bytes
from megatron_opdv.loss import distill, policy_loss, score_tokens, shard, topk_jsd
from megatron_opdv.loss.formula import plain_jsd
from megatron_opdv.verify.loss_accuracy import DTYPES, Case, draw_inputs, failures, measure, standard_cases
from tests.loss.cases import CASES
from tests.loss.emulated import widening_products


def test_formula_on_a_case_worked_by_hand():
    student, teacher = torch.tensor(
        [[[0.5, 0.3, 0.15, 0.05]], [[0.1, 0.2, 0.3, 0.4]]], dtype=torch.float64
    ).log()
    p, q, m = (0.5, 0.3, 0.2), (0.1, 0.2, 0.7), (0.4, 0.275, 0.325)

    def kl(a, b):
        return sum(x * math.log(x / y) for x, y in zip(a, b, strict=True))

    for alpha, wanted in {0: kl(q, p), 1: kl(p, q), 0.25: 0.75 * kl(p, m) + 0.25 * kl(q, m)}.items():
        assert plain_jsd(student, teacher, torch.tensor([[0, 1]]), alpha).item() == pytest.approx(wanted)
        ours = topk_jsd(student, torch.eye(4), teacher, torch.eye(4), torch.tensor([3]), top_k=2, alpha=alpha)
        assert ours.item() == pytest.approx(3 * wanted, rel=1e-5)


def test_standard_cases():
    assert [wrong for case in standard_cases() for wrong in failures(case, measure(case))] == []


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(CASES)
def test_random_cases_in_chunks_of_three_rows(case):
    with mock.patch.dict(shard.CHUNK_LOGITS, cpu=3 * (case.vocab + case.padding)):
        assert failures(case, measure(case)) == []


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("products", ["no oneDNN", "widening", "widening but not adding"])
def test_other_ways_to_multiply(products, dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    case = Case(5000, dtype=dtype, main_grad=True)
    with nullcontext() if products == "no oneDNN" else widening_products(adding=products == "widening"):
        assert failures(case, measure(case)) == []


def student_gradients(inputs, **options):
    """Return `topk_jsd` of `inputs`, and its gradients in the student's hidden states and weight."""
    student = [tensor.detach().requires_grad_() for tensor in inputs[:2]]
    loss = topk_jsd(*student, *inputs[2:5], **options)
    return loss, *torch.autograd.grad(loss, student)


def test_strides_autocast_and_float64_change_nothing(either_path):
    inputs = draw_inputs(Case())[:5]
    wanted = student_gradients(inputs)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(student_gradients(inputs), wanted, rtol=0, atol=0)
    torch.testing.assert_close(student_gradients([torch.stack([t, t], -1)[..., 0] for t in inputs]), wanted)
    torch.testing.assert_close(
        [t.float() for t in student_gradients([t.double() for t in inputs])], [*wanted]
    )


def test_teacher_may_differ_in_size_type_and_padding(either_path):
    hidden, weight, _, _, weights, ids = draw_inputs(Case())
    teacher_hidden, teacher_weight, *_ = draw_inputs(Case(1024, size=24, dtype=torch.bfloat16, seed=1))
    logits = hidden.double() @ weight.double().T
    teacher_logits = teacher_hidden.double() @ teacher_weight[:1000].double().T
    wanted = (weights * plain_jsd(logits, teacher_logits, logits.topk(100).indices, 0.5)).sum().item()
    teacher_weight = teacher_weight.T.contiguous().T
    for lse in (None, score_tokens(teacher_hidden, teacher_weight, ids, vocab_size=1000)[0]):
        out = distill(
            hidden, weight, teacher_hidden, teacher_weight, weights, teacher_lse=lse, vocab_size=1000
        )
        assert out.loss.item() == pytest.approx(wanted, rel=1e-5)
        assert out.rows.tolist() == [0, 2, 3, 5, 6]


def test_graph_can_be_kept_and_leaves_the_teacher_alone():
    hidden, weight, teacher_hidden, teacher_weight, weights = (
        t.requires_grad_() for t in draw_inputs(Case())[:5]
    )
    loss = topk_jsd(hidden, weight, teacher_hidden, teacher_weight, weights)
    loss.backward(retain_graph=True)
    once = weight.grad.clone()
    loss.backward(retain_graph=True)
    (2 * loss).backward()
    torch.testing.assert_close(weight.grad, 4 * once)
    assert teacher_hidden.grad is teacher_weight.grad is weights.grad is None


def test_fresh_ppo_has_the_gradient_of_cross_entropy_and_ignores_unweighted_ids():
    hidden, weight, _, _, weights, ids = draw_inputs(Case(loss="ppo"))
    ids[weights == 0] = -100
    loss = policy_loss(hidden.requires_grad_(), weight, ids, weights, clip=(0.2, 0.28)).loss
    wanted = torch.nn.functional.cross_entropy(hidden @ weight.T, ids, reduction="none") @ weights
    torch.testing.assert_close(loss, -weights.sum())
    torch.testing.assert_close(torch.autograd.grad(loss, hidden), torch.autograd.grad(wanted, hidden))


def test_small_weights_do_not_underflow_float16(either_path):
    inputs = draw_inputs(Case(dtype=torch.float16))
    wanted = student_gradients([t.float() for t in inputs[:5]])[2]
    weight = inputs[1].requires_grad_()
    weight.main_grad = torch.zeros(weight.shape)
    distill(*inputs[:4], inputs[4] * 1e-8, accumulate_main_grad=True)
    assert (weight.main_grad * 1e8 - wanted).norm() < 1e-3 * wanted.norm()


@pytest.mark.parametrize("bad", [math.nan, -math.nan, math.inf])
@pytest.mark.parametrize("where", range(5))
@pytest.mark.parametrize("scored", [False, True])
def test_a_broken_input_shows_in_loss_and_gradient(either_path, scored, where, bad):
    *inputs, ids = draw_inputs(Case())
    inputs[where].view(-1)[0] = bad
    lse = score_tokens(*inputs[2:4], ids)[0] if scored else None
    loss = distill(inputs[0].requires_grad_(), *inputs[1:], teacher_lse=lse).loss
    assert not loss.isfinite()
    assert not torch.autograd.grad(loss, inputs[0])[0].isfinite().all()


def test_memory_does_not_follow_tokens_and_holds_no_second_weight(monkeypatch):
    vocab, size = 20000, 256
    monkeypatch.setitem(shard.CHUNK_LOGITS, "cpu", 8 * vocab)

    def peak(tokens, main_grad=True, grad=True):
        hidden, weight, *teacher, _, _ = draw_inputs(Case(vocab, tokens=tokens, size=size))
        weight.requires_grad_().main_grad = torch.zeros(weight.shape)
        tensors = hidden.requires_grad_(), weight, *teacher, torch.ones(tokens)

        def call():
            with torch.set_grad_enabled(grad):
                loss = distill(*tensors, accumulate_main_grad=main_grad).loss
            if grad:
                torch.autograd.grad(loss, (hidden, weight))

        return peak_bytes(call, torch.device("cpu"))

    weight_bytes = vocab * size * 4
    assert peak(16) < weight_bytes / 2 and peak(16, main_grad=False, grad=False) < weight_bytes / 2
    assert weight_bytes < peak(16, main_grad=False) < weight_bytes * 1.5
    assert peak(160) - peak(16) < 4 * 160 * size * 4


def test_host_waits_do_not_grow_with_chunks(either_path, monkeypatch):
    """On a GPU, these are the operations that make the host wait."""
    hidden, weight, teacher_hidden, teacher_weight, weights, ids = draw_inputs(Case(tokens=12))

    class Waits(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            waiting = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*function.tags}
            by_integers = function is torch.ops.aten.index.Tensor and args[1][0].dtype == torch.long
            self.count += bool(waiting) and not by_integers
            return function(*args, **kwargs or {})

    counts = []
    for rows in (12, 1):
        monkeypatch.setitem(shard.CHUNK_LOGITS, "cpu", rows * len(weight))
        with Waits() as waits:
            lse, old = score_tokens(teacher_hidden, teacher_weight, ids)
            tensors = (
                hidden.requires_grad_(),
                weight.requires_grad_(),
                teacher_hidden,
                teacher_weight,
                weights,
            )
            distill(*tensors)
            distill(*tensors, token_ids=ids, teacher_lse=lse, rollout_logprobs=old)
            policy_loss(hidden, weight, ids, weights, old_logprobs=old, clip=(0.2, 0.28))
        counts.append(waits.count)
    assert 0 < counts[0] == counts[1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"top_k": 0}, "top_k must be a positive"),
        ({"alpha": math.nan}, "alpha must be from 0 to 1"),
        ({"vocab_size": 1001}, "pass its tensor-parallel group"),
        (
            {"student_hidden": torch.ones(2, 4, 16)},
            r"student's hidden is \[2, 4, 16\], but must be \[8, 16\]",
        ),
        ({"teacher_hidden": torch.ones(7, 16)}, r"teacher's hidden is \[7, 16\]"),
        ({"teacher_weight": torch.ones(999, 16)}, "the teacher's has 999"),
        ({"student_weight": torch.ones(16)}, r"must be floating-point \[V, H\]"),
        ({"token_weights": torch.ones(8, 1)}, r"token_weights is \[8, 1\]"),
        ({"token_ids": torch.full((8,), 1000)}, "token id 1000 is outside 0 to 999"),
        ({"teacher_lse": torch.ones(5)}, r"teacher_lse is \[5\]"),
        ({"rollout_logprobs": torch.ones(8)}, "needs token_ids"),
        ({"accumulate_main_grad": True}, "needs weight.main_grad"),
    ],
)
def test_mistakes_are_named(change, message):
    names = "student_hidden", "student_weight", "teacher_hidden", "teacher_weight", "token_weights"
    arguments = dict(zip(names, draw_inputs(Case()), strict=False))
    arguments["student_weight"].requires_grad_()
    with pytest.raises(ValueError, match=message):
        distill(**arguments | change)
