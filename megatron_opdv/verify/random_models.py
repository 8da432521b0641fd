"""Random Hugging Face models of each family, with a processor and a byte tokenizer, made with no download."""

from pathlib import Path

import torch
import transformers
from torch import nn

from megatron_opdv.models.families.registry import family_class
from megatron_opdv.models.families.small_models import Size

# Wider and deeper than the default, and its images take other numbers of tokens.
TEACHER_SIZE = Size(
    hidden=72,
    ffn=96,
    layers=5,
    vision_hidden=48,
    deepstack=(1,),
    patch=8,
    max_pixels=96 * 96,
)


def write_random_model(
    folder: Path,
    family: str,
    tied: bool = False,
    seed: int = 0,
    size: Size | None = None,
    dtype: torch.dtype = torch.float32,
) -> Path:
    """Save a model with random weights, and its processor, as transformers would.

    Args:
        folder: Where to save them.
        family: A `model_type` in the registry of families.
        tied: Whether the head shares the embedding's weight.
        seed: Decides the weights. The global random state stays as it was.
        size: The model's sizes; by default those of the tests.
        dtype: The dtype of the saved weights.

    Returns:
        `folder`.
    """
    config, processor = family_class(family).small_model(size or Size())
    config.tie_word_embeddings = tied
    config.text_config.tie_word_embeddings = tied
    transformers.logging.disable_progress_bar()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = transformers.AutoModelForImageTextToText.from_config(config)
        _randomise(model)
    model.generation_config = transformers.GenerationConfig(eos_token_id=processor.tokenizer.eos_token_id)
    model.to(dtype).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


@torch.no_grad()
def _randomise(model: nn.Module) -> None:
    """Draw every stored tensor. Default norms and biases are constants, which would hide a misplaced one.

    Matrices get a standard deviation of 1 / sqrt(fan-in), and vectors and stored buffers get noise added.
    `A_log` and `dt_bias` are Gated DeltaNet's decay parameters.
    """
    for name, weight in model.named_parameters():
        if name.endswith(("A_log", "dt_bias")):
            weight.uniform_(-4.0, -1.5)  # a slow decay, so that a response still feels the image
        elif weight.dim() == 1:
            weight.add_(torch.randn_like(weight), alpha=0.1)
        else:
            fan_in = weight.shape[2] if ".experts." in name else weight[0].numel()
            weight.normal_(std=fan_in**-0.5)

    for module in model.modules():
        # Gemma 4 does not scale its scores, so its norms must. Else attention is nearly a hard choice.
        if hasattr(module, "q_norm") and module.scaling == 1:
            for name, weight in module.named_parameters():
                if "_norm" in name:
                    weight.mul_(len(weight) ** -0.25)

    stored = model.state_dict()
    for name, buffer in model.named_buffers():
        if name not in stored:
            continue
        if name.endswith(("_min", "_max")):  # the infinite bounds to which a linear layer clips
            buffer.clamp_(-2.5, 2.5)
        buffer.add_(torch.randn_like(buffer), alpha=0.1)
