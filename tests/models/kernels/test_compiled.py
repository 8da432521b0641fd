"""The fused functions under the real compiler, against plain autograd in float64; and their fallbacks."""

import pytest
import torch

from megatron_opdv.models.kernels import compiled, convolution, decode_attention, merge, pointwise, qkv
from megatron_opdv.models.kernels.accuracy import largest_error
from megatron_opdv.models.kernels.fusion import fused

NORMS = {"query_weight": (8,), "key_weight": (8,), "eps": 1e-6}
# Each function, its rows' shapes after the first dimension, and its keywords. A tuple is a weight's shape.
CASES = {
    "qkv": (qkv.split_and_rotate, [(2, 4, 8), (2, 4)], {}),
    "qkv with norms": (
        qkv.split_norm_and_rotate,
        [(2, 4, 8), (2, 4)],
        NORMS | {"zero_centred": False, "gated": False},
    ),
    "qkv with gates": (
        qkv.split_norm_and_rotate,
        [(2, 6, 8), (2, 1)],
        NORMS | {"zero_centred": True, "gated": True},
    ),
    "merge": (merge.merge, [(2, 8), (2,), (2, 8), (2,)], {}),
    "decoding's merge": (decode_attention._merge_and_unfold, [(2, 3, 8), (2, 3), (2, 3, 8), (2, 3)], {}),
    "swiglu": (pointwise.swiglu, [(1, 16)], {}),
    "experts' swiglu": (pointwise.weighted_swiglu, [(16,), ()], {}),
    "gelu": (pointwise.bias_gelu, [(1, 16)], {"bias": (16,), "approximate": "tanh"}),
    "residual": (pointwise.add_bias_and_residual, [(1, 16), (1, 16)], {"bias": (16,)}),
    "gate": (pointwise.sigmoid_gate, [(1, 16), (1, 16)], {}),
    "norm": (pointwise.zero_centred_rms_norm, [(1, 16)], {"weight": (16,), "eps": 1e-6}),
    "gated norm": (pointwise.gated_rms_norm, [(2, 8), (16,)], {"weight": (8,), "eps": 1e-6}),
    "decays": (pointwise.delta_rule_gates, [(4,), (4,)], {"a_log": (4,), "dt_bias": (4,)}),
    "convolution": (convolution._convolve, [(16,)], {"weight": (16, 4)}),
    "one token's convolution": (convolution.convolve_one_token, [(16,), (3, 16)], {"weight": (16, 4)}),
}
ONLY_FORWARD = {"decoding's merge", "one token's convolution", "merge"}


@pytest.fixture(autouse=True)
def compiling(monkeypatch):
    """Compile on the CPU too, and start with no faults."""
    monkeypatch.setenv("OPDV_COMPILE", "1")
    monkeypatch.setattr(compiled, "state", compiled.CompilerState())


def results(function, shapes, keywords, tokens, dtype, gradients=True):
    """Call `function` on random inputs. Return its outputs, and the gradients of all but RoPE's table."""
    generator = torch.Generator().manual_seed(tokens)

    def draw(*shape):
        return torch.randn(shape, generator=generator).to(dtype).requires_grad_(gradients)

    rows = [draw(tokens, *shape) for shape in shapes]
    takes_rope_table = len(shapes[0]) == 3 and len(rows) == 2
    if takes_rope_table:
        rows[1].requires_grad_(False)
    weights = {name: draw(*shape) for name, shape in keywords.items() if isinstance(shape, tuple)}
    outputs = function(*rows, **keywords | weights)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    if not gradients:
        return outputs
    leaves = [tensor for tensor in (*rows, *weights.values()) if tensor.requires_grad]
    upstream = [draw(*output.shape).to(output.dtype) for output in outputs]
    return [*outputs, *torch.autograd.grad(outputs, leaves, upstream)]


@pytest.mark.parametrize("name", CASES)
def test_a_compiled_function_is_right_for_any_number_of_tokens(name):
    function, shapes, keywords = CASES[name]
    gradients = name not in ONLY_FORWARD
    # The compiler may keep a second form, which sums a weight's gradient over many rows another way.
    for index, tokens in enumerate([37, 5000, 5, 700, 9000]):
        with torch._dynamo.config.patch(error_on_recompile=index > 1):
            got = results(function, shapes, keywords, tokens, torch.float32, gradients)
        wanted = results(function.function, shapes, keywords, tokens, torch.float64, gradients)
        assert largest_error(got, wanted) < 1e-5
    assert compiled.state.faults == [] and function.forward._forms


@pytest.mark.parametrize(("fault", "message"), [("raises", "could not be compiled"), ("lies", "is wrong by")])
def test_the_plain_form_runs_where_the_compiler_fails(monkeypatch, caplog, fault, message):
    def compile_badly(function):
        if fault == "raises":
            raise RuntimeError("Failed to find C compiler")
        return lambda *rows, **constants: tuple(2 * result for result in function(*rows, **constants))

    monkeypatch.setattr(compiled, "compile_for_any_length", compile_badly)
    plain = pointwise.swiglu.function
    function = fused()(plain)
    for tokens in 7, 9:
        got = results(function, [(16,)], {}, tokens, torch.float32)
        assert largest_error(got, results(plain, [(16,)], {}, tokens, torch.float64)) < 1e-6
    assert caplog.text.count(message) == (1 if fault == "raises" else 2)  # the forward and the backward pass


def test_a_flag_of_megatrons_keeps_its_function_uncompiled(monkeypatch):
    monkeypatch.setattr(compiled, "compile_for_any_length", None)
    compiled.state.switched_off = frozenset({"bias_swiglu"})
    results(pointwise.swiglu, [(16,)], {}, 3, torch.float32)
    assert compiled.state.faults == []
