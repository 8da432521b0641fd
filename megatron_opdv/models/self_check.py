"""Before a GPU trains, chooses its attention kernel and checks its kernels against the CPU's tested ones."""

import logging
import os
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.fusions.fused_bias_gelu import bias_gelu_impl
from megatron.core.fusions.fused_bias_swiglu import bias_swiglu_impl
from megatron.core.models.common.embeddings import rope_utils
from torch import Tensor
from torch.nn import attention, functional

from megatron_opdv.config.layout import Layout
from megatron_opdv.errors import RunError, UserError, first_line
from megatron_opdv.models.experts.layer import grouped_product
from megatron_opdv.models.families.base import Family
from megatron_opdv.models.kernels import cudnn_attention
from megatron_opdv.models.kernels.attention import segment_attention
from megatron_opdv.models.kernels.delta_rule import fla_kernel, forked_delta_rule, triton_fault
from megatron_opdv.models.kernels.segments import Segments

log = logging.getLogger(__name__)

type Kernel = Callable[..., Tensor]

# Long and even enough for cuDNN to be chosen. It pads three prompts to four, which tests an empty span too.
PROMPTS, RESPONSES = [1100, 537, 61], [[70, 1, 9], [33, 12], [5]]
TOKENS = sum(PROMPTS) + sum(map(sum, RESPONSES))


def tolerance(dtype: torch.dtype) -> float:
    return 0.005 if dtype == torch.float32 else 0.05


def check_kernels(families: list[Family], layout: Layout, device: torch.device) -> None:
    if device.type == "cpu":
        return
    dtype = torch.bfloat16 if layout.bf16 else torch.float32
    if any(family.recurrent_layers for family in families) and layout.bf16:
        if fault := triton_fault(device):
            raise UserError(fault)
        if not fla_kernel():
            log.warning("Gated DeltaNet will be slow: pip install flash-linear-attention")
    cases = list(dict.fromkeys(case for family in families for case in _attention_cases(family)))
    log.info("Attention: %s.", choose_attention(cases, dtype, device))
    for name, error in (each for family in families for each in kernel_errors(family, dtype, device).items()):
        if not error < tolerance(dtype):
            raise RunError(
                f"this GPU's {name} is wrong by {error:.2g} against the CPU's, so training would be too. "
                "Please report it, with the output of `opdv doctor --gpu`."
            )
    for name in layout.fusions:
        if fault := _fault(partial(fusion_error, name, dtype, device), dtype):
            raise UserError(
                f"Megatron's fused {name} kernel {fault}. Pass --no-{name.replace('_', '-')}-fusion; "
                "if it could not be compiled, installing gcc and Python's headers may cure it."
            )


def choose_attention(cases: list[tuple[int, bool]], dtype: torch.dtype, device: torch.device) -> str:
    """Turn on the first kernel that proves right here: FlashAttention 3, cuDNN's, or PyTorch's default.

    Each case is a head size, and whether attention is causal there.
    """
    cudnn_attention.checked_sizes.clear()
    if dtype == torch.float32:
        return "PyTorch's memory-efficient kernel"
    wanted = os.environ.get("OPDV_ATTENTION", "")
    if wanted not in ("", "flash3", "cudnn", "flash2"):
        raise UserError(f"OPDV_ATTENTION must be flash3, cudnn or flash2, not {wanted!r}.")
    notes = ""
    hopper = torch.cuda.get_device_capability(device)[0] == 9

    def with_flash3() -> float:
        attention.activate_flash_attention_impl("FA3")  # PyTorch then sends our calls to it
        return float(torch.tensor([attention_error(*case, dtype, device) for case in cases]).max())

    if wanted in ("", "flash3") and hopper and find_spec("flash_attn_interface"):
        if not (fault := _fault(with_flash3, dtype)):
            return "FlashAttention 3"
        if hasattr(attention, "restore_flash_attention_impl"):
            attention.restore_flash_attention_impl()
        notes += f"; FlashAttention 3 {fault}"
    if wanted in ("", "cudnn") and cudnn_attention.is_offered(device):
        for size in {size for size, _ in cases}:
            cudnn_attention.checked_sizes.add(size)
            errors = (partial(attention_error, *case, dtype, device) for case in cases if case[0] == size)
            if fault := next(filter(None, (_fault(error, dtype) for error in errors)), None):
                cudnn_attention.checked_sizes.remove(size)
                notes += f"; at head size {size} cuDNN {fault}"
    return "cuDNN for long spans, else " * bool(cudnn_attention.checked_sizes) + "FlashAttention 2" + notes


