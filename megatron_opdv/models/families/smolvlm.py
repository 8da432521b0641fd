"""SmolVLM: a SigLIP encoder over square tiles, a pixel shuffle, one linear projector, and a Llama.

The pixel shuffle joins each square of patches into one visual token. The "weight map" says which Hugging
Face tensors each of our parameters holds.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import Tensor, nn

from megatron_opdv.config.layout import Layout
from megatron_opdv.data.image_sizing import TileSizing
from megatron_opdv.models.families import small_models
from megatron_opdv.models.families.base import DecoderSettings, Family, require_setting
from megatron_opdv.models.families.small_models import BENCH_SIZE, BenchShape, Size
from megatron_opdv.models.families.vision_rules import siglip_rules
from megatron_opdv.models.layers.kind import LayerKind
from megatron_opdv.models.layers.rotary import Rope
from megatron_opdv.models.precision import params_dtype
from megatron_opdv.models.weight_map import Rule, replicated_rule

if TYPE_CHECKING:
    from megatron_opdv.models.encoders.base import Encoder

_HF_ENCODER = "model.vision_model"
_HF_PROJECTOR = "model.connector.modality_projection.proj"
_BENCH_SIZE = replace(
    BENCH_SIZE,
    heads=4,
    kv_heads=1,
    head_dim=96,
    vision_hidden=96,
    vision_ffn=384,
    vision_layers=6,
    vision_heads=2,
    tile=128,
    max_pixels=512**2,
)


class SmolVlm(Family):
    """SmolVLM and SmolVLM2, and any Idefics3 model with the same settings."""

    name = "smolvlm"
    title = "SmolVLM"
    image_sizing = TileSizing
    bench_shape = BenchShape(_BENCH_SIZE, image=(512, 384), crop=(128, 128), teacher_max_pixels=128**2)
    hf_text_prefix = "model.text_model"

    def check_config(self) -> None:
        """Raise a UserError unless the language model is a plain Llama, and the encoder uses GELU."""
        require_setting("text model_type", self.text.model_type, ["llama"])
        require_setting("rope_type", self.text.rope_parameters["rope_type"], ["default"])
        require_setting("hidden_act", self.text.hidden_act, ["silu"])
        require_setting("vision hidden_act", self.vision.hidden_act, ["gelu", "gelu_pytorch_tanh"])
        require_setting("attention_bias", self.text.attention_bias, [False])
        require_setting("mlp_bias", self.text.mlp_bias, [False])

    @classmethod
    def config_end_ids(cls, config: Any) -> None:
        """Return None: the text config has the end token of the base language model, not of the chat."""
        return None

    @property
    def decoder_settings(self) -> DecoderSettings:
        """Plain RMSNorm and SwiGLU."""
        return DecoderSettings(norm_eps=self.text.rms_norm_eps, activation=self.text.hidden_act)

    def layer_kind(self, layer: int) -> LayerKind:
        """Return full attention with plain RoPE, which every layer has."""
        from megatron_opdv.models.layers.attention import FullAttention

        return FullAttention(
            num_heads=self.text.num_attention_heads,
            num_kv_heads=self.text.num_key_value_heads,
            head_dim=self.text.head_dim,
            rope=Rope(self.text.rope_parameters["rope_theta"], size=self.text.head_dim),
        )

    def build_encoder(self, layout: Layout) -> Encoder:
        """Build this tensor rank's shard of the encoder."""
        from megatron_opdv.models.encoders.smolvlm import SmolVlmEncoder

        return SmolVlmEncoder(self.vision, self.config.scale_factor, layout)

    def build_projector(self, layout: Layout) -> nn.Module:
        """Build the projector, one linear layer that every tensor rank holds whole."""
        merged_width = self.vision.hidden_size * self.patches_per_token
        return nn.Linear(merged_width, self.text.hidden_size, bias=False, dtype=params_dtype(layout))

    @property
    def patches_per_token(self) -> int:
        """The patches in the square that the pixel shuffle joins into one visual token."""
        return self.config.scale_factor**2

    def patches(self, pixels: dict[str, Tensor]) -> list[int]:
        """Return the number of patches in each of a prompt's tiles."""
        _batch, num_tiles, _channels, tile_side, _ = pixels["pixel_values"].shape
        side = tile_side // self.vision.patch_size
        return [side**2] * num_tiles

    def position_tables(self, pixels: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return each patch's position id in a tile. A small tile skips some, as in transformers."""
        full_side = self.vision.image_size // self.vision.patch_size
        side = pixels["pixel_values"].shape[-1] // self.vision.patch_size
        # Each patch gets the cell of the full-size grid in which its top left corner lies.
        cell_edges = torch.arange(1 / full_side, 1.0, 1 / full_side)
        fractions = torch.arange(side) * (1.0 / torch.tensor(side))
        cells = torch.bucketize(fractions, cell_edges, right=True)
        position_ids = cells[:, None] * full_side + cells
        return {"position_ids": position_ids.flatten()}

    def vision_rules(self) -> list[Rule]:
        """Return the weight map of the encoder's embeddings, layers and last norm, and of the projector."""
        rules = siglip_rules(self.vision, _HF_ENCODER)
        projector_shape = (self.text.hidden_size, self.vision.hidden_size * self.patches_per_token)
        rules.append(
            replicated_rule("projector.weight", f"{_HF_PROJECTOR}.weight", projector_shape, role="linear")
        )
        return rules

    @classmethod
    def small_model(cls, size: Size) -> tuple[Any, Any]:
        """Return the Hugging Face config and processor of a small SmolVLM."""
        end_token = "<end_of_utterance>"
        special_tokens = ["<fake_token_around_image>", "<image>", "<global-img>"]
        for row in range(1, 7):  # the processor marks each tile of a grid of up to 6 x 6
            special_tokens += [f"<row_{row}_col_{column}>" for column in range(1, 7)]
        tokenizer = small_models.byte_tokenizer(end_token, special_tokens)

        shuffle = 2
        config = transformers.Idefics3Config(
            text_config={
                "model_type": "llama",
                "pad_token_id": tokenizer.pad_token_id,
                **small_models.text_config(size),
            },
            vision_config=small_models.siglip_config(size),
            scale_factor=shuffle,
            image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
            pad_token_id=tokenizer.pad_token_id,
        )
        image_processor = transformers.Idefics3ImageProcessor(
            size={"longest_edge": math.isqrt(size.max_pixels)},
            max_image_size={"longest_edge": size.tile},
        )
        processor = transformers.Idefics3Processor(
            image_processor,
            tokenizer,
            image_seq_len=(size.tile // size.patch // shuffle) ** 2,
            chat_template=small_models.chat_template("<image>", end_token),
        )
        return config, processor
