"""The encoder and projector of Qwen2.5-VL. In most of its layers a patch attends only within its window.

A "row" of patches is all the images' patches as one long sequence, and a "segment" is a part of it that
attends only to itself. `context` is the context-parallel ranks, which each take an equal shard of it.
"""

from dataclasses import replace
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from megatron_opdv.config.layout import Layout
from megatron_opdv.distributed.context import NO_CONTEXT_PARALLEL, ContextParallel
from megatron_opdv.models.encoders.base import MegatronEncoder, encoder_attention, encoder_config
from megatron_opdv.models.encoders.qwen3_vl import Merger
from megatron_opdv.models.kernels.segments import Segments
from megatron_opdv.models.layers.attention import Attention
from megatron_opdv.models.layers.block import build_block
from megatron_opdv.models.layers.classes import LayerClasses
from megatron_opdv.models.layers.rotary import Rope, cos_and_sin

_EPS = 1e-6  # of every vision norm; the config does not state it


class _Images(Segments):
    """A segment for each image, in a row whose patches lie window by window.

    Args:
        images: The patches of each image.
        windows: The patches of each window, through all the images.
        device: Where kernels will read the offsets.
        context: The context-parallel ranks that share the row.

    Attributes:
        windows: The same row, with a segment for each window.
    """

    def __init__(
        self, images: list[int], windows: list[int], device: torch.device, context: ContextParallel
    ) -> None:
        super().__init__(images, [], device, context)
        self.windows = Segments(windows, [], device, context)


class _WindowAttention(Attention):
    """The attention of a layer in which a patch sees its window, and not its whole image."""

    def forward(self, hidden: Tensor, **options: Any) -> tuple[Tensor, Tensor | None]:
        """As `Attention.forward`, whose `packed_seq_params` must be `_Images`."""
        options["packed_seq_params"] = options["packed_seq_params"].windows
        return super().forward(hidden, **options)


class Qwen25VlEncoder(MegatronEncoder):
    """Encodes each image alone, with a two-dimensional RoPE, RMSNorm and a gated MLP.

    The layers get the visual tokens window by window, so that each window is one segment and no mask is
    built. The output has them in the image's raster order again.

    Args:
        vision: The Hugging Face vision config.
        layout: The run's layout.
    """

    rope_frequencies: Tensor  # [pairs of one axis]

    def __init__(self, vision: Any, layout: Layout) -> None:
        super().__init__()
        config = _megatron_config(vision, layout)
        self._merge_size = vision.spatial_merge_size
        self._patches_per_token = vision.spatial_merge_size**2
        self._window_side = vision.window_size // vision.patch_size // vision.spatial_merge_size  # in tokens
        patch_values = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
        self.patch_embedding = nn.Linear(
            patch_values, vision.hidden_size, bias=False, dtype=config.params_dtype
        )

        classes = LayerClasses.of(layout)
        attention_specs = []
        for layer in range(config.num_layers):
            spec = encoder_attention(config).module_spec(classes)
            if layer not in vision.fullatt_block_indexes:
                spec = replace(spec, module=_WindowAttention)
            attention_specs.append(spec)
        self.block = build_block(config, classes, attention_specs, final_norm=False)
        rope = Rope(vision.rope_parameters["rope_theta"], size=config.kv_channels // 2)
        self.register_buffer("rope_frequencies", rope.frequencies(), persistent=False)

    def forward(
        self, pixels: list[dict[str, Tensor]], context: ContextParallel = NO_CONTEXT_PARALLEL
    ) -> Tensor:
        """Encode the prompts' images: [1, this rank's visual tokens, their patches side by side]."""
        order = self._window_order(pixels)
        patches = self._local_patches(pixels, "pixel_values", order, context)
        hidden = self.patch_embedding(patches.to(self.patch_embedding.weight.dtype))
        del patches
        rows_and_columns = self._local_patches(pixels, "position_ids", order, context)
        angles = (rows_and_columns[..., None] * self.rope_frequencies).flatten(1)

        output = self.block(
            hidden[:, None],
            None,
            rotary_pos_emb=cos_and_sin(angles),
            packed_seq_params=self._segments(pixels, len(hidden) * context.size, context),
        )
        tokens = context.all_gather(output.view(len(output) // self._patches_per_token, -1))
        return context.shard(tokens.index_select(0, order.argsort()))[None]

    def _window_order(self, pixels: list[dict[str, Tensor]]) -> Tensor:
        """Return the indices of all the prompts' visual tokens, window by window, on the device."""
        device = self.patch_embedding.weight.device
        orders = []
        first_token = 0
        for prompt in pixels:
            order = prompt["window_order"].to(device, non_blocking=True)
            orders.append(order + first_token)
            first_token += len(order)
        return torch.cat(orders)

    def _local_patches(
        self, pixels: list[dict[str, Tensor]], name: str, order: Tensor, context: ContextParallel
    ) -> Tensor:
        """Join the prompts' tensors `name`, each [patches, width], in `order`. Return this rank's shard."""
        parts = [prompt[name].to(order.device, non_blocking=True) for prompt in pixels]
        joined = torch.cat(parts) if len(parts) > 1 else parts[0]
        by_token = joined.unflatten(0, (-1, self._patches_per_token))
        return context.shard(by_token.index_select(0, order)).flatten(0, 1)

    def _segments(
        self, pixels: list[dict[str, Tensor]], row_length: int, context: ContextParallel
    ) -> _Images:
        """Return the images and windows of a row of `row_length` patches, which may end in padding."""
        images = []
        windows = []
        for prompt in pixels:
            for _frames, patch_rows, patch_columns in prompt["image_grid_thw"].tolist():
                images.append(patch_rows * patch_columns)
                windows += self._window_lengths(patch_rows, patch_columns)
        padding = row_length - sum(images)
        if padding:  # it attends to itself
            images.append(padding)
            windows.append(padding)
        return _Images(images, windows, self.patch_embedding.weight.device, context)

    def _window_lengths(self, patch_rows: int, patch_columns: int) -> list[int]:
        """Return the patches in each window of an image, row by row. Those at its edges may be smaller."""
        side = self._window_side * self._merge_size  # in patches
        lengths = []
        for top in range(0, patch_rows, side):
            height = min(side, patch_rows - top)
            for left in range(0, patch_columns, side):
                lengths.append(height * min(side, patch_columns - left))
        return lengths


class Qwen25VlProjector(Merger):
    """The merger of the encoder's one level.

    Args:
        vision: The Hugging Face vision config.
        layout: The run's layout.
    """

    def __init__(self, vision: Any, layout: Layout) -> None:
        merged_width = vision.hidden_size * vision.spatial_merge_size**2
        super().__init__(
            _megatron_config(vision, layout), vision.hidden_size, merged_width, vision.out_hidden_size
        )

    def forward(self, tokens: Tensor) -> Tensor:
        """From [1, visual tokens, merged width] to [1, visual tokens, hidden]."""
        return super().forward(tokens[0])[None]


def _megatron_config(vision: Any, layout: Layout) -> TransformerConfig:
    """Return Megatron's config of the encoder, given its Hugging Face config."""
    return encoder_config(layout, vision, _EPS, normalization="RMSNorm", gated_linear_unit=True)