def kernel_errors(family: Family, dtype: torch.dtype, device: torch.device) -> dict[str, float]:
    """The largest relative error in each kernel's output and gradients."""
    cases = zip(("attention", "vision attention"), _attention_cases(family), strict=True)
    errors = {name: attention_error(*case, dtype, device) for name, case in cases}
    if family.recurrent_layers:
        inputs = delta_rule_inputs(family.text.linear_key_head_dim, family.text.linear_value_head_dim, dtype)
        kernel = on_segments(forked_delta_rule)
        errors["gated delta rule"] = relative_error(kernel, kernel, inputs, device)
    if family.experts:
        errors["grouped product"] = grouped_product_error(dtype, device)
    return errors


def grouped_product_error(dtype: torch.dtype, device: torch.device) -> float:
    """With experts that get no token, first, last and between, and odd counts."""
    counts = [0, 1, 0, 129, TOKENS - 137, 7, 0]
    x, weights = draw(dtype, (64,), (64,))
    weights = weights[: len(counts) * 96].unflatten(0, (-1, 96))

    def plain(x: Tensor, weights: Tensor) -> Tensor:
        return torch.cat([rows @ weight.T for rows, weight in zip(x.split(counts), weights, strict=True)])

    ends = torch.tensor(counts).cumsum(0, dtype=torch.int32).to(device)
    return relative_error(partial(grouped_product, ends=ends), plain, [x, weights], device)


def attention_error(size: int, causal: bool, dtype: torch.dtype, device: torch.device) -> float:
    kernel = on_segments(partial(segment_attention, causal=causal))
    inputs = draw(dtype, (4, size), *[(2 if causal else 4, size)] * 2)
    return relative_error(kernel, kernel, inputs, device)


def fusion_error(name: str, dtype: torch.dtype, device: torch.device) -> float:
    x, other, angles = draw(dtype, (1, 128), (1, 128), (1, 1, 32))
    angles = angles.float()
    # Each is the fused kernel, the plain formula and their inputs.
    cases: dict[str, tuple[Kernel, Kernel, list[Tensor]]] = {
        "bias_swiglu": (
            lambda x: bias_swiglu_impl(x, None),
            lambda x: functional.silu(x[..., :64]) * x[..., 64:],
            [x],
        ),
        "bias_gelu": (
            bias_gelu_impl,
            lambda x, bias: functional.gelu(x + bias, approximate="tanh"),
            [x, other[0, 0]],
        ),
        "bias_dropout": (
            lambda x, bias, residual: get_bias_dropout_add(True, True)((x, bias), residual, 0.0),
            lambda x, bias, residual: x + bias + residual,
            [x, other[0, 0], other],
        ),
        "rope": (
            lambda x: rope_utils.fused_apply_rotary_pos_emb(x, angles.to(x.device)),
            lambda x: rope_utils._apply_rotary_pos_emb_bshd(x, angles),
            [x.view(-1, 1, 2, 64)],
        ),
    }
    return relative_error(*cases[name], device)


def draw(dtype: torch.dtype, *shapes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(TOKENS, *shape, generator=generator).to(dtype) for shape in shapes]


def delta_rule_inputs(keys: int, values: int, dtype: torch.dtype) -> list[Tensor]:
    q, k, v, g, beta = draw(dtype, (2, keys), (2, keys), (4, values), (4,), (4,))
    return [q, k, v, -g.float().abs() / 20, beta.sigmoid()]


def on_segments(kernel: Kernel) -> Kernel:
    return lambda *tensors: kernel(*tensors, Segments(PROMPTS, RESPONSES, tensors[0].device))


def relative_error(
    kernel: Kernel,
    reference: Kernel,
    inputs: list[Tensor],
    device: torch.device,
    exact: torch.dtype = torch.float32,
) -> float:
    """The largest error in the output or a gradient of `kernel` on the device. `reference` uses the CPU."""

    def run(function: Kernel, tensors: list[Tensor]) -> list[Tensor]:
        tensors = [tensor.detach().requires_grad_() for tensor in tensors]
        out = function(*tensors)
        grads = torch.autograd.grad(out.float().square().sum(), tensors)
        return [tensor.detach().cpu().to(exact) for tensor in (out, *grads)]

    got = run(kernel, [tensor.to(device) for tensor in inputs])
    pairs = zip(got, run(reference, [tensor.to(exact) for tensor in inputs]), strict=True)
    return float(torch.stack([(got - wanted).norm() / wanted.norm() for got, wanted in pairs]).max())


def _attention_cases(family: Family) -> list[tuple[int, bool]]:
    """The head size of the language model and of the encoder, and whether each is causal."""
    vision = family.vision
    return [(family.text.head_dim, True), (vision.hidden_size // vision.num_attention_heads, False)]


def _fault(measure: Callable[[], float], dtype: torch.dtype) -> str | None:
    try:
        error = measure()
    except Exception as failure:  # an optional kernel may raise anything; report it and go on
        return f"failed ({first_line(failure)})"
    return None if error < tolerance(dtype) else f"is wrong by {error:.2g}"
