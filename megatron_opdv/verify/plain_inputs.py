"""Gives our prompts to transformers' own model, which is the sampler's oracle and its speed baseline."""

from typing import Any

import torch
from transformers import AutoModelForImageTextToText
from transformers.utils import logging

from megatron_opdv.models.hub import HfModel
from megatron_opdv.rollout.hf_decoding import model_inputs

__all__ = ["load_plain_model", "model_inputs"]


def load_plain_model(source: HfModel, device: torch.device | str = "cpu", bf16: bool = False) -> Any:
    """Load transformers' own model for inference, in bfloat16 or else in float32."""
    logging.disable_progress_bar()
    dtype = torch.bfloat16 if bf16 else torch.float32
    model = AutoModelForImageTextToText.from_pretrained(source.folder, dtype=dtype)
    return model.to(device).eval().requires_grad_(False)
