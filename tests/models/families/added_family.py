"""A whole model family in one file, with transformers' own encoder and projector.

It takes Gemma 3's architecture, for the models whose images become one token and whose sliding window is
longer than any sequence. Their attention is then plainly causal. Tests register it themselves; given as
--plugin, it registers itself.
"""

import math
from functools import cached_property

import torch
import transformers
from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector

from megatron_opdv.config.topics import ImageLimits
from megatron_opdv.data.image_sizing import ImageSizing
from megatron_opdv.errors import UserError
from megatron_opdv.models.families import small_models
from megatron_opdv.models.families.base import DecoderSettings, Family, require_setting
from megatron_opdv.models.families.registry import FAMILIES
from megatron_opdv.models.families.vision_rules import replicated_module_rules
from megatron_opdv.models.layers.rotary import Rope
from megatron_opdv.models.precision import params_dtype

MODEL_TYPE = "gemma3"
ENTRY = "tests.models.families.added_family:SmallGemma"
MAX_LENGTH = 65536


class FixedSizing(ImageSizing):
    """A processor that resizes every image to one square."""

    def kwargs_for(self, limits):
        if limits != ImageLimits():
            raise UserError("this model gives every image one size. Remove the flags that limit images.")
        return {}

    @property
    def max_pixels(self):
        return self.image_processor.size["height"] * self.image_processor.size["width"]

    def image_tokens(self, size, kwargs):
        text = self.processor.full_image_sequence
        return len(self.processor.tokenizer.encode(text, add_special_tokens=False))

    def kept_share(self, size, kwargs):
        return min(1.0, math.sqrt(self.max_pixels / math.prod(size)))


class Projector(Gemma3MultiModalProjector):
    def forward(self, levels):
        """From [1, visual tokens, their patches side by side] to [1, visual tokens, hidden]."""
        images = levels[0].unflatten(1, (self.patches_per_image**2, -1))
        return super().forward(images).transpose(0, 1)


def encode_prompt(model, pixels):
    """Return [images, patches * width]: each image is one visual token."""
    return model(pixels["pixel_values"].to(model.dtype)).last_hidden_state.flatten(1)


class SmallGemma(Family):
    name = MODEL_TYPE
    title = "Small Gemma"
    image_sizing = FixedSizing
    encoder_is_sharded = False
    placeholder_settings = ("image_token_id", "boi_token_id", "eoi_token_id")
    hf_text_prefix = "language_model.model"
    hf_head = "language_model.lm_head.weight"
    hf_layer_norms = {  # noqa: RUF012
        "input_layernorm": "input_layernorm",
        "post_self_attn_layernorm": "post_attention_layernorm",
        "pre_mlp_layernorm": "pre_feedforward_layernorm",
        "post_mlp_layernorm": "post_feedforward_layernorm",
    }

    def check_config(self):
        require_setting("mm_tokens_per_image", self.config.mm_tokens_per_image, [1])
        require_setting("sliding_window", self.text.sliding_window, [MAX_LENGTH])

    @property
    def decoder_settings(self):
        return DecoderSettings(
            norm_eps=self.text.rms_norm_eps,
            activation=self.text.hidden_activation,
            zero_centred_norms=True,
            post_norms=True,
            embedding_scale=math.sqrt(self.text.hidden_size),
        )

    def layer_kind(self, layer):
        from megatron_opdv.models.layers.attention import FullAttention

        text = self.text
        theta = text.rope_parameters[text.layer_types[layer]]["rope_theta"]
        return FullAttention(
            num_heads=text.num_attention_heads,
            num_kv_heads=text.num_key_value_heads,
            head_dim=text.head_dim,
            rope=Rope(theta, text.head_dim),
            qk_norm=True,
            softmax_scale=text.query_pre_attn_scalar**-0.5,
        )

    def build_encoder(self, layout):
        from megatron_opdv.models.encoders.replicated import ReplicatedEncoder

        model = transformers.AutoModel.from_config(self.vision, dtype=params_dtype(layout))
        return ReplicatedEncoder(model, encode_prompt, layout)

    def build_projector(self, layout):
        return Projector(self.config).to(params_dtype(layout))

    def vision_rules(self):
        return self._vision_rules

    @cached_property
    def _vision_rules(self):
        with torch.device("meta"):
            encoder = transformers.AutoModel.from_config(self.vision)
            projector = Projector(self.config)
        return [
            *replicated_module_rules(encoder, "encoder.model", "vision_tower"),
            *replicated_module_rules(projector, "projector", "multi_modal_projector"),
        ]

    @property
    def patches_per_token(self):
        return (self.vision.image_size // self.vision.patch_size) ** 2

    def patches(self, pixels):
        return [self.patches_per_token] * len(pixels["pixel_values"])

    @classmethod
    def small_model(cls, size):
        end_token = "<end_of_turn>"
        marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<soft>"}
        tokenizer = small_models.byte_tokenizer(end_token, list(marks.values()), extra_special_tokens=marks)
        layer_types = ["sliding_attention", "full_attention"] * (size.layers // 2)
        config = transformers.Gemma3Config(
            text_config={
                **small_models.text_config(size),
                "layer_types": layer_types,
                "sliding_window": MAX_LENGTH,
                "query_pre_attn_scalar": 2 * size.head_dim,
                "pad_token_id": tokenizer.pad_token_id,
                "eos_token_id": tokenizer.eos_token_id,
            },
            vision_config={
                "hidden_size": size.vision_hidden,
                "intermediate_size": size.vision_ffn,
                "num_hidden_layers": size.vision_layers,
                "num_attention_heads": size.vision_heads,
                "image_size": 2 * size.patch,
                "patch_size": size.patch,
                "vision_use_head": False,
            },
            mm_tokens_per_image=1,
            boi_token_index=tokenizer.boi_token_id,
            eoi_token_index=tokenizer.eoi_token_id,
            image_token_index=tokenizer.image_token_id,
        )
        side = 2 * size.patch
        processor = transformers.Gemma3Processor(
            transformers.Gemma3ImageProcessor(size={"height": side, "width": side}),
            tokenizer,
            chat_template=small_models.chat_template(marks["boi_token"], end_token),
            image_seq_length=1,
        )
        return config, processor


if __name__ != "tests.models.families.added_family":  # it runs as a plug-in
    FAMILIES[MODEL_TYPE] = ENTRY
