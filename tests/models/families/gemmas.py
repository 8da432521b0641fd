"""The configs of the real Gemmas.

They were not downloaded. Their figures are those of transformers' conversion scripts and, for the 12B of
Gemma 4, those that inference engines record.
"""

import transformers as hf

SIGLIP = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "image_size": 896,
    "patch_size": 14,
    "vision_use_head": False,
}
SMALL_ENCODER = {"use_clipped_linears": True}
LARGE_ENCODER = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "head_dim": 72,
    "standardize": True,
}
LARGE_GEMMA4 = {"attention_k_eq_v": True, "use_bidirectional_attention": "vision", "sliding_window": 1024}


def sizes(hidden, layers, heads, kv_heads):
    return {
        "hidden_size": hidden,
        "intermediate_size": 4 * hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


def gemma3(**text):
    text |= {"sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    return hf.Gemma3Config(text_config=text, vision_config=dict(SIGLIP))


def gemma4(config_class, vision, **text):
    return config_class(text_config=text | {"final_logit_softcapping": 30.0}, vision_config=dict(vision))


# Each function returns a new config.
GEMMAS = {
    "gemma-3-4b": lambda: gemma3(**sizes(2560, 34, 8, 4)),
    "gemma-3-12b": lambda: gemma3(**sizes(3840, 48, 16, 8)),
    "gemma-3-27b": lambda: gemma3(**sizes(5376, 62, 32, 16), head_dim=128, query_pre_attn_scalar=168),
    "gemma-4-E2B": lambda: gemma4(
        hf.Gemma4Config,
        SMALL_ENCODER,
        **sizes(1536, 35, 8, 1),
        layer_types=(["sliding_attention"] * 4 + ["full_attention"]) * 7,
        num_kv_shared_layers=20,
        use_double_wide_mlp=True,
    ),
    "gemma-4-E4B": lambda: gemma4(
        hf.Gemma4Config, SMALL_ENCODER, **sizes(2560, 42, 8, 2), num_kv_shared_layers=18
    ),
    "gemma-4-12B": lambda: gemma4(
        hf.Gemma4UnifiedConfig, {}, **sizes(3840, 48, 16, 8), **LARGE_GEMMA4, num_global_key_value_heads=1
    ),
    "gemma-4-31B": lambda: gemma4(
        hf.Gemma4Config,
        LARGE_ENCODER,
        **sizes(5376, 60, 32, 16),
        **LARGE_GEMMA4,
        num_global_key_value_heads=4,
        hidden_size_per_layer_input=0,
    ),
}
