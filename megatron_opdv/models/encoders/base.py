"""What every vision encoder does, and the part that those on Megatron's layers share.

DeepStack feeds the outputs of inner encoder layers, as further "levels", to the first decoder layers. A
"segment" is the patches that attend to each other: one image, tile or window.
"""

from abc import ABC, abstractmethod
from typing import Any

from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlock
from torch import Tensor, nn

from megatron_opdv.config.layout import Layout
from megatron_opdv.distributed.context import NO_CONTEXT_PARALLEL, ContextParallel
from megatron_opdv.models.layers.activations import ACTIVATIONS
from megatron_opdv.models.layers.attention import FullAttention
from megatron_opdv.models.layers.block import build_block, transformer_config
from megatron_opdv.models.layers.classes import LayerClasses


class Encoder(nn.Module, ABC):
    """Turns images into visual tokens, which the family's projector then takes to the language model."""

    @abstractmethod
    def forward(
        self, pixels: list[dict[str, Tensor]], context: ContextParallel = NO_CONTEXT_PARALLEL
    ) -> Tensor:
        """Encode the images of some prompts.

        Args:
            pixels: Each prompt's image tensors after `Family.prepare`, on the host or on the device.
            context: The context-parallel ranks. Each returns an equal shard, with any padding at the end.

        Returns:
            [levels, this rank's visual tokens, width]. Levels after the first are DeepStack's.
        """

    @abstractmethod
    def set_recomputed_layers(self, count: int) -> None:
        """Recompute the first `count` layers in the backward pass. It needs full recomputation to be on."""


class MegatronEncoder(Encoder):
    """An encoder whose layers are Megatron's, and so are sharded over the tensor ranks."""

    block: TransformerBlock

    def set_recomputed_layers(self, count: int) -> None:
        """Have Megatron recompute the first `count` layers in the backward pass."""
        self.block.config.recompute_num_layers = count


def encoder_config(layout: Layout, vision: Any, eps: float, **options: Any) -> TransformerConfig:
    """Return Megatron's config for an encoder with biases and, by default, LayerNorm and an ungated MLP.

    It is tensor-parallel but not sequence-parallel, as its patches may not split evenly.

    Args:
        layout: The run's layout.
        vision: The Hugging Face vision config.
        eps: The epsilon of its norms.
        **options: Further fields of Megatron's config.
    """
    recomputation: dict[str, Any] = {}
    if layout.recompute_granularity == "full":
        recomputation = {
            "recompute_granularity": "full",
            "recompute_method": "block",
            "recompute_num_layers": vision.num_hidden_layers,
        }
    return transformer_config(
        layout,
        num_layers=vision.num_hidden_layers,
        hidden_size=vision.hidden_size,
        ffn_hidden_size=vision.intermediate_size,
        num_attention_heads=vision.num_attention_heads,
        activation_func=ACTIVATIONS[vision.hidden_act],
        layernorm_epsilon=eps,
        **recomputation,
        **options,
    )


def encoder_attention(config: TransformerConfig) -> FullAttention:
    """Return the kind of an encoder's attention, which is not causal, given Megatron's config of it."""
    return FullAttention(
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_attention_heads,
        head_dim=config.kv_channels,
        causal=False,
    )


def build_encoder_block(config: TransformerConfig, layout: Layout, final_norm: bool) -> TransformerBlock:
    """Build an encoder's layers, in which a patch attends to every patch of its segment."""
    classes = LayerClasses.of(layout)
    attention_specs = [encoder_attention(config).module_spec(classes) for _ in range(config.num_layers)]
    return build_block(config, classes, attention_specs, final_norm=final_norm)
