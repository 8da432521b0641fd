"""Megatron's transformer layers as we configure them, from Transformer Engine's parts or the local ones."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.transformer_block import TransformerBlock, TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from torch import Tensor, nn
from torch.nn import functional

from megatron_opdv.config.layout import Layout
from megatron_opdv.models.experts.layer import expert_layer
from megatron_opdv.models.kernels.attention import SegmentAttention


class Norm(nn.Module):
    """Megatron's own torch norm refuses sequence parallelism and zero-centred weights."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.eps, self.zero_centred = eps, config.layernorm_zero_centered_gamma
        self.weight = nn.Parameter(torch.empty(hidden_size, dtype=config.params_dtype))
        has_bias = config.normalization == "LayerNorm"
        self.bias = nn.Parameter(torch.empty_like(self.weight)) if has_bias else None
        for weight in self.parameters():
            vars(weight)["sequence_parallel"] = config.sequence_parallel

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is not None:
            # In bf16 the CPU's kernel sums the weights' gradients in bf16, which is far from right.
            kind = torch.float32 if x.is_cpu else x.dtype
            weight, bias = self.weight.to(kind), self.bias.to(kind)
            return functional.layer_norm(x.to(kind), weight.shape, weight, bias, self.eps).to(x.dtype)
        if self.zero_centred:
            scale = 1 + self.weight.float()
            return functional.rms_norm(x.float(), scale.shape, scale, self.eps).to(x.dtype)
        return functional.rms_norm(x, self.weight.shape, self.weight, self.eps)


@dataclass(frozen=True)
class LayerClasses:
    """A layer's classes. Transformer Engine's column-parallel layer holds the norm before it."""

    column: type = ColumnParallelLinear
    row: type = RowParallelLinear
    norm: type = Norm
    norm_before_column: type = Norm
    plain_column: type = ColumnParallelLinear  # never holds a norm

    @staticmethod
    def of(layout: Layout) -> LayerClasses:
        if not layout.transformer_engine:
            return LayerClasses()
        from megatron.core.extensions import transformer_engine as te

        return LayerClasses(
            te.TELayerNormColumnParallelLinear,
            te.TERowParallelLinear,
            te.TENorm,
            IdentityOp,
            te.TEColumnParallelLinear,
        )


class Attention(SelfAttention):
    def _apply_output_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        # Megatron compiles this, which needs a C++ compiler on the CPU and recompiles as lengths vary.
        return x * gate.reshape(x.shape).sigmoid()


class Layer(TransformerLayer):
    """Adds DeepStack's features, which come as `context`, [levels, tokens, 1, hidden], one level a layer."""

    def forward(self, hidden_states: Tensor, /, *, context: Tensor | None = None, **kwargs: Any) -> Any:
        hidden_states, _ = super().forward(hidden_states, **kwargs)
        if context is None:
            return hidden_states, None
        return hidden_states + context[0], context[1:] if len(context) > 1 else None


def attention_spec(parts: LayerClasses, causal: bool, qk_norm: bool = False) -> ModuleSpec:
    norm = parts.norm if qk_norm else None
    return ModuleSpec(
        Attention,
        params={"attn_mask_type": AttnMaskType.causal if causal else AttnMaskType.no_mask},
        submodules=SelfAttentionSubmodules(parts.column, SegmentAttention, parts.row, norm, norm),
    )


def build_block(
    config: TransformerConfig,
    parts: LayerClasses,
    mixers: list[ModuleSpec],
    first: bool = True,
    final_norm: bool = True,
    sparse: Container[int] = (),
) -> TransformerBlock:
    """One layer for each mixer, an attention or a recurrent module. The `sparse` ones have experts."""
    shared = TransformerLayerSubmodules(
        input_layernorm=parts.norm_before_column,
        pre_mlp_layernorm=parts.norm_before_column,
        mlp=partial(MLP.as_mlp_submodule, submodules=MLPSubmodules(parts.column, parts.row)),
        self_attn_bda=get_bias_dropout_add,
        mlp_bda=get_bias_dropout_add,
    )
    with_experts = replace(
        shared, pre_mlp_layernorm=parts.norm, mlp=expert_layer(parts.plain_column, parts.row)
    )
    layers = [
        ModuleSpec(
            Layer, submodules=replace(with_experts if index in sparse else shared, self_attention=mixer)
        )
        for index, mixer in enumerate(mixers)
    ]
    return TransformerBlock(
        config, TransformerBlockSubmodules(layers, parts.norm), pre_process=first, post_process=final_norm
    )


def base_config(layout: Layout, **shape: Any) -> TransformerConfig:
    dtype = torch.bfloat16 if layout.bf16 else torch.float32
    return TransformerConfig(
        tensor_model_parallel_size=layout.tensor_model_parallel_size,
        bf16=layout.bf16,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        perform_initialization=False,
        use_cpu_initialization=not torch.cuda.is_available(),
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bias_dropout_fusion=layout.fuses("bias_dropout"),
        apply_rope_fusion=layout.fuses("rope"),
        **shape,
    )


def vision_config(layout: Layout, vision: Any, eps: float) -> TransformerConfig:
    """The encoder is tensor-parallel but not sequence-parallel, as its patches may not split evenly."""
    recompute = {"recompute_granularity": "full", "recompute_method": "block"}
    recompute |= {"recompute_num_layers": vision.num_hidden_layers}
    # Megatron's fused GELU computes the tanh form, but is selected by passing the exact `functional.gelu`.
    exact = vision.hidden_act == "gelu"
    fused = layout.fuses("bias_gelu") and not exact
    return base_config(
        layout,
        num_layers=vision.num_hidden_layers,
        hidden_size=vision.hidden_size,
        ffn_hidden_size=vision.intermediate_size,
        num_attention_heads=vision.num_attention_heads,
        activation_func=functional.gelu if exact or fused else partial(functional.gelu, approximate="tanh"),
        bias_activation_fusion=fused,
        layernorm_epsilon=eps,
        **(recompute if layout.recompute_granularity == "full" else {}),
    )
