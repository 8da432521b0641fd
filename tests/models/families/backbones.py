"""The configs of the real Qwen models.

They were not downloaded. Their figures are those that torchtitan, slime and Megatron-Bridge record, and they
give the parameter counts that are published for the checkpoints.
"""

from typing import NamedTuple

import transformers as hf


class Backbone(NamedTuple):
    config_class: type
    text: dict  # the fields of its text config
    vision: dict  # the fields of its vision config, but for the output width
    tied: bool
    parameters: int


SMALL_ENCODER = {
    "depth": 24,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "deepstack_visual_indexes": [5, 11, 17],
}
LARGE_ENCODER = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "deepstack_visual_indexes": [8, 16, 24],
}
QWEN3 = {
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
}
QWEN35 = {
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "vocab_size": 248320,
}
QWEN3_30B = QWEN3 | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 48,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
QWEN3_235B = QWEN3_30B | {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 94,
    "num_attention_heads": 64,
    "moe_intermediate_size": 1536,
}
QWEN35_35B = QWEN35 | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}

BACKBONES = {
    "Qwen3-VL-4B": Backbone(
        hf.Qwen3VLConfig,
        QWEN3 | {"hidden_size": 2560, "intermediate_size": 9728},
        SMALL_ENCODER,
        tied=True,
        parameters=4_437_815_808,
    ),
    "Qwen3-VL-8B": Backbone(
        hf.Qwen3VLConfig,
        QWEN3 | {"hidden_size": 4096, "intermediate_size": 12288},
        LARGE_ENCODER,
        tied=False,
        parameters=8_767_123_696,
    ),
    "Qwen3.5-4B": Backbone(
        hf.Qwen3_5Config,
        QWEN35 | {"hidden_size": 2560, "intermediate_size": 9216},
        SMALL_ENCODER,
        tied=True,
        parameters=4_539_265_536,
    ),
    "Qwen3.5-9B": Backbone(
        hf.Qwen3_5Config,
        QWEN35 | {"hidden_size": 4096, "intermediate_size": 12288},
        LARGE_ENCODER,
        tied=False,
        parameters=9_409_813_744,
    ),
    "Qwen3-VL-30B-A3B": Backbone(
        hf.Qwen3VLMoeConfig, QWEN3_30B, LARGE_ENCODER, tied=False, parameters=31_070_754_032
    ),
    "Qwen3-VL-235B-A22B": Backbone(
        hf.Qwen3VLMoeConfig, QWEN3_235B, LARGE_ENCODER, tied=False, parameters=235_670_022_896
    ),
    "Qwen3.5-35B-A3B": Backbone(
        hf.Qwen3_5MoeConfig, QWEN35_35B, LARGE_ENCODER, tied=False, parameters=35_107_181_936
    ),
}


def true_config(name):
    """Return a new Hugging Face config of the model with this name in BACKBONES."""
    backbone = BACKBONES[name]
    return backbone.config_class(
        text_config=dict(backbone.text),
        vision_config=backbone.vision | {"out_hidden_size": backbone.text["hidden_size"]},
        tie_word_embeddings=backbone.tied,
    )
