"""Megatron's MLP with our fused activations, which fall back to their plain forms where they must."""

from typing import Any, Literal

from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from torch import Tensor
from torch.nn import functional

from megatron_opdv.models.kernels.fusion import fused
from megatron_opdv.models.kernels.pointwise import bias_gelu, swiglu
from megatron_opdv.models.layers.activations import tanh_gelu


class Mlp(MLP):
    """SwiGLU or GeGLU with no bias for a language model, or GELU or SwiGLU with one for an encoder."""

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, Tensor | None]:
        """From `hidden`, [tokens, 1, hidden], to the output and the bias that is still to be added to it."""
        intermediate, bias = self.linear_fc1(hidden)
        return self.linear_fc2(self._activate(intermediate, bias))

    def _activate(self, intermediate: Tensor, bias: Tensor) -> Tensor:
        """Apply the config's activation to the first layer's output. Only an encoder's has a `bias`."""
        activation = self.config.activation_func
        approximate: Literal["none", "tanh"] = "tanh" if activation is tanh_gelu else "none"
        if not self.config.gated_linear_unit:
            return bias_gelu(intermediate, bias=bias, approximate=approximate)
        if self.config.add_bias_linear:
            assert activation is functional.silu, "no encoder has GeGLU with a bias"
            return bias_swiglu(intermediate, bias=bias)
        if activation is functional.silu:
            return swiglu(intermediate)
        return geglu(intermediate, approximate=approximate)


class SharedExpert(SharedExpertMLP, Mlp):
    """The expert that every token takes. Megatron's class gates what `Mlp` computes."""


@fused(switch="bias_gelu")
def geglu(gate_and_up: Tensor, *, approximate: Literal["none", "tanh"]) -> Tensor:
    """From [..., 2 * width] to [..., width]: GELU of the first half, times the second half."""
    gate, up = gate_and_up.chunk(2, dim=-1)
    return functional.gelu(gate, approximate=approximate) * up


@fused(switch="bias_swiglu")
def bias_swiglu(gate_and_up: Tensor, *, bias: Tensor) -> Tensor:
    """From [..., 2 * width] to [..., width]: SwiGLU, after `bias`, [2 * width], is added."""
    gate, up = (gate_and_up + bias).chunk(2, dim=-1)
    return functional.silu(gate) * up
