"""Qwen2.5-VL: an encoder that attends within windows, M-RoPE in sections, and biases on Q, K and V.

It shares Qwen3-VL's image processor and its positions of tokens.

The "merger" is the projector's MLP. The "weight map" says which Hugging Face tensors each of our
parameters holds. A "small model" has random weights, for tests, `opdv doctor` and `opdv bench`.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import transformers
from torch import Tensor, nn
from transformers.vision_utils import get_vision_position_ids, get_vision_window_index

from megatron_opdv.config.layout import Layout
from megatron_opdv.models.families import small_models
from megatron_opdv.models.families.base import require_setting
from megatron_opdv.models.families.qwen3_vl import Qwen3Vl
from megatron_opdv.models.families.small_models import BENCH_SIZE, Size
from megatron_opdv.models.layers.kind import LayerKind
from megatron_opdv.models.layers.rotary import Rope
from megatron_opdv.models.weight_map import (
    Part,
    Rule,
    column_linear_rules,
    norm_rules,
    replicated_rule,
    row_linear_rules,
)

if TYPE_CHECKING:
    from megatron_opdv.models.encoders.base import Encoder

_HF_ENCODER = "model.visual"
# With the 3B model's proportions of heads and MLP.
_BENCH_SIZE = replace(BENCH_SIZE, ffn=1376, heads=4, kv_heads=1, vision_ffn=172, vision_layers=4)


class Qwen25Vl(Qwen3Vl):
    name = "qwen2_5_vl"
    title = "Qwen2.5-VL"
    bench_shape = Qwen3Vl.bench_shape._replace(size=_BENCH_SIZE)
    grounding_units = None  # its boxes are in pixels of the resized image, not on one scale
    default_mrope_section = (16, 24, 24)
    hf_renamed_prefixes: ClassVar[dict[str, str]] = {
        "visual.": "model.visual.",
        "model.embed_tokens.": "model.language_model.embed_tokens.",
        "model.layers.": "model.language_model.layers.",
        "model.norm.": "model.language_model.norm.",
    }

    def check_config(self) -> None:
        """Refuse scaled RoPE, other activations, and a sliding window in the language model."""
        require_setting("rope_type", self.text.rope_parameters["rope_type"], ["default"])
        require_setting("hidden_act", self.text.hidden_act, ["silu"])
        require_setting("vision hidden_act", self.vision.hidden_act, ["silu"])
        for layer_type in self.text.layer_types:
            require_setting("a layer type", layer_type, ["full_attention"])

    @property
    def head_dim(self) -> int:
        """The size of one of the language model's heads, which the config does not state."""
        return self.text.hidden_size // self.text.num_attention_heads

    @property
    def rope(self) -> Rope:
        """The language model's M-RoPE: the first pairs follow time, the next the row, the last the column."""
        parameters = self.text.rope_parameters
        axes: list[int] = []
        for section, pairs in enumerate(parameters.get("mrope_section", self.default_mrope_section)):
            axes += [section % 3] * pairs
        return Rope(parameters["rope_theta"], self.head_dim, tuple(axes))

    def layer_kind(self, layer: int) -> LayerKind:
        """Return grouped-query attention with biases on its first projection, which every layer has."""
        from megatron_opdv.models.layers.attention import FullAttention

        return FullAttention(
            num_heads=self.text.num_attention_heads,
            num_kv_heads=self.text.num_key_value_heads,
            head_dim=self.head_dim,
            rope=self.rope,
            qkv_bias=True,
        )

    @property
    def deepstack_layers(self) -> list[int]:
        """None of the encoder's layers: this model has no DeepStack."""
        return []

    def build_encoder(self, layout: Layout) -> Encoder:
        """Build this rank's shard of the encoder."""
        from megatron_opdv.models.encoders.qwen2_5_vl import Qwen25VlEncoder

        return Qwen25VlEncoder(self.vision, layout)

    def build_projector(self, layout: Layout) -> nn.Module:
        """Build this rank's shard of the merger."""
        from megatron_opdv.models.encoders.qwen2_5_vl import Qwen25VlProjector

        return Qwen25VlProjector(self.vision, layout)

    def encoder_attention_pairs(self, patches: int) -> int:
        """Return the pairs of patches that attend, over all layers, as if each window were full."""
        vision = self.vision
        window = min(patches, (vision.window_size // vision.patch_size) ** 2)
        pairs = 0
        for layer in range(vision.depth):
            pairs += patches * (patches if layer in vision.fullatt_block_indexes else window)
        return pairs

    def encoder_layer_activation_elements(self, layout: Layout) -> float:
        """Return the elements that one encoder layer saves per patch on one rank, with its MLP's gate."""
        gate = self.vision.intermediate_size / layout.tensor_model_parallel_size
        return super().encoder_layer_activation_elements(layout) + gate

    def position_tables(self, pixels: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return each patch's row and column, and the indices of the visual tokens window by window."""
        vision = self.vision
        grids = pixels["image_grid_thw"]
        window_order, _offsets = get_vision_window_index(
            grids, vision.spatial_merge_size, vision.window_size, vision.patch_size
        )
        return {
            "position_ids": get_vision_position_ids(grids, vision.spatial_merge_size),
            "window_order": window_order,
        }

    def vision_rules(self) -> list[Rule]:
        """Return the weight map of the patch embedding, the encoder's layers and the merger."""
        vision = self.vision
        hidden = vision.hidden_size
        patch_shape = (vision.in_channels, vision.temporal_patch_size, vision.patch_size, vision.patch_size)
        hf_patches = f"{_HF_ENCODER}.patch_embed.proj.weight"
        rules = [replicated_rule("encoder.patch_embedding.weight", hf_patches, (hidden, *patch_shape))]
        for layer in range(vision.depth):
            rules += self._vision_layer_rules(layer)

        hf_merger = f"{_HF_ENCODER}.merger"
        width = hidden * self.patches_per_token
        fc1 = Part(f"{hf_merger}.mlp.0", (width, width))
        hf_fc2 = f"{hf_merger}.mlp.2"
        rules += norm_rules("projector.norm", f"{hf_merger}.ln_q", hidden)
        rules += column_linear_rules("projector.linear_fc1", [fc1], bias=True)
        rules += row_linear_rules("projector.linear_fc2", hf_fc2, vision.out_hidden_size, width, bias=True)
        return rules

    def _vision_layer_rules(self, layer: int) -> list[Rule]:
        """Return the weight map of the encoder's layer with this index."""
        name = f"encoder.block.layers.{layer}"
        attention = f"{name}.self_attention"
        hf = self._hf_vision_layer(layer)  # but for the MLP, its names are Qwen3-VL's
        hf_mlp = f"{_HF_ENCODER}.blocks.{layer}.mlp"
        hidden = self.vision.hidden_size
        width = self.vision.intermediate_size
        gate_and_up = [Part(f"{hf_mlp}.{module}", (width, hidden)) for module in ("gate_proj", "up_proj")]
        return [
            *norm_rules(f"{name}.input_layernorm", hf.input_norm, hidden),
            *column_linear_rules(f"{attention}.linear_qkv", hf.qkv, self.vision.num_heads, bias=True),
            *row_linear_rules(f"{attention}.linear_proj", hf.attention_output, hidden, hidden, bias=True),
            *norm_rules(f"{name}.pre_mlp_layernorm", hf.pre_mlp_norm, hidden),
            *column_linear_rules(f"{name}.mlp.linear_fc1", gate_and_up, bias=True),
            *row_linear_rules(f"{name}.mlp.linear_fc2", f"{hf_mlp}.down_proj", hidden, width, bias=True),
        ]

    @classmethod
    def small_model(cls, size: Size) -> tuple[Any, Any]:
        """Return a small model's config and processor. Its width is that of its heads together."""
        config, qwen3_processor = super().small_model(replace(size, hidden=size.heads * size.head_dim))
        processor = transformers.Qwen2_5_VLProcessor(
            qwen3_processor.image_processor,
            qwen3_processor.tokenizer,
            transformers.Qwen2VLVideoProcessor(patch_size=size.patch),
            chat_template=qwen3_processor.chat_template,
        )
        return config, processor

    @classmethod
    def small_text_config(cls, size: Size) -> dict[str, Any]:
        """Return the fields of a small text config, with M-RoPE's sections in the real proportion."""
        fields = small_models.text_config(size)
        del fields["head_dim"]
        pairs = size.head_dim // 2
        # The real models give 24 of their 64 pairs to the row, and 24 to the column.
        pairs_per_side = pairs * 3 // 8
        fields["rope_parameters"] = {
            "rope_type": "default",
            "rope_theta": 1e4,
            "mrope_section": [pairs - 2 * pairs_per_side, pairs_per_side, pairs_per_side],
        }
        return fields | {"bos_token_id": None, "eos_token_id": None}  # the defaults are beyond its vocabulary

    @classmethod
    def small_vision_config(cls, size: Size) -> dict[str, Any]:
        """Return the fields of a small vision config, in which only the second layer sees whole images."""
        return {
            "depth": size.vision_layers,
            "hidden_size": size.vision_hidden,
            "intermediate_size": size.vision_ffn,
            "num_heads": size.vision_heads,
            "patch_size": size.patch,
            "out_hidden_size": size.hidden,
            "window_size": 8 * size.patch,
            "fullatt_block_indexes": [1],
        }
