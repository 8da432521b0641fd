"""Gemma 3's encoder: SigLIP over one square for each image, then a mean over neighbouring patches."""

import torch
from torch import Tensor

from megatron_opdv.distributed.context import NO_CONTEXT_PARALLEL, ContextParallel
from megatron_opdv.models.encoders.smolvlm import SmolVlmEncoder


class Gemma3Encoder(SmolVlmEncoder):
    """Takes each image as one tile, and averages the patches that SmolVLM lays side by side."""

    def forward(
        self, pixels: list[dict[str, Tensor]], context: ContextParallel = NO_CONTEXT_PARALLEL
    ) -> Tensor:
        """Return [1, this rank's visual tokens, width]. Context ranks each take whole images."""
        table = self.position_embedding.weight
        position_ids = torch.arange(len(table), device=table.device)
        as_tiles = []
        for prompt in pixels:
            as_tiles.append({"pixel_values": prompt["pixel_values"][None], "position_ids": position_ids})
        side_by_side = super().forward(as_tiles, context)
        return side_by_side.unflatten(2, (-1, table.shape[1])).mean(2)
