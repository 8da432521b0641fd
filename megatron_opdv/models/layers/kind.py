"""What the rest of the package may ask about a kind of layer.

A "weight map" is a list of `Rule`s, which say which Hugging Face tensors each parameter holds. A "pack" is
a micro-batch of prompts and responses, whose lengths `Segments` gives.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

if TYPE_CHECKING:
    from megatron.core.transformer import ModuleSpec

    from megatron_opdv.config.layout import Layout
    from megatron_opdv.models.kernels.segments import Segments
    from megatron_opdv.models.layers.classes import LayerClasses
    from megatron_opdv.models.layers.rotary import Rope
    from megatron_opdv.models.weight_map import Rule


class CacheBytes(NamedTuple):
    """The size of one layer's decoding cache, summed over the tensor ranks."""

    per_token: int = 0  # grows with the sequence, as keys and values do
    per_sequence: int = 0  # is the same at any length, as a recurrent state is


class LayerKind(ABC):
    """The module that fills a transformer layer's `self_attention`, with its weights and its costs.

    A subclass is a frozen dataclass of that module's sizes, so that layers of one kind compare equal.
    Its module takes an `AttentionContext` as `packed_seq_params`, and keeps a `LayerCache` while sampling.
    """

    is_recurrent: ClassVar[bool] = False
    rope: Rope | None = None  # None if the layer needs no rotary embedding from the language model

    @abstractmethod
    def module_spec(self, classes: LayerClasses, rope_pairs: slice | None = None) -> ModuleSpec:
        """Return the spec from which Megatron builds the module.

        Args:
            classes: The linear layers and norms to build it from.
            rope_pairs: This kind's part of the rotary embedding that all layers get; None for all of it.
        """

    def megatron_options(self) -> dict[str, Any]:
        """Return the fields of Megatron's TransformerConfig that the module needs."""
        return {}

    @abstractmethod
    def rules(self, name: str, hf_layer: str, hidden_size: int) -> list[Rule]:
        """Return the weight map of the module.

        Args:
            name: The module's name in our model.
            hf_layer: The name of the whole transformer layer in Hugging Face's files.
            hidden_size: The width of the module's input and output.
        """

    @abstractmethod
    def sharded_sizes(self) -> dict[str, int]:
        """Return the sizes that the tensor-parallel size must divide, by their names in error messages."""

    @abstractmethod
    def flops(self, segments: Segments) -> float:
        """Return the FLOPs of one layer's forward pass over a pack, without those of its weights."""

    @abstractmethod
    def activation_elements(self, layout: Layout) -> float:
        """Return the activation elements that one layer saves per token, summed over the tensor ranks.

        They count in the model's dtype: under bf16, a float32 number is two elements.
        """

    @abstractmethod
    def cache_bytes(self, layout: Layout) -> CacheBytes:
        """Return the size of one layer's decoding cache."""
