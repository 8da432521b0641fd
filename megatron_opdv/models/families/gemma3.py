"""Gemma 3: SigLIP over one square, and a language model in which most layers have a sliding window.

The "weight map" says which Hugging Face tensors each of our parameters holds.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import transformers
from torch import Tensor, nn

from megatron_opdv.config.layout import Layout
from megatron_opdv.data.gemma_sizing import SquareSizing
from megatron_opdv.models.families import gemma, small_models
from megatron_opdv.models.families.base import DecoderSettings, require_setting
from megatron_opdv.models.families.small_models import BENCH_SIZE, BenchShape, Size
from megatron_opdv.models.families.vision_rules import siglip_rules
from megatron_opdv.models.layers.kind import LayerKind
from megatron_opdv.models.precision import params_dtype
from megatron_opdv.models.weight_map import Rule, replicated_rule

if TYPE_CHECKING:
    from megatron_opdv.models.encoders.base import Encoder

_HF_PROJECTOR = "model.multi_modal_projector"


class Gemma3(gemma.Gemma):
    """Gemma 3 4B, 12B and 27B. The smaller ones take no images."""

    name = "gemma3"
    title = "Gemma 3"
    image_sizing = SquareSizing
    # No image gives the paper's lengths: as in the real model, each is 4,096 patches and 256 tokens.
    bench_shape = BenchShape(
        replace(BENCH_SIZE, heads=4, tile=256, pooling=4, window=1024), image=(512, 384), crop=(128, 128)
    )
    placeholder_settings = ("image_token_id", "boi_token_id", "eoi_token_id")
    turn_end_token = "<end_of_turn>"
    hf_renamed_prefixes: ClassVar[dict[str, str]] = {
        "language_model.lm_head.": "lm_head.",
        "language_model.model.": "model.language_model.",
        "multi_modal_projector.": f"{_HF_PROJECTOR}.",
        "vision_tower.vision_model.": "model.vision_tower.",
        "vision_tower.": "model.vision_tower.",
        "model.vision_tower.vision_model.": "model.vision_tower.",
    }

    def check_config(self) -> None:
        """Also refuse soft caps, an encoder that is not SigLIP, and pooling that is not over squares."""
        super().check_config()
        require_setting("use_bidirectional_attention", self.text.use_bidirectional_attention, [False, None])
        # transformers ignores these two in a model with images, and vLLM does not.
        require_setting("attn_logit_softcapping", self.text.attn_logit_softcapping, [None])
        require_setting("final_logit_softcapping", self.text.final_logit_softcapping, [None])
        require_setting("vision model_type", self.vision.model_type, ["siglip_vision_model"])
        require_setting("vision hidden_act", self.vision.hidden_act, ["gelu", "gelu_pytorch_tanh"])
        side = self._patches_per_side
        squares = [(side // pooling) ** 2 for pooling in range(1, side + 1) if side % pooling == 0]
        require_setting("mm_tokens_per_image", self.config.mm_tokens_per_image, squares)

    @property
    def decoder_settings(self) -> DecoderSettings:
        """Gemma's shared settings, but with norms that scale by 1 + their weight."""
        return replace(super().decoder_settings, zero_centred_norms=True)

    @classmethod
    def images_attend_both_ways(cls, config: Any) -> bool:
        """Return True, unless an image is a single token."""
        return config.mm_tokens_per_image > 1

    def layer_kind(self, layer: int) -> LayerKind:
        """Return attention with QK norms, in which every image attends both ways."""
        from megatron_opdv.models.kernels.patterns import Pattern
        from megatron_opdv.models.layers.attention import FullAttention

        return FullAttention(
            num_heads=self.text.num_attention_heads,
            num_kv_heads=self.text.num_key_value_heads,
            head_dim=self.text.head_dim,
            rope=self.rope(layer, self.text.head_dim),
            qk_norm=True,
            softmax_scale=self.text.query_pre_attn_scalar**-0.5,
            pattern=Pattern(self.window(layer), images_both_ways=True),
        )

    def build_encoder(self, layout: Layout) -> Encoder:
        """Build SigLIP on Megatron's layers, with the pooling that transformers has in the projector."""
        from megatron_opdv.models.encoders.gemma3 import Gemma3Encoder

        return Gemma3Encoder(self.vision, math.isqrt(self.patches_per_token), layout)

    def build_projector(self, layout: Layout) -> nn.Module:
        """Build the norm and the matrix that follow the pooling."""
        return _Projector(self.vision, self.text.hidden_size, params_dtype(layout))

    @property
    def patches_per_token(self) -> int:
        """The patches of the square that is averaged."""
        return self._patches_per_side**2 // self.config.mm_tokens_per_image

    def patches(self, pixels: dict[str, Tensor]) -> list[int]:
        """Return the patches of each image, which are equally many."""
        return [self._patches_per_side**2] * len(pixels["pixel_values"])

    def vision_rules(self) -> list[Rule]:
        """Return the weight map of SigLIP and the projector."""
        width = self.vision.hidden_size
        shape = (width, self.text.hidden_size)
        return [
            *siglip_rules(self.vision, "model.vision_tower"),
            replicated_rule("projector.norm_weight", f"{_HF_PROJECTOR}.mm_soft_emb_norm.weight", (width,)),
            replicated_rule("projector.matrix", f"{_HF_PROJECTOR}.mm_input_projection_weight", shape),
        ]

    @classmethod
    def vllm_name(cls, name: str) -> str:
        """Return a tensor's name for vLLM, whose SigLIP names have an extra `vision_model.` level."""
        return name.replace("model.vision_tower.", "model.vision_tower.vision_model.")

    @property
    def _patches_per_side(self) -> int:
        return self.vision.image_size // self.vision.patch_size

    @classmethod
    def small_model(cls, size: Size) -> tuple[Any, Any]:
        """Return a small config and processor. Its full layers have linearly scaled RoPE, like Gemma's."""
        marks = {
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
            "image_token": "<image_soft_token>",
        }
        tokenizer = cls.small_tokenizer(marks)
        image_tokens = (size.tile // size.patch // size.pooling) ** 2
        config = transformers.Gemma3Config(
            text_config={
                **gemma.small_text_config(size, tokenizer),
                "query_pre_attn_scalar": 2 * size.head_dim,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            },
            vision_config={
                **small_models.siglip_config(size),
                "vision_use_head": False,
            },
            mm_tokens_per_image=image_tokens,
            boi_token_index=tokenizer.boi_token_id,
            eoi_token_index=tokenizer.eoi_token_id,
            image_token_index=tokenizer.image_token_id,
        )
        processor = transformers.Gemma3Processor(
            transformers.Gemma3ImageProcessor(size={"height": size.tile, "width": size.tile}),
            tokenizer,
            chat_template=small_models.chat_template(marks["boi_token"], cls.turn_end_token),
            image_seq_length=image_tokens,
        )
        return config, processor


class _Projector(nn.Module):
    """A norm and a matrix. In transformers that is no linear layer either, so it takes no adapter."""

    def __init__(self, vision: Any, hidden_size: int, dtype: torch.dtype) -> None:
        super().__init__()
        self._eps = vision.layer_norm_eps
        self.norm_weight = nn.Parameter(torch.empty(vision.hidden_size, dtype=dtype))
        self.matrix = nn.Parameter(torch.empty(vision.hidden_size, hidden_size, dtype=dtype))

    def forward(self, encoded: Tensor) -> Tensor:
        """From [1, visual tokens, the encoder's width] to [1, visual tokens, hidden]."""
        from megatron_opdv.models.kernels.pointwise import zero_centred_rms_norm

        normed = zero_centred_rms_norm(encoded[0], weight=self.norm_weight, eps=self._eps)
        return (normed @ self.matrix)[None]
