"""Megatron's transformer layers as we configure them, from Transformer Engine's parts or the local ones."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.transformer_block import TransformerBlock, TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from torch import Tensor, nn
from torch.nn import functional

from megatron_opdv.config.layout import Layout
from megatron_opdv.models.experts.layer import expert_layer
from megatron_opdv.models.kernels.attention import SegmentAttention
from megatron_opdv.models.kernels.pointwise import add_bias_and_residual, sigmoid_gate, zero_centred_rms_norm
from megatron_opdv.models.kernels.qkv import split_and_rotate, split_norm_and_rotate, split_qkv
from megatron_opdv.models.mlp import Mlp, tanh_gelu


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
            return zero_centred_rms_norm(x, weight=self.weight, eps=self.eps)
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
    """Megatron's attention layer, with all that lies between its projections fused."""

    def forward(
        self, hidden: Tensor, *, rotary_pos_emb: Tensor | None, packed_seq_params: Any, **_: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Return the output, and the bias that is still to be added to it.

        Args:
            hidden: [tokens, 1, width].
            rotary_pos_emb: RoPE's cosines and sines, [tokens, 2, pairs], where Megatron's layer takes angles.
            packed_seq_params: The row's Segments, or a sampler's cache.
        """
        qkv = self.linear_qkv(hidden)[0]
        qkv = qkv.view(len(qkv), self.num_query_groups_per_partition, -1, self.hidden_size_per_attention_head)
        q, k, v, *gates = self._heads(qkv, rotary_pos_emb)

        recomputes = self.checkpoint_core_attention and self.training
        attend = self._checkpointed_attention_forward if recomputes else self.core_attention
        out = attend(q[:, None], k[:, None], v[:, None], None, packed_seq_params=packed_seq_params)
        if gates:
            out = sigmoid_gate(out, gates[0].view_as(out))
        return self.linear_proj(out)

    def _heads(self, qkv: Tensor, rotation: Tensor | None) -> tuple[Tensor, ...]:
        """Queries, keys, values and any gates, each [tokens, heads, size]."""
        if rotation is None:
            return split_qkv(qkv)
        if self.q_layernorm is None:
            return split_and_rotate(qkv, rotation)
        return split_norm_and_rotate(
            qkv,
            rotation,
            query_weight=self.q_layernorm.weight,
            key_weight=self.k_layernorm.weight,
            eps=self.config.layernorm_epsilon,
            zero_centred=self.config.layernorm_zero_centered_gamma,
            gated=self.config.attention_output_gate,
        )


def _add_to_residual(output: tuple[Tensor, Tensor | None], residual: Tensor, _dropout: float) -> Tensor:
    x, bias = output
    if bias is None:
        return residual + x
    return add_bias_and_residual(x, residual, bias=bias)


def _get_residual_add(_training: bool, _fused: bool) -> Callable[..., Tensor]:
    """Stands in for Megatron's `get_bias_dropout_add`. No model of ours has dropout."""
    return _add_to_residual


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
        mlp=partial(Mlp.as_mlp_submodule, submodules=MLPSubmodules(parts.column, parts.row)),
        self_attn_bda=_get_residual_add,
        mlp_bda=_get_residual_add,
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
        **shape,
    )


def vision_config(layout: Layout, vision: Any, eps: float) -> TransformerConfig:
    """The encoder is tensor-parallel but not sequence-parallel, as its patches may not split evenly."""
    recompute = {"recompute_granularity": "full", "recompute_method": "block"}
    recompute |= {"recompute_num_layers": vision.num_hidden_layers}
    return base_config(
        layout,
        num_layers=vision.num_hidden_layers,
        hidden_size=vision.hidden_size,
        ffn_hidden_size=vision.intermediate_size,
        num_attention_heads=vision.num_attention_heads,
        activation_func=functional.gelu if vision.hidden_act == "gelu" else tanh_gelu,
        layernorm_epsilon=eps,
        **(recompute if layout.recompute_granularity == "full" else {}),
    )
