"""The configs of the real Qwen models.

They were not downloaded. Their figures are those that public projects record, and they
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
QWEN25_ENCODER = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420}
QWEN25_LARGE_ENCODER = QWEN25_ENCODER | {"intermediate_size": 3456}


def text_sizes(hidden, mlp, layers, heads, key_value_heads):
    """Return the fields of a text config that give these sizes."""
    return {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_value_heads,
    }


BACKBONES = {
    "Qwen2.5-VL-3B": Backbone(
        hf.Qwen2_5_VLConfig,
        text_sizes(2048, 11008, 36, 16, 2) | {"vocab_size": 151936},
        QWEN25_ENCODER,
        tied=True,
        parameters=3_754_622_976,
    ),
    "Qwen2.5-VL-7B": Backbone(
        hf.Qwen2_5_VLConfig,
        text_sizes(3584, 18944, 28, 28, 4),
        QWEN25_ENCODER,
        tied=False,
        parameters=8_292_166_656,
    ),
    "Qwen2.5-VL-32B": Backbone(
        hf.Qwen2_5_VLConfig,
        text_sizes(5120, 27648, 64, 40, 8),
        QWEN25_LARGE_ENCODER,
        tied=False,
        parameters=33_452_718_336,
    ),
    "Qwen2.5-VL-72B": Backbone(
        hf.Qwen2_5_VLConfig,
        text_sizes(8192, 29568, 80, 64, 8),
        QWEN25_LARGE_ENCODER,
        tied=False,
        parameters=73_410_777_344,
    ),
    "Qwen3-VL-2B": Backbone(
        hf.Qwen3VLConfig,
        QWEN3 | text_sizes(2048, 6144, 28, 16, 8),
        SMALL_ENCODER,
        tied=True,
        parameters=2_127_532_032,
    ),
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
    "Qwen3-VL-32B": Backbone(
        hf.Qwen3VLConfig,
        QWEN3 | text_sizes(5120, 25600, 64, 64, 8),
        LARGE_ENCODER,
        tied=False,
        parameters=33_357_390_064,
    ),
    "Qwen3.5-0.8B": Backbone(
        hf.Qwen3_5Config,
        QWEN35 | text_sizes(1024, 3584, 24, 8, 2) | {"linear_num_value_heads": 16},
        {"depth": 12, "hidden_size": 768, "intermediate_size": 3072, "num_heads": 12},
        tied=True,
        parameters=852_985_920,
    ),
    "Qwen3.5-2B": Backbone(
        hf.Qwen3_5Config,
        QWEN35 | text_sizes(2048, 6144, 24, 8, 2) | {"linear_num_value_heads": 16},
        SMALL_ENCODER,
        tied=True,
        parameters=2_213_241_664,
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
    "Qwen3.6-27B": Backbone(  # the 27B models of Qwen3.5 and Qwen3.8 have the same sizes
        hf.Qwen3_5Config,
        QWEN35
        | text_sizes(5120, 17408, 64, 24, 4)
        | {"linear_num_value_heads": 48, "output_gate_type": "swish"},
        LARGE_ENCODER,
        tied=False,
        parameters=27_356_728_560,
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
