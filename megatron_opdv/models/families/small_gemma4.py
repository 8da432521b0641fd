"""The configs and processors of small Gemma 4 models, made with no download."""

from typing import Any

import transformers

from megatron_opdv.data.gemma_sizing import TOKEN_BUDGETS
from megatron_opdv.models.families import gemma, small_models
from megatron_opdv.models.families.small_models import Size

MARKS = {
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "image_token": "<|image|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
    "audio_token": "<|audio|>",
    "video_token": "<|video|>",
}


def with_encoder(size: Size, tokenizer: Any, end_token: str) -> tuple[Any, Any]:
    """Return the config and processor of a small model with the special parts of E2B, E4B and 31B at once.

    Those include per-layer embeddings, shared keys and values, double-wide MLPs, and clipped linear
    layers.
    """
    config = transformers.Gemma4Config(
        text_config={
            **_text_config(size, tokenizer),
            "vocab_size_per_layer_input": size.vocab,
            "hidden_size_per_layer_input": size.head_dim // 2,
            "num_kv_shared_layers": size.layers // 2,
            "use_double_wide_mlp": True,
        },
        vision_config={
            "hidden_size": size.vision_hidden,
            "intermediate_size": size.vision_ffn,
            "num_hidden_layers": size.vision_layers,
            "num_attention_heads": size.vision_heads,
            "num_key_value_heads": size.vision_heads,
            "head_dim": size.vision_hidden // size.vision_heads,
            "patch_size": size.patch,
            "pooling_kernel_size": size.pooling,
            "position_embedding_size": _budget(size) * size.pooling,
            "default_output_length": _budget(size),
            "use_clipped_linears": True,
            "standardize": True,
        },
        audio_config={
            "hidden_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "subsampling_conv_channels": [8, 4],
            "output_proj_dims": 16,
        },
        **_token_ids(tokenizer),
    )
    processor = transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(**_image_settings(size)),
        tokenizer,
        transformers.Gemma4VideoProcessor(),
        chat_template=small_models.chat_template(tokenizer.image_token, end_token),
    )
    return config, processor


def unified(size: Size, tokenizer: Any, end_token: str) -> tuple[Any, Any]:
    """Return the config and processor of a small model like the 12B, which has no vision transformer."""
    config = transformers.Gemma4UnifiedConfig(
        text_config=_text_config(size, tokenizer),
        vision_config={
            "patch_size": size.patch,
            "pooling_kernel_size": size.pooling,
            "mm_embed_dim": size.vision_hidden,
            "output_proj_dims": size.vision_hidden,
            "mm_posemb_size": _budget(size),
            "num_soft_tokens": _budget(size),
        },
        audio_config={"audio_embed_dim": 16},
        **_token_ids(tokenizer),
    )
    processor = transformers.Gemma4UnifiedProcessor(
        transformers.Gemma4UnifiedAudioFeatureExtractor(),
        transformers.Gemma4UnifiedImageProcessor(**_image_settings(size)),
        tokenizer,
        transformers.Gemma4UnifiedVideoProcessor(),
        chat_template=small_models.chat_template(tokenizer.image_token, end_token),
    )
    return config, processor


def _text_config(size: Size, tokenizer: Any) -> dict[str, Any]:
    """Return the fields of the text config that both kinds of small Gemma 4 model share."""
    return {
        **gemma.small_text_config(size, tokenizer),
        "global_head_dim": 2 * size.head_dim,
        "attention_k_eq_v": True,
        "use_bidirectional_attention": "vision",
        "final_logit_softcapping": 3.0,  # low enough to change a random model's logits
    }


def _budget(size: Size) -> int:
    """Return the most visual tokens that an image may take: one of the processor's TOKEN_BUDGETS.

    It is the largest of them that fits within `size.max_pixels`, or else the smallest.
    """
    most_tokens = size.max_pixels // (size.patch * size.pooling) ** 2
    return max((budget for budget in TOKEN_BUDGETS if budget <= most_tokens), default=TOKEN_BUDGETS[0])


def _image_settings(size: Size) -> dict[str, int]:
    return {"patch_size": size.patch, "pooling_kernel_size": size.pooling, "max_soft_tokens": _budget(size)}


def _token_ids(tokenizer: Any) -> dict[str, int]:
    """Return the config's ids of the placeholders."""
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in MARKS.items()}
    ids["eoa_token_index"] = ids.pop("eoa_token_id")
    return ids
