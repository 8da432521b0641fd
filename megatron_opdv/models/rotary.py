"""RoPE's cosines and sines, made once for a pass through all the layers."""

from typing import Any

import torch
from torch import Tensor, nn


def frequencies(theta: float, size: int) -> Tensor:
    """Radians per position for each pair of `size` rotated channels."""
    return 1.0 / theta ** (torch.arange(0, size, 2, dtype=torch.float32) / size)


def rotation_by(angles: Tensor) -> Tensor:
    """From angles, [tokens, pairs], to their cosines and sines, [tokens, 2, pairs]."""
    return torch.stack([angles.cos(), angles.sin()], dim=1)


class TextRotary(nn.Module):
    """The language model's RoPE. In M-RoPE each frequency follows one of three axes: time, row or column."""

    rates: Tensor
    axes: Tensor

    def __init__(self, text_config: Any) -> None:
        super().__init__()
        rope = text_config.rope_parameters
        size = int(text_config.head_dim * rope.get("partial_rotary_factor", 1.0))
        sections = rope.get("mrope_section", (0, 0, 0))
        axes = [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(size // 2)]
        self.register_buffer("rates", frequencies(rope["rope_theta"], size), persistent=False)
        self.register_buffer("axes", torch.tensor(axes), persistent=False)

    def forward(self, positions: Tensor) -> Tensor:
        """From positions, [3, tokens], to cosines and sines, [tokens, 2, pairs]."""
        return rotation_by(positions.T.index_select(1, self.axes) * self.rates)
