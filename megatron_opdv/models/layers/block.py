"""Builds Megatron's TransformerBlock, for a language model or for an encoder."""

from collections.abc import Callable, Container
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.transformer_block import TransformerBlock, TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from torch import Tensor, nn

from megatron_opdv.config.layout import Layout
from megatron_opdv.models.experts.layer import moe_layer_builder
from megatron_opdv.models.kernels.pointwise import add_bias_and_residual
from megatron_opdv.models.layers.classes import LayerClasses
from megatron_opdv.models.layers.mlp import Mlp
from megatron_opdv.models.precision import params_dtype

type OutputAndBias = tuple[Tensor, Tensor | None]


class Layer(TransformerLayer):
    """Megatron's transformer layer, which also hands the next layer a second tensor.

    Attributes:
        ends_stage: Whether its output goes to another pipeline stage, which takes only one tensor.
    """

    ends_stage = False

    def forward(
        self, hidden_states: Tensor, /, *, context: Tensor | None = None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Return the layer's output, and the extra tensor (`context`) that it passes to the next layer.

        A pipeline stage sends only one tensor, so its last layer joins the two along their width.
        """
        hidden_states, carried = self.transform(hidden_states, context, **kwargs)
        if self.ends_stage and carried is not None:
            return torch.cat([hidden_states, carried], dim=-1), None
        return hidden_states, carried

    def transform(
        self, hidden: Tensor, carried: Tensor | None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Return the layer's output, and what is carried on to later layers.

        DeepStack adds image features from the encoder's inner layers to the outputs of the first decoder
        layers, one level each. `carried` is None once they are used up, and in a model without them.

        Args:
            hidden: [tokens, 1, hidden].
            carried: DeepStack's features, [levels, tokens, 1, hidden]. Each layer takes the first level.
            kwargs: The further arguments of Megatron's layer.
        """
        hidden, _ = super().forward(hidden, **kwargs)
        if carried is None:
            return hidden, None
        later_levels = carried[1:] if len(carried) > 1 else None
        return hidden + carried[0], later_levels

    def add_post_norms(self, norm_class: type) -> None:
        """From now on, normalise the outputs of attention and of the MLP before they join the residual."""
        config = self.config
        self.post_self_attn_layernorm = norm_class(config, config.hidden_size, config.layernorm_epsilon)
        self.post_mlp_layernorm = norm_class(config, config.hidden_size, config.layernorm_epsilon)
        self.self_attn_bda = partial(_get_residual_add, norm=self.post_self_attn_layernorm)
        self.mlp_bda = partial(_get_residual_add, norm=self.post_mlp_layernorm)


def _get_residual_add(_training: bool, _fused: bool, norm: nn.Module | None = None) -> Callable[..., Tensor]:
    """Stand in for Megatron's `get_bias_dropout_add`. No model of ours has dropout.

    It returns the function that adds a module's output to the residual, after `norm` if one is given.
    """
    if norm is None:
        return _add_to_residual
    return partial(_norm_and_add_to_residual, norm)


def _add_to_residual(output_and_bias: OutputAndBias, residual: Tensor, _dropout: float) -> Tensor:
    """Return the residual plus a module's output and any bias that it has left to add."""
    output, bias = output_and_bias
    if bias is None:
        return residual + output
    return add_bias_and_residual(output, residual, bias=bias)


def _norm_and_add_to_residual(
    norm: nn.Module, output_and_bias: OutputAndBias, residual: Tensor, _dropout: float
) -> Tensor:
    """Return the residual plus the norm of a module's output."""
    output, bias = output_and_bias
    assert bias is None, "no language model with post-norms has biases there"
    return residual + norm(output)


def build_block(
    config: TransformerConfig,
    classes: LayerClasses,
    attention_specs: list[ModuleSpec],
    *,
    first_stage: bool = True,
    final_norm: bool = True,
    moe_layers: Container[int] = (),
    layer_specs: list[ModuleSpec] | None = None,
) -> TransformerBlock:
    """Build this rank's transformer layers, with parameters that have no values yet.

    Args:
        config: Megatron's config of the whole model.
        classes: The linear layers and norms to build them from.
        attention_specs: The attention or recurrent module of each layer.
        first_stage: If False, the block takes its input from the pipeline stage before it.
        final_norm: Whether a norm follows the last layer.
        moe_layers: The indices, in `attention_specs`, of the layers that have experts in place of an MLP.
        layer_specs: The class of each whole layer, with its further arguments. By default all are `Layer`.
    """
    layers = []
    for index, attention_spec in enumerate(attention_specs):
        if index in moe_layers:
            pre_mlp_norm = classes.norm
            mlp = moe_layer_builder(classes.plain_column, classes.row)
        else:
            pre_mlp_norm = classes.norm_before_column
            mlp = partial(Mlp.as_mlp_submodule, submodules=MLPSubmodules(classes.column, classes.row))
        submodules = TransformerLayerSubmodules(
            input_layernorm=classes.norm_before_column,
            self_attention=attention_spec,
            self_attn_bda=_get_residual_add,
            pre_mlp_layernorm=pre_mlp_norm,
            mlp=mlp,
            mlp_bda=_get_residual_add,
        )
        layer_spec = layer_specs[index] if layer_specs else ModuleSpec(Layer)
        layers.append(replace(layer_spec, submodules=submodules))
    spec = TransformerBlockSubmodules(layers, classes.norm)
    return TransformerBlock(config, spec, pre_process=first_stage, post_process=final_norm)


def transformer_config(layout: Layout, **options: Any) -> TransformerConfig:
    """Return Megatron's config with `options`, the layout's dtype and tensor ranks, and no dropout."""
    return TransformerConfig(
        tensor_model_parallel_size=layout.tensor_model_parallel_size,
        bf16=layout.bf16,
        params_dtype=params_dtype(layout),
        pipeline_dtype=params_dtype(layout),
        perform_initialization=False,
        use_cpu_initialization=not torch.cuda.is_available(),
        hidden_dropout=0.0,
        attention_dropout=0.0,
        **options,
    )
