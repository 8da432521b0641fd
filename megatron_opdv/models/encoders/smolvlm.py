"""SmolVLM's encoder: SigLIP over square tiles, then a pixel shuffle."""

from typing import Any

import torch
from torch import Tensor, nn

from megatron_opdv.config.layout import Layout
from megatron_opdv.distributed.context import NO_CONTEXT_PARALLEL, ContextParallel
from megatron_opdv.models.encoders.base import MegatronEncoder, build_encoder_block, encoder_config
from megatron_opdv.models.kernels.segments import Segments


class SmolVlmEncoder(MegatronEncoder):
    """Encodes each tile alone.

    Args:
        vision: The Hugging Face vision config.
        shuffle: The side, in patches, of the square that becomes one visual token.
        layout: The run's layout.
    """

    def __init__(self, vision: Any, shuffle: int, layout: Layout) -> None:
        super().__init__()
        config = encoder_config(layout, vision, vision.layer_norm_eps)
        self._patch_size = vision.patch_size
        self._shuffle = shuffle
        patch_values = vision.num_channels * vision.patch_size**2
        side = vision.image_size // vision.patch_size
        self.patch_embedding = nn.Linear(patch_values, vision.hidden_size, dtype=config.params_dtype)
        self.position_embedding = nn.Embedding(side**2, vision.hidden_size, dtype=config.params_dtype)
        self.block = build_encoder_block(config, layout, final_norm=True)

    def forward(
        self, pixels: list[dict[str, Tensor]], context: ContextParallel = NO_CONTEXT_PARALLEL
    ) -> Tensor:
        """From each prompt's tiles to [1, this rank's visual tokens, merged width]."""
        weight = self.patch_embedding.weight
        tiles = torch.cat([prompt["pixel_values"][0].to(weight, non_blocking=True) for prompt in pixels])
        tiles = context.shard(tiles)  # whole ones, as a tile attends to no other
        num_tiles = len(tiles)
        side = tiles.shape[-1] // self._patch_size

        position_ids = pixels[0]["position_ids"].to(tiles.device, non_blocking=True)  # tiles have one size
        hidden = self.patch_embedding(self._cut_into_patches(tiles, side))
        hidden = hidden + self.position_embedding(position_ids)
        segments = Segments([side**2] * num_tiles, responses=[], device=tiles.device)
        hidden = self.block(
            hidden.view(num_tiles * side**2, 1, -1), attention_mask=None, packed_seq_params=segments
        )

        # The pixel shuffle: each square of patches becomes one token, with their channels side by side.
        merged_side = side // self._shuffle
        squares = hidden.view(num_tiles, merged_side, self._shuffle, merged_side, -1).transpose(2, 3)
        return squares.reshape(1, num_tiles * merged_side**2, -1)

    def _cut_into_patches(self, tiles: Tensor, side: int) -> Tensor:
        """From [tiles, channels, height, width] to [tiles, side * side patches, the values of a patch]."""
        grid = tiles.view(len(tiles), -1, side, self._patch_size, side, self._patch_size)
        by_patch = grid.permute(0, 2, 4, 1, 3, 5)
        return by_patch.reshape(len(tiles), side**2, -1)
