"""Qwen3-VL: a native-resolution encoder that feeds DeepStack, interleaved M-RoPE, and QK norm."""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor, nn
from torch.nn import functional
from transformers.vision_utils import get_vision_interpolation_indices_and_weights, get_vision_position_ids

from megatron_opdv.config.layout import Layout
from megatron_opdv.data.types import Prompt
from megatron_opdv.distributed.context import NO_CONTEXT_PARALLEL, ContextParallel
from megatron_opdv.models.families.base import Family
from megatron_opdv.models.kernels.segments import Segments
from megatron_opdv.models.layers import LayerClasses, Norm, attention_spec, build_block, vision_config
from megatron_opdv.models.rotary import frequencies, rotation_by
from megatron_opdv.models.weight_map import Part, Rule, column_linear, norm, row_linear, whole

_EPS = 1e-6  # of every vision norm; the config does not state it


class Encoder(nn.Module):
    rates: Tensor

    def __init__(self, vision: Any, taps: list[int], layout: Layout) -> None:
        super().__init__()
        config, parts = vision_config(layout, vision, _EPS), LayerClasses.of(layout)
        self.vision, self.taps = vision, set(taps)
        inputs = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
        hidden, dtype = vision.hidden_size, config.params_dtype
        self.patches = nn.Linear(inputs, hidden, dtype=dtype)
        self.places = nn.Embedding(vision.num_position_embeddings, hidden, dtype=dtype)
        mixers = [attention_spec(parts, causal=False)] * config.num_layers
        self.block = build_block(config, parts, mixers, final_norm=False)
        rates = frequencies(vision.rope_parameters["rope_theta"], config.kv_channels // 2)
        self.register_buffer("rates", rates, persistent=False)

    def forward(
        self, pixels: list[dict[str, Tensor]], context: ContextParallel = NO_CONTEXT_PARALLEL
    ) -> Tensor:
        weight = self.patches.weight
        patches_per_token = self.vision.spatial_merge_size**2

        def own_patches(name: str) -> Tensor:
            """This rank's rows of a tensor that has one for each patch, on the device."""
            parts = [prompt[name].to(weight.device, non_blocking=True) for prompt in pixels]
            return context.shard(torch.cat(parts) if len(parts) > 1 else parts[0], patches_per_token)

        hidden = self.patches(own_patches("pixel_values").to(weight.dtype))
        places = (self.places(own_patches("corners")) * own_patches("corner_weights")[..., None]).sum(1)
        angles = (own_patches("position_ids")[..., None] * self.rates).flatten(1)
        lengths = [count for prompt in pixels for count in prompt["image_grid_thw"].prod(-1).tolist()]
        if padding := len(hidden) * context.size - sum(lengths):
            lengths.append(padding)  # it attends to itself
        output = self.block(
            (hidden + places.to(hidden.dtype))[:, None],
            None,
            rotary_pos_emb=rotation_by(angles),
            packed_seq_params=Segments(lengths, [], weight.device, context),
            extract_layer_indices=self.taps,
        )
        last, inner = output if self.taps else (output, [])
        return torch.stack([last, *inner]).view(1 + len(inner), len(hidden) // patches_per_token, -1)


class Merger(nn.Module):
    def __init__(self, config: Any, normed: int, width: int, out: int) -> None:
        super().__init__()
        shared = {"config": config, "init_method": config.init_method, "bias": True, "skip_bias_add": False}
        self.norm = Norm(config, normed, _EPS)
        self.linear_fc1 = ColumnParallelLinear(width, width, **shared)
        self.linear_fc2 = RowParallelLinear(width, out, input_is_parallel=True, **shared)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x.view(-1, len(self.norm.weight))).view(len(x), 1, -1)
        return self.linear_fc2(functional.gelu(self.linear_fc1(x)[0]))[0].squeeze(1)


class Projector(nn.ModuleList):
    def forward(self, features: Tensor) -> Tensor:
        return torch.stack([merger(level) for merger, level in zip(self, features, strict=True)])


class Qwen3Vl(Family):
    text_prefix = "model.language_model"
    options: ClassVar[dict[str, Any]] = {"qk_layernorm": True}
    default_sections: ClassVar[list[int]] = [24, 20, 20]

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.text.rope_parameters.setdefault("mrope_section", self.default_sections)
        # From transformers 5.27 on, these two names are one setting.
        self.vision.num_hidden_layers = self.vision.depth
        self.merged_width = self.vision.hidden_size * self.vision.spatial_merge_size**2
        self.deepstack_levels = len(self.taps())

    def taps(self) -> list[int]:
        """The encoder layers whose outputs DeepStack takes."""
        return list(self.vision.deepstack_visual_indexes)

    def encoder(self, layout: Layout) -> nn.Module:
        return Encoder(self.vision, self.taps(), layout)

    def projector(self, layout: Layout) -> nn.Module:
        config, out = vision_config(layout, self.vision, _EPS), self.vision.out_hidden_size
        return Projector(Merger(config, normed, self.merged_width, out) for _, normed in self._mergers())

    def patches(self, pixels: dict[str, Tensor]) -> list[int]:
        return pixels["image_grid_thw"].prod(-1).tolist()

    def position_tables(self, pixels: dict[str, Tensor]) -> dict[str, Tensor]:
        """Each patch's four nearest entries of the learned grid, their weights, and its row and column."""
        grids = pixels["image_grid_thw"]
        merge = self.vision.spatial_merge_size
        side = int(self.vision.num_position_embeddings**0.5)
        corners, weights = get_vision_interpolation_indices_and_weights(
            grids, side, align_corners=True, spatial_merge_size=merge
        )
        return {
            "corners": corners,
            "corner_weights": weights,
            "position_ids": get_vision_position_ids(grids, merge),
        }

    def positions(self, prompt: Prompt) -> Tensor:
        positions = super().positions(prompt).clone()
        visual = (prompt.token_ids == self.config.image_token_id).nonzero()[:, 0]
        for _, *patches in prompt.pixels["image_grid_thw"].tolist() if prompt.pixels else []:
            rows, columns = (count // self.vision.spatial_merge_size for count in patches)
            cells = torch.arange(rows * columns)
            start, end = int(visual[0]), int(visual[0]) + len(cells)
            # An image takes as many positions as its longer side has tokens.
            positions[:, end:] -= len(cells) - max(rows, columns)
            offsets = torch.stack([cells * 0, cells // columns, cells % columns])
            positions[:, start:end] = positions[0, start] + offsets
            visual = visual[len(cells) :]
        return positions

    def vision_rules(self) -> Iterator[Rule]:
        root, vision, hidden, width = "model.visual", self.vision, self.vision.hidden_size, self.merged_width
        kernel = vision.in_channels, vision.temporal_patch_size, vision.patch_size, vision.patch_size
        yield whole("encoder.patches.weight", f"{root}.patch_embed.proj.weight", hidden, *kernel)
        yield whole("encoder.patches.bias", f"{root}.patch_embed.proj.bias", hidden)
        places, out = vision.num_position_embeddings, vision.out_hidden_size
        yield whole("encoder.places.weight", f"{root}.pos_embed.weight", places, hidden)
        for layer in range(vision.depth):
            theirs = f"{root}.blocks.{layer}"
            qkv = [Part(f"{theirs}.attn.qkv", (3 * hidden, hidden), i * hidden, hidden) for i in range(3)]
            others = ["norm1", "norm2", "attn.proj", "mlp.linear_fc1", "mlp.linear_fc2"]
            yield from self.vision_layer_rules(layer, qkv, [f"{theirs}.{name}" for name in others])
        for level, (name, normed) in enumerate(self._mergers()):
            ours, theirs = f"projector.{level}", f"{root}.{name}"
            yield from norm(f"{ours}.norm", f"{theirs}.norm", normed, bias=True)
            fc1 = Part(f"{theirs}.linear_fc1", (width, width))
            yield from column_linear(f"{ours}.linear_fc1", [fc1], bias=True)
            yield from row_linear(f"{ours}.linear_fc2", f"{theirs}.linear_fc2", out, width, bias=True)

    def _mergers(self) -> list[tuple[str, int]]:
        """Each level's merger and its norm's width. DeepStack's norms come after the merge, so are wider."""
        taps = self.taps()
        inner = [(f"deepstack_merger_list.{taps.index(layer)}", self.merged_width) for layer in sorted(taps)]
        return [("merger", self.vision.hidden_size), *inner]
