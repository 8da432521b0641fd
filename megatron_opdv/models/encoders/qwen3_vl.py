"""The encoder and projector of Qwen3-VL and Qwen3.5, which take an image at its own resolution.

The encoder's "levels" are its last layer's output, then those of the inner layers that DeepStack feeds to
the decoder. `pixels` has each prompt's image tensors, with the position tables that `Family.prepare` adds.
`context` is the context-parallel ranks, which each take an equal shard of the patches.
"""

from typing import Any

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn
from torch.nn import functional

from megatron_opdv.config.layout import Layout
from megatron_opdv.distributed.context import NO_CONTEXT_PARALLEL, ContextParallel
from megatron_opdv.models.encoders.base import MegatronEncoder, build_encoder_block, encoder_config
from megatron_opdv.models.kernels.segments import Segments
from megatron_opdv.models.layers.classes import Norm
from megatron_opdv.models.layers.rotary import Rope, cos_and_sin

_EPS = 1e-6  # of every vision norm; the config does not state it


class Qwen3VlEncoder(MegatronEncoder):
    """Encodes each image alone, with learned positions and a two-dimensional RoPE.

    Args:
        vision: The Hugging Face vision config.
        deepstack_layers: The layers whose outputs become further levels of the result.
        layout: The run's layout.
    """

    rope_frequencies: Tensor  # [pairs of one axis]

    def __init__(self, vision: Any, deepstack_layers: list[int], layout: Layout) -> None:
        super().__init__()
        config = encoder_config(layout, vision, _EPS)
        self._patches_per_token = vision.spatial_merge_size**2
        self._deepstack_layers = set(deepstack_layers)
        patch_values = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
        dtype = config.params_dtype
        self.patch_embedding = nn.Linear(patch_values, vision.hidden_size, dtype=dtype)
        self.position_embedding = nn.Embedding(
            vision.num_position_embeddings, vision.hidden_size, dtype=dtype
        )
        self.block = build_encoder_block(config, layout, final_norm=False)
        rope = Rope(vision.rope_parameters["rope_theta"], size=config.kv_channels // 2)
        self.register_buffer("rope_frequencies", rope.frequencies(), persistent=False)

    def forward(
        self, pixels: list[dict[str, Tensor]], context: ContextParallel = NO_CONTEXT_PARALLEL
    ) -> Tensor:
        """From each prompt's image tensors to [levels, this rank's visual tokens, merged width]."""
        hidden = self._embed(pixels, context)
        rows_and_columns = self._local_patches(pixels, "position_ids", context)
        angles = (rows_and_columns[..., None] * self.rope_frequencies).flatten(1)

        lengths = []  # the patches of each image; attention stays within an image
        for prompt in pixels:
            lengths += prompt["image_grid_thw"].prod(-1).tolist()
        padding = len(hidden) * context.size - sum(lengths)
        if padding:
            lengths.append(padding)  # the context ranks' padding is one more segment

        output = self.block(
            hidden[:, None],
            attention_mask=None,
            rotary_pos_emb=cos_and_sin(angles),
            packed_seq_params=Segments(lengths, responses=[], device=hidden.device, context=context),
            extract_layer_indices=self._deepstack_layers,
        )
        if self._deepstack_layers:
            last_layer, inner_layers = output
            levels = [last_layer, *inner_layers]
        else:
            levels = [output]
        return torch.stack(levels).view(len(levels), len(hidden) // self._patches_per_token, -1)

    def _embed(self, pixels: list[dict[str, Tensor]], context: ContextParallel) -> Tensor:
        """Return the first layer's input for this rank's patches, [patches, hidden]."""
        dtype = self.patch_embedding.weight.dtype
        hidden = self.patch_embedding(self._local_patches(pixels, "pixel_values", context).to(dtype))

        # A patch's position embedding is interpolated from the four nearest entries of the learned grid.
        corners = self._local_patches(pixels, "corners", context)
        corner_weights = self._local_patches(pixels, "corner_weights", context)
        positions = (self.position_embedding(corners) * corner_weights[..., None]).sum(1)
        return hidden + positions.to(hidden.dtype)

    def _local_patches(self, pixels: list[dict[str, Tensor]], name: str, context: ContextParallel) -> Tensor:
        """Join the prompts' tensors `name`, each [patches, ...], on the device. Return this rank's shard."""
        device = self.patch_embedding.weight.device
        parts = [prompt[name].to(device, non_blocking=True) for prompt in pixels]
        joined = torch.cat(parts) if len(parts) > 1 else parts[0]
        return context.shard(joined, unit=self._patches_per_token)


class Merger(nn.Module):
    """A norm and a two-layer MLP, which project one level of visual tokens.

    Args:
        config: The encoder's config.
        norm_width: The width that is normalised: one patch's, or a whole visual token's.
        merged_width: The width of a visual token, which is its patches side by side.
        output_width: The language model's hidden size.
    """

    def __init__(
        self, config: TransformerConfig, norm_width: int, merged_width: int, output_width: int
    ) -> None:
        super().__init__()
        options = {"config": config, "init_method": config.init_method, "bias": True, "skip_bias_add": False}
        self.norm = Norm(config, norm_width, _EPS)
        self.linear_fc1 = ColumnParallelLinear(merged_width, merged_width, **options)
        self.linear_fc2 = RowParallelLinear(merged_width, output_width, input_is_parallel=True, **options)

    def forward(self, tokens: Tensor) -> Tensor:
        """From [visual tokens, merged width] to [visual tokens, output width]."""
        normed = self.norm(tokens.view(-1, len(self.norm.weight)))
        intermediate, _ = self.linear_fc1(normed.view(len(tokens), 1, -1))
        output, _ = self.linear_fc2(functional.gelu(intermediate))
        return output.squeeze(1)


class Qwen3VlProjector(nn.ModuleList):
    """A merger for each level of the encoder's output.

    Args:
        vision: The Hugging Face vision config.
        norm_widths: The width that each level's merger normalises.
        layout: The run's layout.
    """

    def __init__(self, vision: Any, norm_widths: list[int], layout: Layout) -> None:
        super().__init__()
        config = encoder_config(layout, vision, _EPS)
        merged_width = vision.hidden_size * vision.spatial_merge_size**2
        for norm_width in norm_widths:
            self.append(Merger(config, norm_width, merged_width, vision.out_hidden_size))

    def forward(self, levels: Tensor) -> Tensor:
        """From [levels, visual tokens, merged width] to [levels, visual tokens, hidden]."""
        return torch.stack([merger(level) for merger, level in zip(self, levels, strict=True)])
