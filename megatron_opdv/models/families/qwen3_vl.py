"""Qwen3-VL: a native-resolution encoder that feeds DeepStack, interleaved M-RoPE, and QK norm.

DeepStack adds the outputs of inner encoder layers, as further "levels", to the first decoder layers. A
"merger" is the MLP that projects one level. The "weight map" says which Hugging Face tensors each of our
parameters holds. A "small model" has random weights, for tests, `opdv doctor` and `opdv bench`.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import transformers
from torch import Tensor, nn
from transformers.vision_utils import get_vision_interpolation_indices_and_weights, get_vision_position_ids

from megatron_opdv.config.layout import Layout
from megatron_opdv.data.image_sizing import AreaSizing
from megatron_opdv.data.types import Prompt
from megatron_opdv.models.experts.sizes import ExpertSizes
from megatron_opdv.models.families import small_models
from megatron_opdv.models.families.base import DecoderSettings, Family, require_setting
from megatron_opdv.models.families.small_models import BENCH_SIZE, BenchShape, Size
from megatron_opdv.models.families.vision_rules import HfVisionLayer, vision_layer_rules
from megatron_opdv.models.layers.kind import LayerKind
from megatron_opdv.models.layers.rotary import Rope, interleaved_axes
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
# By the config's names for their ids.
_PLACEHOLDER_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}


class Qwen3Vl(Family):
    """The dense Qwen3-VL models."""

    name = "qwen3_vl"
    title = "Qwen3-VL"
    image_sizing = AreaSizing
    bench_shape = BenchShape(BENCH_SIZE, image=(592, 360), crop=(184, 88))
    hf_text_prefix = "model.language_model"
    grounding_units: ClassVar[int | None] = 1000
    default_mrope_section: ClassVar[tuple[int, ...]] = (24, 20, 20)  # transformers', for a config with none
    small_template_opening: ClassVar[str] = ""  # how the assistant's turn starts in a small model's template

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        # From transformers 5.27 on, these two names are one setting.
        self.vision.num_hidden_layers = self.vision.depth

    def check_config(self) -> None:
        """Raise a UserError for scaled RoPE, attention biases, or an activation that we lack."""
        require_setting("rope_type", self.text.rope_parameters["rope_type"], ["default"])
        require_setting("hidden_act", self.text.hidden_act, ["silu"])
        require_setting("vision hidden_act", self.vision.hidden_act, ["gelu", "gelu_pytorch_tanh"])
        require_setting("attention_bias", self.text.attention_bias, [False])

    @property
    def decoder_settings(self) -> DecoderSettings:
        """Plain RMSNorm and SwiGLU."""
        return DecoderSettings(norm_eps=self.text.rms_norm_eps, activation=self.text.hidden_act)

    @property
    def rope(self) -> Rope:
        """The language model's interleaved M-RoPE."""
        parameters = self.text.rope_parameters
        size = int(self.text.head_dim * parameters.get("partial_rotary_factor", 1.0))
        sections = parameters.get("mrope_section", self.default_mrope_section)
        return Rope(parameters["rope_theta"], size, interleaved_axes(sections, size))

    def layer_kind(self, layer: int) -> LayerKind:
        """Return full attention with QK norm, which every layer has."""
        from megatron_opdv.models.layers.attention import FullAttention

        return FullAttention(
            num_heads=self.text.num_attention_heads,
            num_kv_heads=self.text.num_key_value_heads,
            head_dim=self.text.head_dim,
            rope=self.rope,
            qk_norm=True,
        )

    @property
    def deepstack_layers(self) -> list[int]:
        """The encoder layers whose outputs DeepStack takes."""
        return list(self.vision.deepstack_visual_indexes)

    @property
    def deepstack_levels(self) -> int:
        """The number of levels that DeepStack adds to the encoder's output."""
        return len(self.deepstack_layers)

    def build_encoder(self, layout: Layout) -> Encoder:
        """Build this tensor rank's shard of the encoder."""
        from megatron_opdv.models.encoders.qwen3_vl import Qwen3VlEncoder

        return Qwen3VlEncoder(self.vision, self.deepstack_layers, layout)

    def build_projector(self, layout: Layout) -> nn.Module:
        """Build a merger for the encoder's last layer, and one for each DeepStack level."""
        from megatron_opdv.models.encoders.qwen3_vl import Qwen3VlProjector

        norm_widths = list(self._merger_norm_widths().values())
        return Qwen3VlProjector(self.vision, norm_widths, layout)

    @property
    def patches_per_token(self) -> int:
        """The patches in the square that a merger joins into one visual token."""
        return self.vision.spatial_merge_size**2

    def patches(self, pixels: dict[str, Tensor]) -> list[int]:
        """Return the number of patches in each of a prompt's images."""
        return pixels["image_grid_thw"].prod(-1).tolist()

    def position_tables(self, pixels: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return each patch's four nearest learned positions, their weights, and its row and column."""
        grids = pixels["image_grid_thw"]
        merge_size = self.vision.spatial_merge_size
        learned_side = math.isqrt(self.vision.num_position_embeddings)
        corners, corner_weights = get_vision_interpolation_indices_and_weights(
            grids, learned_side, align_corners=True, spatial_merge_size=merge_size
        )
        return {
            "corners": corners,
            "corner_weights": corner_weights,
            "position_ids": get_vision_position_ids(grids, merge_size),
        }

    def positions(self, prompt: Prompt) -> Tensor:
        """Return each token's M-RoPE time, row and column, [3, length].

        A text token has one position on all three axes. An image's tokens share one time, and count their
        rows and columns from it.
        """
        positions = super().positions(prompt).clone()
        if not prompt.pixels:
            return positions
        merge_size = self.vision.spatial_merge_size
        visual_indices = (prompt.token_ids == self.config.image_token_id).nonzero()[:, 0]
        for _frames, patch_rows, patch_columns in prompt.pixels["image_grid_thw"].tolist():
            rows = patch_rows // merge_size
            columns = patch_columns // merge_size
            num_tokens = rows * columns
            start = int(visual_indices[0])
            end = start + num_tokens

            # An image takes as many positions as its longer side has tokens.
            positions[:, end:] -= num_tokens - max(rows, columns)
            cells = torch.arange(num_tokens)
            offsets = torch.stack([torch.zeros_like(cells), cells // columns, cells % columns])
            positions[:, start:end] = positions[0, start] + offsets
            visual_indices = visual_indices[num_tokens:]
        return positions

    def vision_rules(self) -> list[Rule]:
        """Return the weight map of the encoder's embeddings and layers, and of the mergers."""
        vision = self.vision
        hidden = vision.hidden_size
        hf_patches = f"{_HF_ENCODER}.patch_embed.proj"
        hf_positions = f"{_HF_ENCODER}.pos_embed.weight"
        patch_shape = (vision.in_channels, vision.temporal_patch_size, vision.patch_size, vision.patch_size)
        positions_shape = (vision.num_position_embeddings, hidden)
        rules = [
            replicated_rule("encoder.patch_embedding.weight", f"{hf_patches}.weight", (hidden, *patch_shape)),
            replicated_rule("encoder.patch_embedding.bias", f"{hf_patches}.bias", (hidden,)),
            replicated_rule(
                "encoder.position_embedding.weight", hf_positions, positions_shape, role="lookup"
            ),
        ]
        for layer in range(vision.depth):
            rules += vision_layer_rules(vision, layer, self._hf_vision_layer(layer))
        for level, (hf_merger, norm_width) in enumerate(self._merger_norm_widths().items()):
            rules += self._merger_rules(f"projector.{level}", f"{_HF_ENCODER}.{hf_merger}", norm_width)
        return rules

    def _hf_vision_layer(self, layer: int) -> HfVisionLayer:
        """Return where an encoder layer's modules lie in the files, which fuse q, k and v."""
        hf_name = f"{_HF_ENCODER}.blocks.{layer}"
        hidden = self.vision.hidden_size
        qkv_shape = (3 * hidden, hidden)
        return HfVisionLayer(
            input_norm=f"{hf_name}.norm1",
            qkv=[Part(f"{hf_name}.attn.qkv", qkv_shape, start, hidden) for start in (0, hidden, 2 * hidden)],
            attention_output=f"{hf_name}.attn.proj",
            pre_mlp_norm=f"{hf_name}.norm2",
            fc1=f"{hf_name}.mlp.linear_fc1",
            fc2=f"{hf_name}.mlp.linear_fc2",
        )

    def _merger_rules(self, name: str, hf_name: str, norm_width: int) -> list[Rule]:
        """Return the weight map of one merger, given its name here and in the files."""
        width = self.vision.hidden_size * self.patches_per_token
        output_width = self.vision.out_hidden_size
        fc1 = Part(f"{hf_name}.linear_fc1", (width, width))
        return [
            *norm_rules(f"{name}.norm", f"{hf_name}.norm", norm_width, bias=True),
            *column_linear_rules(f"{name}.linear_fc1", [fc1], bias=True),
            *row_linear_rules(f"{name}.linear_fc2", f"{hf_name}.linear_fc2", output_width, width, bias=True),
        ]

    def _merger_norm_widths(self) -> dict[str, int]:
        """Return the width of each level's norm, by the Hugging Face name of its merger, in level order."""
        widths = {"merger": self.vision.hidden_size}
        for layer in sorted(self.deepstack_layers):
            index = self.deepstack_layers.index(layer)
            # DeepStack's norms come after the patches are merged, so they are wider.
            widths[f"deepstack_merger_list.{index}"] = self.vision.hidden_size * self.patches_per_token
        return widths

    @classmethod
    def small_model(cls, size: Size) -> tuple[Any, Any]:
        """Return the Hugging Face config and processor of a small model of this family."""
        end_token = "<|im_end|>"
        tokenizer = small_models.byte_tokenizer(end_token, list(_PLACEHOLDER_TOKENS.values()))
        token_ids = {
            name: tokenizer.convert_tokens_to_ids(text) for name, text in _PLACEHOLDER_TOKENS.items()
        }
        config = transformers.AutoConfig.for_model(
            cls.name,
            text_config=cls.small_text_config(size),
            vision_config=cls.small_vision_config(size),
            **token_ids,
        )

        patching = {"patch_size": size.patch, "merge_size": 2, "temporal_patch_size": 2}
        area = {"shortest_edge": (4 * size.patch) ** 2, "longest_edge": size.max_pixels}
        image = "<|vision_start|><|image_pad|><|vision_end|>"
        processor = transformers.Qwen3VLProcessor(
            transformers.Qwen2VLImageProcessor(size=area, **patching),
            tokenizer,
            transformers.Qwen3VLVideoProcessor(**patching),
            chat_template=small_models.chat_template(image, end_token, cls.small_template_opening),
        )
        return config, processor

    @classmethod
    def small_text_config(cls, size: Size) -> dict[str, Any]:
        """Return the fields of the text config of `small_model`."""
        return small_models.text_config(size) | {"rope_parameters": small_rope_parameters(size.head_dim)}

    @classmethod
    def small_vision_config(cls, size: Size) -> dict[str, Any]:
        """Return the fields of the vision config of `small_model`."""
        return {
            "depth": size.vision_layers,
            "hidden_size": size.vision_hidden,
            "intermediate_size": size.vision_ffn,
            "num_heads": size.vision_heads,
            "patch_size": size.patch,
            "out_hidden_size": size.hidden,
            "num_position_embeddings": 36,
            "deepstack_visual_indexes": list(size.deepstack),
        }


class Qwen3VlMoe(Qwen3Vl):
    """Qwen3-VL with experts in the layers that its config chooses, and no shared expert."""

    name = "qwen3_vl_moe"
    # With the true number of experts, and their true width beside the model's.
    bench_shape = Qwen3Vl.bench_shape._replace(
        size=replace(BENCH_SIZE, experts=128, chosen_experts=8, expert_ffn=96, dense_layers=())
    )

    @cached_property
    def experts(self) -> ExpertSizes | None:
        """The sizes of the experts, or None if the config gives no layer any."""
        text = self.text
        step = text.decoder_sparse_step
        layers = frozenset(range(step - 1, text.num_hidden_layers, step)) - frozenset(text.mlp_only_layers)
        if not text.num_experts or not layers:
            return None
        return ExpertSizes(
            count=text.num_experts,
            chosen=text.num_experts_per_tok,
            hidden=text.hidden_size,
            width=text.moe_intermediate_size,
            shared_width=0,
            layers=layers,
        )

    @classmethod
    def small_text_config(cls, size: Size) -> dict[str, Any]:
        """Return Qwen3-VL's fields, with experts in all but the dense layers of `size`."""
        return super().small_text_config(size) | {
            "num_experts": size.experts,
            "num_experts_per_tok": size.chosen_experts,
            "moe_intermediate_size": size.expert_ffn,
            "mlp_only_layers": list(size.dense_layers),
            "norm_topk_prob": True,  # vLLM needs it; transformers always normalises
        }


def small_rope_parameters(rotated_channels: int) -> dict[str, Any]:
    """Return a small model's `rope_parameters`, with rows and columns in the real models' proportion."""
    pairs = rotated_channels // 2
    pairs_per_side = pairs * 5 // 16  # as Qwen3-VL gives 20 of its 64 pairs to each
    return {
        "rope_type": "default",
        "rope_theta": 1e4,
        "mrope_interleaved": True,
        "mrope_section": [pairs - 2 * pairs_per_side, pairs_per_side, pairs_per_side],
    }
