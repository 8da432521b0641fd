"""The parts from which each family makes the config and processor of a small model, with no download."""

from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Size:
    """The sizes of a random model. A family takes those that it has a use for."""

    # The language model.
    vocab: int = 330  # divides by no tensor-parallel size above 3, so that padding is tested
    hidden: int = 48
    ffn: int = 80  # the MLP's width
    layers: int = 4
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 16
    window: int = 11  # of a sliding layer: shorter than an image, and than the tests' long responses
    recurrent_key_heads: int = 2  # there are twice as many value heads
    recurrent_head_dim: int = 32  # at 8, transformers in float32 strays 3e-4 from itself in float64

    # Its experts.
    experts: int = 6
    chosen_experts: int = 2  # by each token
    expert_ffn: int = 16
    shared_ffn: int = 32  # the width of the shared expert, in a family that has one
    dense_layers: tuple[int, ...] = (2,)  # those without experts, in a family that allows some

    # The encoder and the image processor.
    vision_hidden: int = 32
    vision_ffn: int = 48
    vision_layers: int = 3
    vision_heads: int = 2
    deepstack: tuple[int, ...] = (0, 1)  # the encoder layers whose outputs DeepStack takes
    patch: int = 4  # a patch's side, in pixels
    pooling: int = 2  # the side, in patches, of a visual token, in a family that averages them
    tile: int = 32  # a tile's side in pixels, in a family whose encoder takes squares of one size
    max_pixels: int = 64 * 64


# A tenth of a 4B model's width. Head, layers and encoder keep their shares of its parameters and of its work.
BENCH_SIZE = Size(
    vocab=2560,
    hidden=256,
    ffn=976,
    layers=6,
    heads=6,
    kv_heads=2,
    head_dim=64,
    vision_hidden=64,
    vision_ffn=256,
    vision_layers=2,
    vision_heads=1,
    deepstack=(0,),
    max_pixels=2**20,
)


class BenchShape(NamedTuple):
    """A family's random model for `opdv bench`, with the images that give it the paper's prompt lengths."""

    size: Size
    image: tuple[int, int]  # width and height; makes a student's prompt of about 3,366 tokens
    crop: tuple[int, int]  # makes a teacher's prompt of about 289 tokens
    teacher_max_pixels: int | None = None  # for a processor that would enlarge the crop


_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for item in message.content %}"
    "{% if item.type == 'text' %}{{ item.text }}{% else %}IMAGE{% endif %}{% endfor %}{% endif %}END\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\nOPENING{% endif %}"
)


def chat_template(image: str, end_token: str, opening: str = "") -> str:
    """Return a ChatML template.

    Args:
        image: The text that stands for an image.
        end_token: The token that ends a turn.
        opening: Template text with which the assistant's turn starts.
    """
    template = _CHAT_TEMPLATE.replace("IMAGE", image)
    template = template.replace("END", end_token)
    return template.replace("OPENING", opening)


def byte_tokenizer(end_token: str, special_tokens: list[str], **options: Any) -> Any:
    """Return a tokenizer with a token for each byte, then padding, a turn's start, and the given tokens.

    Args:
        end_token: The token that ends a turn.
        special_tokens: The family's further tokens, such as its image placeholders.
        **options: Further arguments of transformers' tokenizer.
    """
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {letter: index for index, letter in enumerate(alphabet)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", end_token, *special_tokens])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=end_token, pad_token="<|endoftext|>", **options
    )


def siglip_config(size: Size) -> dict[str, Any]:
    """Return the config fields of a SigLIP vision encoder of this size."""
    return {
        "hidden_size": size.vision_hidden,
        "intermediate_size": size.vision_ffn,
        "num_hidden_layers": size.vision_layers,
        "num_attention_heads": size.vision_heads,
        "image_size": size.tile,
        "patch_size": size.patch,
    }


def text_config(size: Size) -> dict[str, Any]:
    """Return the fields that every Hugging Face text config has, for a model of this size."""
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
