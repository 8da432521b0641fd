"""SmolVLM: a SigLIP encoder over square tiles, a pixel shuffle, one linear projector, and a Llama."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from megatron_opdv.config.layout import Layout
from megatron_opdv.distributed.context import NO_CONTEXT_PARALLEL, ContextParallel
from megatron_opdv.models.families.base import Family
from megatron_opdv.models.kernels.segments import Segments
from megatron_opdv.models.layers import LayerClasses, attention_spec, build_block, vision_config
from megatron_opdv.models.weight_map import Part, Rule, norm, whole


class Encoder(nn.Module):
    def __init__(self, hf_config: Any, layout: Layout) -> None:
        super().__init__()
        vision, parts = hf_config.vision_config, LayerClasses.of(layout)
        config = vision_config(layout, vision, vision.layer_norm_eps)
        self.patch = vision.patch_size
        self.shuffle = hf_config.scale_factor
        inputs = vision.num_channels * self.patch**2
        self.patches = nn.Linear(inputs, vision.hidden_size, dtype=config.params_dtype)
        side = vision.image_size // vision.patch_size
        self.places = nn.Embedding(side**2, vision.hidden_size, dtype=config.params_dtype)
        self.block = build_block(config, parts, [attention_spec(parts, causal=False)] * config.num_layers)

    def forward(
        self, pixels: list[dict[str, Tensor]], context: ContextParallel = NO_CONTEXT_PARALLEL
    ) -> Tensor:
        weight = self.patches.weight
        tiles = torch.cat([each["pixel_values"][0].to(weight, non_blocking=True) for each in pixels])
        tiles = context.shard(tiles)  # whole ones, as a tile attends to no other
        count, side = len(tiles), tiles.shape[-1] // self.patch
        patches = tiles.view(count, -1, side, self.patch, side, self.patch).permute(0, 2, 4, 1, 3, 5)
        place_ids = pixels[0]["position_ids"].to(tiles.device, non_blocking=True)  # all tiles have one size
        hidden = self.patches(patches.reshape(count, side**2, -1)) + self.places(place_ids)
        segments = Segments([side**2] * count, [], tiles.device)
        hidden = self.block(hidden.view(count * side**2, 1, -1), None, packed_seq_params=segments)
        merged = side // self.shuffle
        squares = hidden.view(count, merged, self.shuffle, merged, -1).transpose(2, 3)
        return squares.reshape(1, count * merged**2, -1)


class SmolVlm(Family):
    text_prefix = "model.text_model"

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.merged_width = self.vision.hidden_size * config.scale_factor**2

    def encoder(self, layout: Layout) -> nn.Module:
        return Encoder(self.config, layout)

    def projector(self, layout: Layout) -> nn.Module:
        dtype = torch.bfloat16 if layout.bf16 else torch.float32
        return nn.Linear(self.merged_width, self.text.hidden_size, bias=False, dtype=dtype)

    def patches(self, pixels: dict[str, Tensor]) -> list[int]:
        _, tiles, _, side, _ = pixels["pixel_values"].shape
        return [(side // self.vision.patch_size) ** 2] * tiles

    def position_tables(self, pixels: dict[str, Tensor]) -> dict[str, Tensor]:
        """Each patch's position id in a tile. A small tile skips rows and columns, as in transformers."""
        full_side = self.vision.image_size // self.vision.patch_size
        side = pixels["pixel_values"].shape[-1] // self.vision.patch_size
        edges = torch.arange(1 / full_side, 1.0, 1 / full_side)
        cells = torch.bucketize(torch.arange(side) * (1.0 / torch.tensor(side)), edges, right=True)
        return {"position_ids": (cells[:, None] * full_side + cells).flatten()}

    def vision_rules(self) -> Iterator[Rule]:
        root, hidden, patch = "model.vision_model", self.vision.hidden_size, self.vision.patch_size
        patches, places = f"{root}.embeddings.patch_embedding", f"{root}.embeddings.position_embedding"
        channels, side = self.vision.num_channels, self.vision.image_size // patch
        yield whole("encoder.patches.weight", f"{patches}.weight", hidden, channels, patch, patch)
        yield whole("encoder.patches.bias", f"{patches}.bias", hidden)
        yield whole("encoder.places.weight", f"{places}.weight", side**2, hidden)
        for layer in range(self.vision.num_hidden_layers):
            theirs = f"{root}.encoder.layers.{layer}"
            qkv = [Part(f"{theirs}.self_attn.{name}_proj", (hidden, hidden)) for name in "qkv"]
            others = ["layer_norm1", "layer_norm2", "self_attn.out_proj", "mlp.fc1", "mlp.fc2"]
            yield from self.vision_layer_rules(layer, qkv, [f"{theirs}.{name}" for name in others])
        yield from norm("encoder.block.final_layernorm", f"{root}.post_layernorm", hidden, bias=True)
        projector = "model.connector.modality_projection.proj.weight"
        yield whole("projector.weight", projector, self.text.hidden_size, self.merged_width)
