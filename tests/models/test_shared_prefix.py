"""Each kernel on a packed row, against a float64 formula on each prompt and response alone."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.nn import functional

from megatron_opdv.models import kernel_errors
from megatron_opdv.models.kernels import cudnn_attention, flash_attention
from megatron_opdv.models.kernels.attention import segment_attention
from megatron_opdv.models.kernels.convolution import forked_convolution
from megatron_opdv.models.kernels.delta_rule import forked_delta_rule
from megatron_opdv.models.kernels.segments import Segments

CPU = torch.device("cpu")
LENGTHS = st.sampled_from([1, 2, 3, 7, 31, 32, 33, 64, 65, 130])
GROUPS = st.lists(st.tuples(LENGTHS, st.lists(LENGTHS, min_size=1, max_size=3)), min_size=1, max_size=3)
quick = settings(max_examples=15, derandomize=True, deadline=None)


def attention(q, k, v):
    k, v = (each.repeat_interleave(2, dim=1) for each in (k, v))
    scores = torch.einsum("thd,shd->hts", q, k) / q.shape[-1] ** 0.5
    return torch.einsum("hts,shd->thd", (scores + torch.full_like(scores, -torch.inf).triu(1)).softmax(-1), v)


def delta_rule(q, k, v, g, beta):
    q, k = (
        (each / (each.square().sum(-1, keepdim=True) + 1e-6).sqrt()).repeat_interleave(2, dim=1)
        for each in (q, k)
    )
    state, outs = v.new_zeros(v.shape[1], k.shape[2], v.shape[2]), []
    for t in range(len(q)):
        state = state * g[t].exp()[:, None, None]
        miss = v[t] - torch.einsum("hk,hkv->hv", k[t], state)
        state = state + torch.einsum("h,hk,hv->hkv", beta[t], k[t], miss)
        outs.append(torch.einsum("hk,hkv->hv", q[t], state) / k.shape[2] ** 0.5)
    return torch.stack(outs)


def compare(kernel, formula, groups, make):
    torch.manual_seed(0)
    prompts, responses = zip(*groups, strict=True)
    segments = Segments(prompts, responses, CPU)
    inputs = [each.requires_grad_() for each in make(segments.all.total)]
    exact = [each.detach().double().requires_grad_() for each in inputs]
    rows = torch.arange(segments.all.total).split(segments.all.lengths)
    wholes = [
        *rows[: len(prompts)],
        *(torch.cat([rows[p], own]) for p, own in zip(segments.parents, rows[len(prompts) :], strict=True)),
    ]
    wanted = torch.cat(
        [
            formula(*(each[whole] for each in exact))[-len(own) :]
            for whole, own in zip(wholes, rows, strict=True)
        ]
    )
    got, upstream = kernel(*inputs, segments), torch.randn(wanted.shape)
    ours, theirs = (
        torch.autograd.grad(got, inputs, upstream),
        torch.autograd.grad(wanted, exact, upstream.double()),
    )
    for one, other in zip([got, *ours], [wanted, *theirs], strict=True):
        assert (one - other).norm() <= 2e-5 * other.norm() + 1e-6


@quick
@given(GROUPS)
def test_attention(groups):
    compare(segment_attention, attention, groups, lambda n: [torch.randn(n, heads, 8) for heads in (4, 2, 2)])


@quick
@given(GROUPS, st.sampled_from([0.01, 1.0, 8.0]))
def test_delta_rule(groups, decay):
    def make(n):
        return [
            torch.randn(n, 2, 8),
            torch.randn(n, 2, 8),
            torch.randn(n, 4, 6),
            -decay * torch.rand(n, 4),
            torch.rand(n, 4),
        ]

    compare(forked_delta_rule, delta_rule, groups, make)


@quick
@given(GROUPS)
def test_convolution(groups):
    weight = torch.arange(20.0).view(5, 4).sin()

    def formula(x):
        return functional.silu((functional.pad(x, (0, 0, 3, 0)).unfold(0, 4, 1) * weight).sum(-1))

    compare(
        lambda x, segments: forked_convolution(x, weight, segments),
        formula,
        groups,
        lambda n: [torch.randn(n, 5)],
    )


@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [
        (flash_attention, torch.bfloat16),
        (flash_attention, torch.float32),
        (cudnn_attention.CudnnAttention(least_work=0), torch.bfloat16),
    ],
)
def test_the_cuda_calls_fit_pytorchs_own_shape_rules(kernel, dtype):
    """No kernel runs: fake CUDA tensors check the arguments and the shapes that come back."""
    segments = Segments([256, 128], [[5, 3], [9]], CPU)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        q, k = (
            torch.empty(17, 4, 64, dtype=dtype, device="cuda"),
            torch.empty(384, 2, 64, dtype=dtype, device="cuda"),
        )
        spans = segments.groups, segments.prompts
        for each in spans:
            each.offsets = torch.empty(3, dtype=torch.int32, device="cuda")
        out, lse = kernel.attend(q, k, k, *spans, False)
        grads = kernel.attend_backward(out, q, k, k, out, lse, *spans, False)
    assert (out.shape, lse.shape, lse.dtype) == (q.shape, (17, 4), torch.float32)
    assert [each.shape for each in grads] == [q.shape, k.shape, k.shape]


@pytest.mark.parametrize(
    "device",
    ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))],
)
def test_the_start_up_check_passes_bf16_and_sees_a_wrong_kernel(monkeypatch, device):
    shape = kernel_errors.AttentionShape(size=16, group=2, causal=True)

    def error():
        return kernel_errors.attention(flash_attention, shape, torch.bfloat16, torch.device(device))

    def not_causal_in_bf16(q, k, v, segments, causal, kernel):
        return segment_attention(q, k, v, segments, causal and q.dtype == torch.float32, kernel)

    assert 0 < error() < 0.05
    monkeypatch.setattr(kernel_errors, "segment_attention", not_causal_in_bf16)
    assert error() > 0.05
