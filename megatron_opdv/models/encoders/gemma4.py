"""Gemma 4's encoders and its projector. They drop the padding that the processor gives an image.

The "unified" model is the 12B, which has no vision transformer. `pixels` holds a prompt's image tensors.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from megatron_opdv.distributed.context import NO_CONTEXT_PARALLEL, ContextParallel
from megatron_opdv.models.encoders.base import Encoder
from megatron_opdv.models.kernels.pointwise import unweighted_rms_norm


def count_patches(pixels: dict[str, Tensor]) -> list[int]:
    """Return the patches of each of a prompt's images. Padding comes after them, with negative positions."""
    is_real = pixels["image_position_ids"][..., 0] >= 0
    return is_real.sum(1).tolist()


def _images(pixels: dict[str, Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each image's patches, [patches, values], and their columns and rows, [patches, 2]."""
    for index, count in enumerate(count_patches(pixels)):
        yield pixels["pixel_values"][index, :count], pixels["image_position_ids"][index, :count]


def encode_prompt(model: Any, pixels: dict[str, Tensor]) -> Tensor:
    """Run transformers' vision model on each image alone, which needs no mask: [visual tokens, width]."""
    tokens = []
    for patches, positions in _images(pixels):
        tokens.append(model(patches[None], positions[None]).last_hidden_state)
    return torch.cat(tokens)


class PatchEmbedder(Encoder):
    """All that the unified model has of an encoder: each large patch becomes a token, and sees no other.

    Every rank holds it whole. Its modules have the names that transformers gives them.
    """

    def __init__(self, vision: Any, dtype: torch.dtype) -> None:
        super().__init__()
        patch_values = 3 * vision.model_patch_size**2
        width = vision.mm_embed_dim
        self.patch_ln1 = nn.LayerNorm(patch_values, dtype=dtype)
        self.patch_dense = nn.Linear(patch_values, width, dtype=dtype)
        self.patch_ln2 = nn.LayerNorm(width, dtype=dtype)
        self.pos_embedding = nn.Parameter(torch.empty(vision.mm_posemb_size, 2, width, dtype=dtype))
        self.pos_norm = nn.LayerNorm(width, dtype=dtype)

    def forward(
        self, pixels: list[dict[str, Tensor]], context: ContextParallel = NO_CONTEXT_PARALLEL
    ) -> Tensor:
        """Return [1, this rank's visual tokens, width]."""
        table = self.pos_embedding
        all_patches = []
        all_positions = []
        for prompt in pixels:
            for patches, positions in _images(prompt):
                all_patches.append(patches.to(table, non_blocking=True))
                all_positions.append(positions.to(table.device, non_blocking=True))
        columns, rows = torch.cat(all_positions).unbind(1)

        hidden = self.patch_ln2(self.patch_dense(self.patch_ln1(torch.cat(all_patches))))
        position_embeddings = table[:, 0].index_select(0, columns) + table[:, 1].index_select(0, rows)
        return context.shard(self.pos_norm(hidden + position_embeddings))[None]

    def set_recomputed_layers(self, count: int) -> None:
        """Do nothing, as it has no layers."""


class Projector(nn.Module):
    """An RMSNorm with no weight, then a linear layer."""

    def __init__(self, width: int, hidden_size: int, eps: float, dtype: torch.dtype) -> None:
        super().__init__()
        self._eps = eps
        self.linear = nn.Linear(width, hidden_size, bias=False, dtype=dtype)

    def forward(self, encoded: Tensor) -> Tensor:
        """From [1, visual tokens, width] to [1, visual tokens, hidden]."""
        return self.linear(unweighted_rms_norm(encoded[0], eps=self._eps))[None]
