"""The dtype of a model's parameters and activations."""

import torch

from megatron_opdv.config.layout import Layout

FLOAT32_BYTES = 4


def params_dtype(layout: Layout) -> torch.dtype:
    """Return bfloat16 under --bf16, and float32 otherwise."""
    return torch.bfloat16 if layout.bf16 else torch.float32


def element_bytes(layout: Layout) -> int:
    """Return the bytes of one parameter or activation: 2 under --bf16, and 4 otherwise."""
    return params_dtype(layout).itemsize
