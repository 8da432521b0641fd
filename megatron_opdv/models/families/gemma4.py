"""The dense Gemma 4 models with a vision encoder: E2B, E4B and 31B.

E2B and E4B give each layer an input of its own, and their later layers reuse earlier keys and values. Audio
towers are in no weight map, so they are never loaded, and an export copies them.

A layer's "input of its own" is its per-layer embedding of each token. A "source" is the layer whose keys
and values later ones reuse. The "weight map" says which Hugging Face tensors each of our parameters holds.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import transformers
from torch import Tensor, nn

from megatron_opdv.config.layout import Layout
from megatron_opdv.data.gemma_sizing import BudgetSizing
from megatron_opdv.errors import UserError
from megatron_opdv.models.families import gemma, small_gemma4
from megatron_opdv.models.families.base import require_setting
from megatron_opdv.models.families.small_models import BENCH_SIZE, BenchShape, Size
from megatron_opdv.models.families.vision_rules import buffers_as_parameters, replicated_module_rules
from megatron_opdv.models.precision import FLOAT32_BYTES, element_bytes, params_dtype
from megatron_opdv.models.weight_map import Part, Rule, norm_rules, replicated_rule

if TYPE_CHECKING:
    from megatron.core.transformer import ModuleSpec, TransformerConfig

    from megatron_opdv.models.encoders.base import Encoder
    from megatron_opdv.models.layers.classes import LayerClasses
    from megatron_opdv.models.layers.gemma4_attention import Gemma4Attention

_BENCH_SIZE = replace(
    BENCH_SIZE, heads=4, kv_heads=1, vision_hidden=32, vision_ffn=128, vision_layers=1, pooling=3, window=512
)


class Gemma4(gemma.Gemma):
    """Gemma 4 with transformers' own vision model as its encoder."""

    name = "gemma4"
    title = "Gemma 4"
    image_sizing = BudgetSizing
    # The student's image has the largest budget, 1,120 tokens, and the teacher's the default one.
    bench_shape = BenchShape(_BENCH_SIZE, image=(512, 384), crop=(128, 128), teacher_max_pixels=280 * 12**2)
    encoder_is_sharded = False
    placeholder_settings = (
        "image_token_id",
        "video_token_id",
        "audio_token_id",
        "boi_token_id",
        "eoi_token_id",
        "boa_token_id",
        "eoa_token_index",
    )
    turn_end_token = "<turn|>"
    hf_projector: ClassVar[str] = "model.embed_vision.embedding_projection"

    def check_config(self) -> None:
        """Run Gemma's shared checks, and raise UserError for other configs that we cannot train.

        Those have experts, no vision config, bidirectional attention over text, a per-layer vocabulary of
        another size, or layers that reuse keys which no layer makes, as the draft models for speculative
        decoding do.
        """
        super().check_config()
        text = self.text
        if self.vision is None:
            raise UserError("--hf-model: its config has no vision_config. Use a model that takes images.")
        if getattr(text, "enable_moe_block", False):
            raise UserError("--hf-model: Gemma 4 with experts is not supported. Use E2B, E4B, 12B or 31B.")
        require_setting("use_bidirectional_attention", text.use_bidirectional_attention, [None, "vision"])
        if self._input_width:
            require_setting("vocab_size_per_layer_input", text.vocab_size_per_layer_input, [text.vocab_size])
        if set(text.layer_types[: self._first_reusing_layer]) != set(text.layer_types):
            raise UserError("--hf-model: some layers reuse keys that no layer makes. Use the main model.")

    # The language model.

    @classmethod
    def images_attend_both_ways(cls, config: Any) -> bool:
        """Return whether they do in the sliding layers, as in the 12B and the 31B."""
        return config.text_config.use_bidirectional_attention == "vision"

    def layer_kind(self, layer: int) -> Gemma4Attention:
        """Return the attention of the layer with this index. Sliding and full layers have different sizes.

        Only in a sliding layer may an image's tokens attend both ways, and only in a full one may one
        projection give both keys and values. `key_source` is set in a source and in the layers that reuse
        its keys.
        """
        from megatron_opdv.models.kernels.patterns import Pattern
        from megatron_opdv.models.layers.gemma4_attention import Gemma4Attention

        sizes = self.text.per_layer_config[layer]
        window = self.window(layer)
        images_both_ways = window is not None and self.images_attend_both_ways(self.config)
        source = self._key_sources.get(self.text.layer_types[layer])
        return Gemma4Attention(
            num_heads=self.text.num_attention_heads,
            num_kv_heads=sizes.num_key_value_heads,
            head_dim=sizes.head_dim,
            rope=self.rope(layer, sizes.head_dim),
            pattern=Pattern(window, images_both_ways),
            values_from_keys=self.text.attention_k_eq_v and window is None,
            key_source=source if source is not None and layer >= source else None,
            reuses_keys=layer >= self._first_reusing_layer,
        )

    def mlp_width(self, layer: int) -> int:
        """Return the MLP's width, which E2B doubles in the layers that reuse keys."""
        is_double = self.text.use_double_wide_mlp and layer >= self._first_reusing_layer
        return self.text.intermediate_size * (2 if is_double else 1)

    def layer_spec(self, layer: int, layout: Layout, classes: LayerClasses) -> ModuleSpec:
        """Return the spec of a Gemma4Layer.

        A layer that reuses keys and values is told their columns in the extra tensor that layers pass on.
        """
        from megatron.core.transformer import ModuleSpec

        from megatron_opdv.models.layers.gemma4_layer import Gemma4Layer

        shared_columns = None
        if layer >= self._first_reusing_layer:
            source = self._key_sources[self.text.layer_types[layer]]
            start = self._inputs_from(layer) + self._shared_before(source, layout)
            shared_columns = slice(start, start + self._shared_width(source, layout))
        params = {
            "mlp_width": self.mlp_width(layer),
            "input_width": self._input_width,
            "shared_columns": shared_columns,
            "norm_class": classes.norm,
        }
        return ModuleSpec(Gemma4Layer, params=params)

    def build_layer_inputs(self, config: TransformerConfig, classes: LayerClasses) -> nn.Module | None:
        """Build the per-layer embeddings, if the model has them."""
        from megatron_opdv.models.layers.gemma4_layer import PerLayerInputs

        if not self._input_width:
            return None
        rows = self.padded_vocab_size(config.tensor_model_parallel_size)
        return PerLayerInputs(config, self.config, rows, classes.norm)

    def carried_width(self, layer: int, layout: Layout) -> int:
        """Return the width of the extra tensor that this layer gets from the one before it.

        Its columns are the per-layer embeddings of this and later layers, then the keys and values that
        earlier layers share.
        """
        return self._inputs_from(layer) + self._shared_before(layer, layout)

    def layer_input_activation_elements(self) -> float:
        """Return what the gate of a layer's own input, its projection and its norm save per token."""
        if not self._input_width:
            return 0
        return 2 * self.text.hidden_size + 3 * self._input_width

    def rules(self, ranks: int) -> dict[str, Rule]:
        """Return the weight map, with that of any per-layer embeddings."""
        rules = super().rules(ranks)
        if not self._input_width:
            return rules
        hf_name = self.hf_text_prefix
        width = self._inputs_from(0)
        table = Part(
            f"{hf_name}.embed_tokens_per_layer.weight",
            (self.text.vocab_size, width),
            length=self.padded_vocab_size(ranks),
        )
        hf_projection = f"{hf_name}.per_layer_model_projection.weight"
        input_rules = [
            Rule("layer_inputs.embedding.weight", (table,), dim=0, role="lookup"),
            replicated_rule("layer_inputs.projection.weight", hf_projection, (width, self.text.hidden_size)),
            *norm_rules("layer_inputs.norm", f"{hf_name}.per_layer_projection_norm", self._input_width),
        ]
        return rules | {rule.name: rule for rule in input_rules}

    def layer_rules(self, layer: int) -> list[Rule]:
        """Return a layer's weight map, with its constant factor and the gate of any input of its own."""
        name = f"decoder.layers.{layer}"
        hf_name = f"{self.hf_text_prefix}.layers.{layer}"
        rules = super().layer_rules(layer)
        rules.append(replicated_rule(f"{name}.scalar", f"{hf_name}.layer_scalar", (1,), role="constant"))
        if not self._input_width:
            return rules
        hidden_size = self.text.hidden_size
        linear_layers = [
            ("input_gate", "per_layer_input_gate", (self._input_width, hidden_size)),
            ("input_projection", "per_layer_projection", (hidden_size, self._input_width)),
        ]
        for ours, theirs, shape in linear_layers:
            rules.append(
                replicated_rule(f"{name}.{ours}.weight", f"{hf_name}.{theirs}.weight", shape, role="linear")
            )
        rules += norm_rules(f"{name}.post_input_norm", f"{hf_name}.post_per_layer_input_norm", hidden_size)
        return rules

    @property
    def _input_width(self) -> int:
        """The elements of a token's input for one layer; 0 in a model that has none."""
        return self.text.hidden_size_per_layer_input or 0

    @property
    def _first_reusing_layer(self) -> int:
        """From this index on, layers make no keys and values of their own."""
        return self.text.num_hidden_layers - self.text.num_kv_shared_layers

    @cached_property
    def _key_sources(self) -> dict[str, int]:
        """For each type of layer that reuses keys and values: the last layer of that type that makes them."""
        making_types = self.text.layer_types[: self._first_reusing_layer]
        reusing_types = self.text.layer_types[self._first_reusing_layer :]
        last_of_type = {layer_type: layer for layer, layer_type in enumerate(making_types)}
        return {layer_type: last_of_type[layer_type] for layer_type in reusing_types}

    def _inputs_from(self, layer: int) -> int:
        """Return the width of a token's per-layer embeddings for this layer and all later ones."""
        return self._input_width * (self.text.num_hidden_layers - layer)

    def _shared_before(self, layer: int, layout: Layout) -> int:
        """Return the width of the shared keys and values that layers before this one have passed on."""
        sources = [source for source in self._key_sources.values() if source < layer]
        return sum(self._shared_width(source, layout) for source in sources)

    def _shared_width(self, source: int, layout: Layout) -> int:
        """Return the width that the keys and values of layer `source` take in the tensor that layers pass on.

        A rank has all tokens of its own heads, reshaped to as many rows as its hidden states have.
        """
        width = 2 * self.layer_kind(source).key_width
        if layout.sequence_parallel:  # the rows are divided among the ranks as the heads are
            return width
        return width // layout.tensor_model_parallel_size

    # The encoder and the projector.

    def build_encoder(self, layout: Layout) -> Encoder:
        """Build transformers' own vision model, whole on each rank."""
        from megatron_opdv.models.encoders.gemma4 import encode_prompt
        from megatron_opdv.models.encoders.replicated import ReplicatedEncoder

        model = transformers.AutoModel.from_config(self.vision, dtype=params_dtype(layout))
        return ReplicatedEncoder(buffers_as_parameters(model), encode_prompt, layout)

    def build_projector(self, layout: Layout) -> nn.Module:
        """Build the norm and the linear layer that follow the encoder."""
        from megatron_opdv.models.encoders.gemma4 import Projector

        eps = self.config.vision_config.rms_norm_eps
        return Projector(self.vision.hidden_size, self.text.hidden_size, eps, params_dtype(layout))

    def vision_rules(self) -> list[Rule]:
        """Return the weight map of the encoder and the projector."""
        shape = (self.text.hidden_size, self.vision.hidden_size)
        projector = replicated_rule(
            "projector.linear.weight", f"{self.hf_projector}.weight", shape, role="linear"
        )
        return [*self.encoder_rules, projector]

    @cached_property
    def encoder_rules(self) -> list[Rule]:
        """The weight map of the encoder."""
        with torch.device("meta"):
            model = buffers_as_parameters(transformers.AutoModel.from_config(self.vision))
        lookups = ["patch_embedder.position_embedding_table"]
        return replicated_module_rules(model, "encoder.model", "model.vision_tower", lookups)

    @property
    def patches_per_token(self) -> int:
        """The patches of the square that is averaged."""
        return self.vision.pooling_kernel_size**2

    def patches(self, pixels: dict[str, Tensor]) -> list[int]:
        """Return the patches of each image, without the processor's padding."""
        from megatron_opdv.models.encoders.gemma4 import count_patches

        return count_patches(pixels)

    def encoder_layer_activation_elements(self, layout: Layout) -> float:
        """Return the activation elements that one encoder layer saves per patch, for the memory estimate.

        transformers' layer has seven unfused norms, which each keep up to two tensors in float32.
        """
        hidden_size = self.vision.hidden_size
        mlp_width = self.vision.intermediate_size
        norms = 13 * hidden_size * FLOAT32_BYTES / element_bytes(layout)
        elements = norms + 6 * hidden_size + 4 * mlp_width
        if self.vision.use_clipped_linears:  # each linear layer's input and output are kept before clipping
            elements += 11 * hidden_size + 3 * mlp_width
        return elements

    def frozen_encoder_elements(self, layout: Layout) -> float:
        """Return the most elements per patch that exist at once in an encoder's pass with no gradient.

        They are the temporaries of the MLP and of one norm, as the norms then save nothing.
        """
        return 18 * self.vision.hidden_size + 4 * self.vision.intermediate_size

    @classmethod
    def small_model(cls, size: Size) -> tuple[Any, Any]:
        """Return the config and processor of a small model with the special parts of E2B, E4B and 31B."""
        tokenizer = cls.small_tokenizer(small_gemma4.MARKS)
        return small_gemma4.with_encoder(size, tokenizer, cls.turn_end_token)
