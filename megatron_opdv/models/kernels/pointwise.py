"""Activations, gates and norms, each as one fused function.

`@fused` compiles a function's forward and backward pass on a GPU, and keeps at most its inputs for the
backward pass. Its `switch` is the NAME of the --no-NAME-fusion flag that turns the compiling off.
"""

from typing import Literal

from torch import Tensor
from torch.nn import functional

from megatron_opdv.models.kernels.fusion import fused


@fused(switch="bias_swiglu")
def swiglu(gate_and_up: Tensor) -> Tensor:
    """Return SiLU of the last axis's first half times its second: [..., 2 * width] to [..., width]."""
    gate, up = gate_and_up.chunk(2, dim=-1)
    return functional.silu(gate) * up


@fused(switch="bias_swiglu")
def weighted_swiglu(gate_and_up: Tensor, probabilities: Tensor) -> Tensor:
    """Return SwiGLU of [tokens, 2 * width], with each token scaled by its router probability, [tokens]."""
    gate, up = gate_and_up.chunk(2, dim=-1)
    return functional.silu(gate) * up * probabilities[:, None].to(up.dtype)


@fused(switch="bias_gelu")
def bias_gelu(x: Tensor, *, bias: Tensor, approximate: Literal["none", "tanh"]) -> Tensor:
    """Return GELU of `x + bias`, where `x` is [..., width] and `bias` is [width]."""
    return functional.gelu(x + bias, approximate=approximate)


@fused(switch="bias_dropout", linear=True)
def add_bias_and_residual(x: Tensor, residual: Tensor, *, bias: Tensor) -> Tensor:
    """Return the sum of `x` and `residual`, both [..., width], and `bias`, [width]."""
    return x + bias + residual


@fused()
def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    """Return `x` times the sigmoid of `gate`, which has the same shape."""
    return x * gate.sigmoid()


@fused()
def zero_centred_rms_norm(x: Tensor, *, weight: Tensor, eps: float) -> Tensor:
    """Return RMSNorm of `x` [..., width] with the scale 1 + `weight`, a sum that bf16 could not hold."""
    scale = 1 + weight.float()
    return functional.rms_norm(x.float(), weight.shape, scale, eps).to(x.dtype)


@fused()
def unweighted_rms_norm(x: Tensor, *, eps: float) -> Tensor:
    """Return RMSNorm of `x` [..., width], with no scale."""
    return over_rms(x, eps).to(x.dtype)


def over_rms(x: Tensor, eps: float) -> Tensor:
    """Return `x` [..., width] divided by its root mean square, in float32."""
    x = x.float()
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


@fused()
def gated_rms_norm(x: Tensor, gate: Tensor, *, weight: Tensor, eps: float) -> Tensor:
    """Return RMSNorm of each head of `x` [tokens, heads, size] times SiLU of `gate`.

    `gate` and the result are [tokens, heads * size], and `weight` is [size].
    """
    normed = functional.rms_norm(x, weight.shape, weight, eps)
    return normed.flatten(1) * functional.silu(gate)


@fused()
def delta_rule_gates(a: Tensor, b: Tensor, *, a_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    """Compute Gated DeltaNet's two gates.

    Args:
        a: The projection for the decay, [tokens, heads].
        b: The projection for the write strength, [tokens, heads].
        a_log: The log of each head's rate of decay, [heads].
        dt_bias: [heads].

    Returns:
        The log of the decay, g, in float32, and the write strength, β. Both are [tokens, heads].
    """
    log_decay = -a_log.exp() * functional.softplus(a.float() + dt_bias)
    return log_decay, b.sigmoid()
