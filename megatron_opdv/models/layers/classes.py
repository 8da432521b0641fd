"""The linear layers and norms that layers are built from: Transformer Engine's, or the local ones."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.identity_op import IdentityOp
from torch import Tensor, nn
from torch.nn import functional

from megatron_opdv.config.layout import Layout
from megatron_opdv.models.kernels.pointwise import zero_centred_rms_norm


class Norm(nn.Module):
    """LayerNorm or RMSNorm, as the config says.

    Megatron's own torch norm refuses sequence parallelism and zero-centred weights.
    """

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.zero_centred = config.layernorm_zero_centered_gamma
        self.weight = nn.Parameter(torch.empty(hidden_size, dtype=config.params_dtype))
        has_bias = config.normalization == "LayerNorm"
        self.bias = nn.Parameter(torch.empty_like(self.weight)) if has_bias else None
        for parameter in self.parameters():
            vars(parameter)["sequence_parallel"] = config.sequence_parallel

    def forward(self, x: Tensor) -> Tensor:
        """Normalise the last dimension of `x`, [..., hidden]."""
        if self.bias is not None:
            # In bf16 the CPU's kernel sums the weights' gradients in bf16, which is far from right.
            dtype = torch.float32 if x.is_cpu else x.dtype
            weight = self.weight.to(dtype)
            bias = self.bias.to(dtype)
            normed = functional.layer_norm(x.to(dtype), weight.shape, weight, bias, self.eps)
            return normed.to(x.dtype)
        if self.zero_centred:
            return zero_centred_rms_norm(x, weight=self.weight, eps=self.eps)
        return functional.rms_norm(x, self.weight.shape, self.weight, self.eps)


@dataclass(frozen=True)
class LayerClasses:
    """The classes of a layer's parts. Transformer Engine's column-parallel layer holds the norm before it."""

    column: type = ColumnParallelLinear
    row: type = RowParallelLinear
    norm: type = Norm
    norm_before_column: type = Norm  # does nothing where `column` holds that norm
    plain_column: type = ColumnParallelLinear  # never holds a norm

    @staticmethod
    def of(layout: Layout) -> LayerClasses:
        """Return Transformer Engine's classes if the layout asks for them, and else the local ones."""
        if not layout.transformer_engine:
            return LayerClasses()
        from megatron.core.extensions import transformer_engine as te

        return LayerClasses(
            column=te.TELayerNormColumnParallelLinear,
            row=te.TERowParallelLinear,
            norm=te.TENorm,
            norm_before_column=IdentityOp,
            plain_column=te.TEColumnParallelLinear,
        )
