"""Random Hugging Face models of each family, with a processor and a byte tokenizer, made with no download."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers


@dataclass(frozen=True)
class Size:
    vocab: int = 330  # divides by no tensor-parallel size above 3, so that padding is tested
    hidden: int = 48
    ffn: int = 80
    layers: int = 4
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 16
    recurrent_key_heads: int = 2
    recurrent_head_dim: int = 32  # at 8, transformers in float32 strays 3e-4 from itself in float64
    experts: int = 6
    chosen_experts: int = 2
    expert_ffn: int = 16
    shared_ffn: int = 32  # of qwen3_5_moe
    dense_layers: tuple[int, ...] = (2,)  # of qwen3_vl_moe
    vision_hidden: int = 32
    vision_ffn: int = 48
    vision_layers: int = 3
    vision_heads: int = 2
    deepstack: tuple[int, ...] = (0, 1)
    patch: int = 4
    tile: int = 32  # SmolVLM's, in pixels
    max_pixels: int = 64 * 64


# Wider and deeper, and its images take other numbers of tokens.
TEACHER_SIZE = Size(
    hidden=72, ffn=96, layers=5, vision_hidden=48, deepstack=(1,), patch=8, max_pixels=96 * 96
)

_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for item in message.content %}"
    "{% if item.type == 'text' %}{{ item.text }}{% else %}IMAGE{% endif %}{% endfor %}{% endif %}END\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\nTHINK{% endif %}"
)
_THINK = (
    "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% else %}<think>{% endif %}"
)
_QWEN_TOKENS = {
    "vision_start": "<|vision_start|>",
    "vision_end": "<|vision_end|>",
    "image": "<|image_pad|>",
    "video": "<|video_pad|>",
}


def write_random_model(
    folder: Path,
    family: str,
    tied: bool = False,
    seed: int = 0,
    size: Size | None = None,
    dtype: torch.dtype = torch.float32,
) -> Path:
    size = size or Size()
    config, processor = _smolvlm(size) if family == "smolvlm" else _qwen(family, size)
    config.tie_word_embeddings = config.text_config.tie_word_embeddings = tied
    hf.logging.disable_progress_bar()
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = hf.AutoModelForImageTextToText.from_config(config)
        # Default norms and biases are constants, which would hide a tensor loaded in the wrong place.
        for name, weight in model.named_parameters():
            if name.endswith(("A_log", "dt_bias")):
                weight.uniform_(-4.0, -1.5)  # a slow decay, so that a response still feels the image
            elif weight.dim() == 1:
                weight.add_(torch.randn_like(weight), alpha=0.1)
            else:
                weight.normal_(std=(weight.shape[2] if ".experts." in name else weight[0].numel()) ** -0.5)
    model.generation_config = hf.GenerationConfig(eos_token_id=processor.tokenizer.eos_token_id)
    model.to(dtype).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def _tokenizer(end: str, special: list[str]) -> Any:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", end, *special])
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=end, pad_token="<|endoftext|>")


def _text_config(size: Size) -> dict[str, Any]:
    return {
        "vocab_size": size.vocab,
        "hidden_size": size.hidden,
        "intermediate_size": size.ffn,
        "num_hidden_layers": size.layers,
        "num_attention_heads": size.heads,
        "num_key_value_heads": size.kv_heads,
        "head_dim": size.head_dim,
        "max_position_embeddings": 65536,
    }


def _smolvlm(size: Size) -> tuple[Any, Any]:
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    end = "<end_of_utterance>"
    tokenizer = _tokenizer(end, ["<fake_token_around_image>", "<image>", "<global-img>", *tiles])
    config = hf.Idefics3Config(
        text_config={"model_type": "llama", "pad_token_id": tokenizer.pad_token_id, **_text_config(size)},
        vision_config={
            "hidden_size": size.vision_hidden,
            "intermediate_size": size.vision_ffn,
            "num_hidden_layers": size.vision_layers,
            "num_attention_heads": size.vision_heads,
            "image_size": size.tile,
            "patch_size": size.patch,
        },
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    images = hf.Idefics3ImageProcessor(
        size={"longest_edge": int(size.max_pixels**0.5)}, max_image_size={"longest_edge": size.tile}
    )
    template = _TEMPLATE.replace("IMAGE", "<image>").replace("END", end).replace("THINK", "")
    length = (size.tile // size.patch // 2) ** 2
    return config, hf.Idefics3Processor(images, tokenizer, image_seq_len=length, chat_template=template)


def _qwen(family: str, size: Size) -> tuple[Any, Any]:
    recurrent, sparse = family.startswith("qwen3_5"), family.endswith("_moe")
    tokenizer = _tokenizer("<|im_end|>", list(_QWEN_TOKENS.values()))
    rotary = 0.5 if recurrent else 1.0
    pairs = int(size.head_dim * rotary) // 2
    side = pairs * 5 // 16
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
    text = _text_config(size) | {"rope_parameters": rope | {"mrope_section": [pairs - 2 * side, side, side]}}
    vision = {
        "depth": size.vision_layers,
        "hidden_size": size.vision_hidden,
        "intermediate_size": size.vision_ffn,
        "num_heads": size.vision_heads,
        "patch_size": size.patch,
        "out_hidden_size": size.hidden,
        "num_position_embeddings": 36,
        "deepstack_visual_indexes": [] if recurrent else list(size.deepstack),
    }
    if recurrent:
        text["rope_parameters"]["partial_rotary_factor"] = rotary
        text |= {
            "linear_num_key_heads": size.recurrent_key_heads,
            "linear_num_value_heads": 2 * size.recurrent_key_heads,
            "linear_key_head_dim": size.recurrent_head_dim,
            "linear_value_head_dim": size.recurrent_head_dim,
        }
    if sparse:
        text |= {
            "num_experts": size.experts,
            "num_experts_per_tok": size.chosen_experts,
            "moe_intermediate_size": size.expert_ffn,
        }
        if recurrent:
            del text["intermediate_size"]
            text["shared_expert_intermediate_size"] = size.shared_ffn
        else:
            text["mlp_only_layers"] = list(size.dense_layers)
            text["norm_topk_prob"] = True  # vLLM needs it; transformers always normalises
    ids = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(token) for name, token in _QWEN_TOKENS.items()}
    config = hf.AutoConfig.for_model(family, text_config=text, vision_config=vision, **ids)
    patches = {"patch_size": size.patch, "merge_size": 2, "temporal_patch_size": 2}
    area = {"shortest_edge": (4 * size.patch) ** 2, "longest_edge": size.max_pixels}
    image, think = "<|vision_start|><|image_pad|><|vision_end|>", _THINK if recurrent else ""
    template = _TEMPLATE.replace("IMAGE", image).replace("END", "<|im_end|>").replace("THINK", think)
    images, videos = hf.Qwen2VLImageProcessor(size=area, **patches), hf.Qwen3VLVideoProcessor(**patches)
    return config, hf.Qwen3VLProcessor(images, tokenizer, videos, chat_template=template)
