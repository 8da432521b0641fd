"""Qwen3.5: Qwen3-VL without DeepStack, with Gated DeltaNet layers, gated attention and zero-centred norms."""

from collections.abc import Iterator
from typing import Any, ClassVar

from megatron.core.transformer import ModuleSpec

from megatron_opdv.models.delta_net import GatedDeltaNet
from megatron_opdv.models.families.qwen3_vl import Qwen3Vl
from megatron_opdv.models.layers import LayerClasses
from megatron_opdv.models.weight_map import Part, Rule, column_linear, row_linear, whole


class Qwen35(Qwen3Vl):
    options: ClassVar[dict[str, Any]] = {
        "qk_layernorm": True,
        "attention_output_gate": True,
        "layernorm_zero_centered_gamma": True,
    }
    default_sections: ClassVar[list[int]] = [11, 11, 10]

    def taps(self) -> list[int]:
        return []

    def mixer(self, layer: int, parts: LayerClasses) -> ModuleSpec:
        if self.text.layer_types[layer] != "linear_attention":
            return super().mixer(layer, parts)
        return ModuleSpec(GatedDeltaNet, params={"text": self.text, "column": parts.column, "row": parts.row})

    def divided_sizes(self) -> dict[str, int]:
        return super().divided_sizes() | {"Gated DeltaNet key heads": self.text.linear_num_key_heads}

    def mixer_rules(self, layer: int, ours: str, theirs: str) -> Iterator[Rule]:
        if self.text.layer_types[layer] != "linear_attention":
            yield from super().mixer_rules(layer, ours, theirs)
            return
        text, theirs = self.text, f"{theirs}.linear_attn"
        hidden, heads = text.hidden_size, text.linear_num_value_heads
        keys = text.linear_num_key_heads * text.linear_key_head_dim
        values = heads * text.linear_value_head_dim

        def qkv(name: str, *rest: int) -> list[Part]:
            stretches = (0, keys), (keys, keys), (2 * keys, values)
            return [Part(f"{theirs}.{name}", (2 * keys + values, *rest), *stretch) for stretch in stretches]

        widths = {"z": values, "b": heads, "a": heads}
        gates = [Part(f"{theirs}.in_proj_{name}", (rows, hidden)) for name, rows in widths.items()]
        yield from column_linear(f"{ours}.in_proj", qkv("in_proj_qkv", hidden) + gates)
        yield Rule(f"{ours}.conv_weight", tuple(qkv("conv1d.weight", 1, text.linear_conv_kernel_dim)), dim=0)
        for name in ("A_log", "dt_bias"):
            yield Rule(f"{ours}.{name}", (Part(f"{theirs}.{name}", (heads,)),), dim=0)
        yield whole(f"{ours}.norm_weight", f"{theirs}.norm.weight", text.linear_value_head_dim)
        yield from row_linear(f"{ours}.out_proj", f"{theirs}.out_proj", hidden, values)
