"""Activations, gates and norms, each as one fused function."""

from typing import Literal

from torch import Tensor
from torch.nn import functional

from megatron_opdv.models.kernels.fusion import fused


@fused(switch="bias_swiglu")
def swiglu(gate_and_up: Tensor) -> Tensor:
    """From [..., 2 * width] to [..., width]."""
    gate, up = gate_and_up.chunk(2, dim=-1)
    return functional.silu(gate) * up


@fused(switch="bias_swiglu")
def weighted_swiglu(gate_and_up: Tensor, probabilities: Tensor) -> Tensor:
    """SwiGLU of [tokens, 2 * width], with each token scaled by its router probability, [tokens]."""
    gate, up = gate_and_up.chunk(2, dim=-1)
    return functional.silu(gate) * up * probabilities[:, None].to(up.dtype)


@fused(switch="bias_gelu")
def bias_gelu(x: Tensor, *, bias: Tensor, approximate: Literal["none", "tanh"]) -> Tensor:
    return functional.gelu(x + bias, approximate=approximate)


@fused(switch="bias_dropout", linear=True)
def add_bias_and_residual(x: Tensor, residual: Tensor, *, bias: Tensor) -> Tensor:
    return x + bias + residual


@fused()
def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    return x * gate.sigmoid()


@fused()
def zero_centred_rms_norm(x: Tensor, *, weight: Tensor, eps: float) -> Tensor:
    """RMSNorm with the scale 1 + `weight`, which bf16 could not hold."""
    return functional.rms_norm(x.float(), weight.shape, 1 + weight.float(), eps).to(x.dtype)


@fused()
def gated_rms_norm(x: Tensor, gate: Tensor, *, weight: Tensor, eps: float) -> Tensor:
    """RMSNorm of each head of `x`, [tokens, heads, size], times SiLU of `gate`, [tokens, heads * size]."""
    return functional.rms_norm(x, weight.shape, weight, eps).flatten(1) * functional.silu(gate)


@fused()
def delta_rule_gates(a: Tensor, b: Tensor, *, a_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    """Gated DeltaNet's log decay g, in float32, and its write strength β. All are [tokens, heads]."""
    return -a_log.exp() * functional.softplus(a.float() + dt_bias), b.sigmoid()
