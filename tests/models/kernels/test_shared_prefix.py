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
    """Causal attention over one sequence, with two query heads for each key head."""
    k = k.repeat_interleave(2, dim=1)
    v = v.repeat_interleave(2, dim=1)
    scores = torch.einsum("thd,shd->hts", q, k) / q.shape[-1] ** 0.5
    causal_mask = torch.full_like(scores, -torch.inf).triu(1)
    return torch.einsum("hts,shd->thd", (scores + causal_mask).softmax(-1), v)


def unit_length(vectors):
    return vectors / (vectors.square().sum(-1, keepdim=True) + 1e-6).sqrt()


def delta_rule(q, k, v, g, beta):
    """The gated delta rule over one sequence, a token at a time, with two value heads for each key head."""
    q = unit_length(q).repeat_interleave(2, dim=1)
    k = unit_length(k).repeat_interleave(2, dim=1)
    _, heads, key_size = k.shape
    state = v.new_zeros(heads, key_size, v.shape[2])
    outputs = []
    for t in range(len(q)):
        state = state * g[t].exp()[:, None, None]
        miss = v[t] - torch.einsum("hk,hkv->hv", k[t], state)
        state = state + torch.einsum("h,hk,hv->hkv", beta[t], k[t], miss)
        outputs.append(torch.einsum("hk,hkv->hv", q[t], state) / key_size**0.5)
    return torch.stack(outputs)


def apply_to_each_sequence(formula, inputs, segments):
    """Apply `formula` to each prompt, and to each response after a copy of its prompt. Pack the outputs."""
    rows_by_segment = torch.arange(segments.all.total).split(segments.all.lengths)
    prompt_count = len(segments.prompts.lengths)
    sequences = list(rows_by_segment[:prompt_count])
    for parent, response_rows in zip(segments.parents, rows_by_segment[prompt_count:], strict=True):
        sequences.append(torch.cat([rows_by_segment[parent], response_rows]))

    outputs = []
    for sequence_rows, own_rows in zip(sequences, rows_by_segment, strict=True):
        output = formula(*(tensor[sequence_rows] for tensor in inputs))
        outputs.append(output[-len(own_rows) :])
    return torch.cat(outputs)


def compare(kernel, formula, groups, make_inputs):
    """Assert that `kernel` on a packed row gives the output and the gradients of `formula` in float64.

    `groups` holds each prompt's length with those of its responses. `make_inputs` takes the row's length.
    """
    torch.manual_seed(0)
    prompts, responses = zip(*groups, strict=True)
    segments = Segments(prompts, responses, CPU)
    inputs = [tensor.requires_grad_() for tensor in make_inputs(segments.all.total)]
    exact_inputs = [tensor.detach().double().requires_grad_() for tensor in inputs]

    wanted = apply_to_each_sequence(formula, exact_inputs, segments)
    got = kernel(*inputs, segments)
    upstream = torch.randn(wanted.shape)
    got_gradients = torch.autograd.grad(got, inputs, upstream)
    wanted_gradients = torch.autograd.grad(wanted, exact_inputs, upstream.double())
    for result, reference in zip([got, *got_gradients], [wanted, *wanted_gradients], strict=True):
        assert (result - reference).norm() <= 2e-5 * reference.norm() + 1e-6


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
        (cudnn_attention.CudnnAttention(min_work=0), torch.bfloat16),
    ],
)
def test_the_cuda_calls_fit_pytorchs_own_shape_rules(kernel, dtype):
    """No kernel runs: fake CUDA tensors check the arguments and the shapes that come back."""
    segments = Segments([256, 128], [[5, 3], [9]], CPU)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        q = torch.empty(17, 4, 64, dtype=dtype, device="cuda")
        k = torch.empty(384, 2, 64, dtype=dtype, device="cuda")
        spans = segments.groups, segments.prompts
        for side in spans:
            side.offsets = torch.empty(3, dtype=torch.int32, device="cuda")
        out, lse = kernel.attend(q, k, k, *spans, False)
        grads = kernel.attend_backward(out, q, k, k, out, lse, *spans, False)
    assert (out.shape, lse.shape, lse.dtype) == (q.shape, (17, 4), torch.float32)
    assert [grad.shape for grad in grads] == [q.shape, k.shape, k.shape]


@pytest.mark.parametrize(
    "device",
    ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))],
)
def test_the_start_up_check_passes_bf16_and_sees_a_wrong_kernel(monkeypatch, device):
    shape = kernel_errors.AttentionShape(head_size=16, group_size=2, causal=True)

    def error():
        return kernel_errors.attention(flash_attention, shape, torch.bfloat16, torch.device(device))

    def not_causal_in_bf16(q, k, v, segments, causal, kernel):
        return segment_attention(q, k, v, segments, causal and q.dtype == torch.float32, kernel)

    assert 0 < error() < 0.05
    monkeypatch.setattr(kernel_errors, "segment_attention", not_causal_in_bf16)
    assert error() > 0.05
