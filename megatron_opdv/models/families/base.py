"""What a model family defines, with the parts that all their language models share.

Commands that load no weights import a family's file for its image sizing and its token ids. So such a file
must import Megatron, and with it the kinds of layer and the encoders, only in the methods that build them.

A family is one architecture. Its "weight map" has a `Rule` for each of our parameters, which says which
Hugging Face tensors it holds. DeepStack adds further "levels" of image features to the first decoder
layers. The "carried" tensor is a second one that each layer hands to the next, beside the hidden states.
The counts of activation elements feed the memory estimate that is made before weights load.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from megatron_opdv.config.layout import Layout
from megatron_opdv.data.image_sizing import ImageSizing
from megatron_opdv.data.types import Prompt
from megatron_opdv.errors import UserError
from megatron_opdv.models.experts.sizes import ExpertSizes
from megatron_opdv.models.families.small_models import BenchShape, Size
from megatron_opdv.models.layers.activations import ACTIVATIONS
from megatron_opdv.models.layers.kind import LayerKind
from megatron_opdv.models.weight_map import Part, Rule, gated_mlp_rules, norm_rules

if TYPE_CHECKING:
    from megatron.core.transformer import ModuleSpec, TransformerConfig

    from megatron_opdv.models.encoders.base import Encoder
    from megatron_opdv.models.layers.classes import LayerClasses

HEAD = "output_layer.weight"
EMBEDDING = "embedding.weight"


@dataclass(frozen=True)
class DecoderSettings:
    """What the language model's layers have in common. The rest is in each layer's `LayerKind`."""

    norm_eps: float
    activation: str  # of the gated MLP: a key of ACTIVATIONS
    zero_centred_norms: bool = False  # a norm scales by 1 + its weight
    post_norms: bool = False  # the outputs of attention and of the MLP are normalised too
    embedding_scale: float = 1.0  # multiplies the embeddings of text tokens
    logit_cap: float | None = None  # if set, each logit becomes cap * tanh(logit / cap)

    def megatron_options(self) -> dict[str, Any]:
        """Return these settings as fields of Megatron's TransformerConfig."""
        return {
            "normalization": "RMSNorm",
            "layernorm_epsilon": self.norm_eps,
            "layernorm_zero_centered_gamma": self.zero_centred_norms,
            "gated_linear_unit": True,
            "activation_func": ACTIVATIONS[self.activation],
            "add_bias_linear": False,
        }


