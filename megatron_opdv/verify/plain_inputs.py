"""Gives our prompts to transformers' own model, which is the sampler's oracle and its speed baseline."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForImageTextToText
from transformers.utils import logging

from megatron_opdv.data.types import Prompt
from megatron_opdv.models.hub import HfModel
from megatron_opdv.verify.plain import with_served_masks


def load_plain_model(source: HfModel, device: torch.device | str = "cpu", bf16: bool = False) -> Any:
    """Load transformers' own model for inference, in bfloat16 or else in float32."""
    logging.disable_progress_bar()
    dtype = torch.bfloat16 if bf16 else torch.float32
    model = AutoModelForImageTextToText.from_pretrained(source.folder, dtype=dtype)
    return model.to(device).eval().requires_grad_(False)


def model_inputs(model: Any, prompt: Prompt) -> dict[str, Tensor]:
    """Return a prompt as the keyword arguments of transformers' forward pass, with a batch size of 1."""
    inputs = {"input_ids": prompt.token_ids[None], **prompt.pixels}
    if hasattr(model.model, "rope_deltas"):
        # The model keeps the last prompt's M-RoPE offset, and would apply it to a prompt with no image.
        model.model.rope_deltas = None
    is_visual = inputs["input_ids"] == model.config.image_token_id
    for name in inspect.signature(model.forward).parameters.keys() & {"mm_token_type_ids", "token_type_ids"}:
        inputs[name] = is_visual.long()
    return with_served_masks(model, {name: value.to(model.device) for name, value in inputs.items()})
