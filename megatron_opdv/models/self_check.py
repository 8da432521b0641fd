"""Before a GPU trains, checks its attention and recurrent kernels against the CPU's tested ones."""

from __future__ import annotations

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from megatron_opdv.errors import RunError
from megatron_opdv.models.attention import segment_attention
from megatron_opdv.models.delta_rule import fla_kernel, forked_delta_rule
from megatron_opdv.models.family import Family
from megatron_opdv.models.layout import Layout
from megatron_opdv.models.segments import Segments

log = logging.getLogger(__name__)

_PROMPTS, _RESPONSES = [150, 37], [[70, 1, 9], [33, 12]]
_TOKENS = sum(_PROMPTS) + sum(map(sum, _RESPONSES))


def check_kernels(family: Family, layout: Layout, device: torch.device) -> None:
    if device.type == "cpu":
        return
    dtype = torch.bfloat16 if layout.bf16 else torch.float32
    for name, error in kernel_errors(family, dtype, device).items():
        if not error < (0.05 if layout.bf16 else 0.005):
            raise RunError(
                f"this GPU's {name} is wrong by {error:.2g} against the CPU's, so training would be too. "
                "Please report it, with the output of `opdv doctor --gpu`."
            )


def kernel_errors(family: Family, dtype: torch.dtype, device: torch.device) -> dict[str, float]:
    """The largest relative error in each kernel's output and gradients."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(_TOKENS, *shape, generator=generator).to(dtype)

    size = family.text.head_dim
    errors = {"attention": _error(segment_attention, [draw(4, size), draw(2, size), draw(2, size)], device)}
    if "linear_attention" in (getattr(family.text, "layer_types", None) or ()):
        if not fla_kernel():
            log.warning("Gated DeltaNet will be slow: pip install flash-linear-attention")
        keys, values = family.text.linear_key_head_dim, family.text.linear_value_head_dim
        inputs = [
            draw(2, keys),
            draw(2, keys),
            draw(4, values),
            -draw(4).float().abs() / 20,
            draw(4).sigmoid(),
        ]
        errors["gated delta rule"] = _error(forked_delta_rule, inputs, device)
    return errors


def _error(kernel: Callable[..., Tensor], inputs: list[Tensor], device: torch.device) -> float:
    def run(tensors: list[Tensor]) -> list[Tensor]:
        tensors = [tensor.detach().requires_grad_() for tensor in tensors]
        out = kernel(*tensors, Segments(_PROMPTS, _RESPONSES, tensors[0].device))
        grads = torch.autograd.grad(out.float().square().sum(), tensors)
        return [tensor.detach().float().cpu() for tensor in (out, *grads)]

    pairs = zip(
        run([tensor.to(device) for tensor in inputs]), run([tensor.float() for tensor in inputs]), strict=True
    )
    return float(torch.stack([(got - wanted).norm() / wanted.norm() for got, wanted in pairs]).max())
