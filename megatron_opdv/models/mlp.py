"""Megatron's MLP with our fused activations, which fall back to their plain forms where they must."""

from typing import Any

from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from torch import Tensor
from torch.nn import functional

from megatron_opdv.models.kernels.pointwise import bias_gelu, swiglu


def tanh_gelu(x: Tensor) -> Tensor:
    """The `activation_func` of a config whose GELU is the tanh approximation."""
    return functional.gelu(x, approximate="tanh")


class Mlp(MLP):
    """SwiGLU with no bias for a language model, or GELU with a bias for an encoder."""

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, Tensor | None]:
        """Return the output, and the bias that is still to be added to it."""
        wide, bias = self.linear_fc1(hidden)
        if self.config.gated_linear_unit:
            return self.linear_fc2(swiglu(wide))
        approximated = self.config.activation_func is tanh_gelu
        return self.linear_fc2(bias_gelu(wide, bias=bias, approximate="tanh" if approximated else "none"))


class SharedExpert(SharedExpertMLP, Mlp):
    """The expert that every token takes. Megatron's class gates what `Mlp` computes."""