class Family(ABC):
    """All that is particular to one architecture. An instance describes one model, and holds no weights.

    Attributes:
        config: The model's Hugging Face config.
        text: Its `text_config`.
        vision: Its `vision_config`.

    Raises:
        UserError: If the config has a setting that we cannot train.
    """

    name: ClassVar[str]  # in logs; also a key of the registry
    title: ClassVar[str]  # in messages to users
    image_sizing: ClassVar[type[ImageSizing]]
    bench_shape: ClassVar[BenchShape]
    grounding_units: ClassVar[int | None] = None  # if it can locate things: its boxes run from 0 to this
    encoder_is_sharded: ClassVar[bool] = True  # False for a ReplicatedEncoder
    turn_end_token: ClassVar[str | None] = None  # the chat template's, if that is not the tokenizer's own
    # The config's names for the ids of placeholder tokens, which a sampler must never draw.
    placeholder_settings: ClassVar[tuple[str, ...]] = (
        "image_token_id",
        "video_token_id",
        "vision_start_token_id",
        "vision_end_token_id",
    )

    # Names of parameters in transformers' model. Checkpoints, adapters and vLLM's updates use these too.
    hf_text_prefix: ClassVar[str]  # of the language model's tensors
    hf_head: ClassVar[str] = "lm_head.weight"
    hf_layer_norms: ClassVar[dict[str, str]] = {  # within a layer, by our name
        "input_layernorm": "input_layernorm",
        "pre_mlp_layernorm": "post_attention_layernorm",
    }
    # For files that name tensors otherwise: from a prefix there to the one in transformers' model.
    # The first that fits counts. An export keeps the names that its source's files had.
    hf_renamed_prefixes: ClassVar[dict[str, str]] = {}

    def __init__(self, config: Any) -> None:
        self.config = config
        self.text = config.text_config
        self.vision = config.vision_config
        self.check_config()

    # What each family defines.

    @abstractmethod
    def check_config(self) -> None:
        """Refuse, through `require_setting`, each setting of the config that this family would ignore."""

    @property
    @abstractmethod
    def decoder_settings(self) -> DecoderSettings:
        """The language model's norms, activation and scales."""

    @abstractmethod
    def layer_kind(self, layer: int) -> LayerKind:
        """Return the kind of the language model's layer with this index."""

    @abstractmethod
    def build_encoder(self, layout: Layout) -> Encoder:
        """Build this rank's part of the vision encoder."""

    @abstractmethod
    def build_projector(self, layout: Layout) -> nn.Module:
        """Build the module that maps the encoder's output to [levels, visual tokens, hidden]."""

    @abstractmethod
    def vision_rules(self) -> list[Rule]:
        """Return the weight map of the encoder and the projector."""

    @property
    @abstractmethod
    def patches_per_token(self) -> int:
        """The number of the encoder's patches that become one visual token."""

    @abstractmethod
    def patches(self, pixels: dict[str, Tensor]) -> list[int]:
        """Return the number of patches in each image or tile of a prompt, given its image tensors."""

    @classmethod
    @abstractmethod
    def small_model(cls, size: Size) -> tuple[Any, Any]:
        """Return the Hugging Face config and processor of a model of this size, made with no download."""

    # What a family may override.

    @classmethod
    def config_end_ids(cls, config: Any) -> int | list[int] | None:
        """Return the tokens that end a response according to a config, besides the tokenizer's own."""
        return getattr(config.text_config, "eos_token_id", None)

    @classmethod
    def images_attend_both_ways(cls, config: Any) -> bool:
        """Return whether, under this config, some language layer lets an image's tokens see later ones."""
        return False

    @cached_property
    def experts(self) -> ExpertSizes | None:
        """The sizes of the model's experts, or None for a dense model."""
        return None

    @property
    def deepstack_levels(self) -> int:
        """The number of first language layers to whose outputs DeepStack adds visual features."""
        return 0

    def encoder_attention_pairs(self, patches: int) -> int:
        """Return the pairs of patches that attend, over all the encoder's layers, in an image of so many."""
        return self.vision.num_hidden_layers * patches**2

    def position_tables(self, pixels: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return what the encoder needs to know of each patch's position, computed on the host.

        If there are any tables, one must be named "position_ids".
        """
        return {}

    def positions(self, prompt: Prompt) -> Tensor:
        """Return the time, row and column of each of a prompt's tokens, [3, length], for RoPE."""
        return torch.arange(len(prompt.token_ids)).expand(3, -1)

    def layer_spec(self, layer: int, layout: Layout, classes: LayerClasses) -> ModuleSpec:
        """Return the class of the whole layer with this index, a `Layer`, and its further arguments."""
        from megatron.core.transformer import ModuleSpec

        from megatron_opdv.models.layers.block import Layer

        return ModuleSpec(Layer)

    def carried_width(self, layer: int, layout: Layout) -> int:
        """Return the width of what the layer with this index gets beside its input, DeepStack aside.

        That tensor is [this rank's tokens, 1, width]. It passes from layer to layer, and between stages.
        """
        return 0

    def build_layer_inputs(self, config: TransformerConfig, classes: LayerClasses) -> nn.Module | None:
        """Build the module that makes the first layer's carried tensor from token ids and embeddings."""
        return None

    def layer_input_activation_elements(self) -> float:
        """Return the activation elements per token that a layer saves for any per-layer embedding."""
        return 0

    def encoder_layer_activation_elements(self, layout: Layout) -> float:
        """Return the activation elements that one encoder layer saves per patch, on one rank."""
        ranks = layout.tensor_model_parallel_size if self.encoder_is_sharded else 1
        # Tensor ranks shard q, k, v, attention's output, and the MLP's values before and after its
        # activation. Each holds the inputs and outputs of the two norms whole.
        sharded = 4 * self.vision.hidden_size + 2 * self.vision.intermediate_size
        return 4 * self.vision.hidden_size + sharded / ranks

    def frozen_encoder_elements(self, layout: Layout) -> float:
        """Return the most elements per patch that exist at once in an encoder's pass with no gradient.

        It is an estimate: one and a half times what one layer would save for a backward pass.
        """
        return 1.5 * self.encoder_layer_activation_elements(layout)

    def projector_activation_elements(self) -> float:
        """Return the activation elements that a trained projector saves per visual token and level."""
        return 4 * self.patches_per_token * self.vision.hidden_size

    @classmethod
    def vllm_name(cls, name: str) -> str:
        """Return the name under which vLLM loads a tensor, given its name in transformers' model."""
        return name

    # What follows from those.

    @classmethod
    def parameter_name(cls, stored_name: str) -> str:
        """Return a tensor's name in transformers' model, given its name in a model's files."""
        for stored_prefix, prefix in cls.hf_renamed_prefixes.items():
            if stored_name.startswith(stored_prefix):
                return prefix + stored_name.removeprefix(stored_prefix)
        return stored_name

    @cached_property
    def layers(self) -> list[LayerKind]:
        """The kind of each of the language model's layers."""
        return [self.layer_kind(layer) for layer in range(self.text.num_hidden_layers)]

    @property
    def recurrent_layers(self) -> int:
        """The number of layers that keep a recurrent state in place of keys and values."""
        return sum(kind.is_recurrent for kind in self.layers)

    def has_experts(self, layer: int) -> bool:
        """Return whether the layer with this index has experts in place of an MLP."""
        return self.experts is not None and layer in self.experts.layers

    def mlp_width(self, layer: int) -> int:
        """Return the width of the MLP that all tokens take in a layer: with experts, the shared one."""
        if self.experts and self.has_experts(layer):
            return self.experts.shared_width
        return self.text.intermediate_size

    def visual_tokens(self, pixels: dict[str, Tensor]) -> int:
        """Return the number of a prompt's visual tokens, given its image tensors."""
        return sum(self.patches(pixels)) // self.patches_per_token

    def prepare(self, prompt: Prompt) -> Prompt:
        """Return the prompt with position tables among its pixels, as the encoder takes them.

        The trainer calls this in the loader's threads, so that the GPU does not wait for it. A prompt that
        needs no tables, or has them, is returned itself.
        """
        if not prompt.pixels or "position_ids" in prompt.pixels:
            return prompt
        tables = self.position_tables(prompt.pixels)
        if not tables:
            return prompt
        return replace(prompt, pixels=prompt.pixels | tables)

    def sharded_sizes(self) -> dict[str, int]:
        """Return the sizes that the tensor-parallel size must divide, by their names in error messages.

        Where layers differ in a size, their greatest common divisor stands for all.
        """
        sizes: dict[str, int] = {}
        # Attention comes first: it has the fewest heads, so its limit is the one to report.
        for kind in sorted(self.layers, key=lambda kind: kind.is_recurrent):
            for name, size in kind.sharded_sizes().items():
                sizes[name] = math.gcd(size, sizes.get(name, 0))
        mlp_widths = [self.mlp_width(layer) for layer in range(len(self.layers))]
        sizes["MLP units"] = math.gcd(*mlp_widths)
        if self.encoder_is_sharded:
            sizes["vision heads"] = self.vision.num_attention_heads
            sizes["vision MLP units"] = self.vision.intermediate_size
        return sizes

    def padded_vocab_size(self, ranks: int) -> int:
        """Return the vocabulary's size, rounded up so that it shards evenly over `ranks` tensor ranks."""
        unit = 8 * ranks  # keeps each shard aligned for tensor cores
        return math.ceil(self.text.vocab_size / unit) * unit

    def rules(self, ranks: int) -> dict[str, Rule]:
        """Return the weight map of the whole model at `ranks` tensor ranks, by our parameter names."""
        hidden_size = self.text.hidden_size
        hf_embedding = f"{self.hf_text_prefix}.embed_tokens.weight"
        hf_head = hf_embedding if self.config.tie_word_embeddings else self.hf_head

        rules = list(self.vision_rules())
        rules += norm_rules("decoder.final_layernorm", f"{self.hf_text_prefix}.norm", hidden_size)
        rules.append(self._vocabulary_rule(EMBEDDING, hf_embedding, ranks))
        rules.append(self._vocabulary_rule(HEAD, hf_head, ranks))
        for layer in range(len(self.layers)):
            rules += self.layer_rules(layer)
        return {rule.name: rule for rule in rules}

    def _vocabulary_rule(self, name: str, hf_name: str, ranks: int) -> Rule:
        """Return the weight-map rule of the embedding or LM head, with padding rows that the files lack."""
        shape = (self.text.vocab_size, self.text.hidden_size)
        part = Part(hf_name, shape, length=self.padded_vocab_size(ranks))
        return Rule(name, (part,), dim=0)

    def layer_rules(self, layer: int) -> list[Rule]:
        """Return the weight map of the language model's layer with this index."""
        name = f"decoder.layers.{layer}"
        hf_name = f"{self.hf_text_prefix}.layers.{layer}"
        hidden_size = self.text.hidden_size

        norms = []
        for norm, hf_norm in self.hf_layer_norms.items():
            norms += norm_rules(f"{name}.{norm}", f"{hf_name}.{hf_norm}", hidden_size)
        attention = self.layers[layer].rules(f"{name}.self_attention", hf_name, hidden_size)
        if self.experts and self.has_experts(layer):
            mlp = self.experts.rules(f"{name}.mlp", f"{hf_name}.mlp")
        else:
            mlp = gated_mlp_rules(f"{name}.mlp", f"{hf_name}.mlp", hidden_size, self.mlp_width(layer))
        input_norm, *later_norms = norms
        return [input_norm, *attention, *later_norms, *mlp]


def require_setting(setting: str, value: Any, supported: list[Any]) -> None:
    """Raise a UserError that names a config's `setting`, unless its `value` is among the `supported` ones."""
    if value not in supported:
        raise UserError(f"--hf-model: its config has {setting} {value!r}; only {supported} can be trained.")
