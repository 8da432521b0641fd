"""Qwen3.5: Qwen3-VL without DeepStack, with Gated DeltaNet layers, gated attention and zero-centred norms."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from megatron_opdv.models.experts.sizes import ExpertSizes
from megatron_opdv.models.families.base import DecoderSettings, require_setting
from megatron_opdv.models.families.qwen3_vl import Qwen3Vl, small_rope_parameters
from megatron_opdv.models.families.small_models import BENCH_SIZE, BenchShape, Size
from megatron_opdv.models.layers.kind import LayerKind

_BENCH_SIZE = replace(
    BENCH_SIZE,
    vocab=6144,
    ffn=920,
    layers=8,
    heads=4,
    kv_heads=1,
    head_dim=96,
    recurrent_key_heads=3,
    recurrent_head_dim=64,
)


class Qwen35(Qwen3Vl):
    """The dense Qwen3.5 models."""

    name = "qwen3_5"
    title = "Qwen3.5"
    bench_shape = BenchShape(_BENCH_SIZE, image=(632, 336), crop=(136, 112))
    default_mrope_section = (11, 11, 10)
    small_template_opening = (
        "{% if enable_thinking is defined and not enable_thinking %}<think></think>"
        "{% else %}<think>{% endif %}"
    )

    def check_config(self) -> None:
        """Run Qwen3-VL's checks, and also refuse output gates other than Qwen3.5's.

        vLLM obeys these two settings and transformers ignores them, so other values would make the two
        disagree.
        """
        super().check_config()
        require_setting("output_gate_type", getattr(self.text, "output_gate_type", "silu"), ["silu", "swish"])
        require_setting("attn_output_gate", getattr(self.text, "attn_output_gate", True), [True])

    @property
    def decoder_settings(self) -> DecoderSettings:
        """Qwen3-VL's settings, but with norms that scale by 1 + their weight."""
        return replace(super().decoder_settings, zero_centred_norms=True)

    def layer_kind(self, layer: int) -> LayerKind:
        """Return Gated DeltaNet or gated full attention, as the config's `layer_types` says."""
        from megatron_opdv.models.layers.attention import FullAttention
        from megatron_opdv.models.layers.delta_net import GatedDeltaNet

        text = self.text
        if text.layer_types[layer] == "linear_attention":
            return GatedDeltaNet(
                num_key_heads=text.linear_num_key_heads,
                num_value_heads=text.linear_num_value_heads,
                key_head_dim=text.linear_key_head_dim,
                value_head_dim=text.linear_value_head_dim,
                conv_taps=text.linear_conv_kernel_dim,
            )
        return FullAttention(
            num_heads=text.num_attention_heads,
            num_kv_heads=text.num_key_value_heads,
            head_dim=text.head_dim,
            rope=self.rope,
            qk_norm=True,
            output_gate=True,
        )

    @property
    def deepstack_layers(self) -> list[int]:
        """No encoder layers: Qwen3.5 has no DeepStack."""
        return []

    @classmethod
    def small_text_config(cls, size: Size) -> dict[str, Any]:
        """Return Qwen3-VL's fields, with recurrent heads and with half of each head rotated."""
        rope_parameters = small_rope_parameters(size.head_dim // 2)
        rope_parameters["partial_rotary_factor"] = 0.5
        return super().small_text_config(size) | {
            "rope_parameters": rope_parameters,
            "linear_num_key_heads": size.recurrent_key_heads,
            "linear_num_value_heads": 2 * size.recurrent_key_heads,
            "linear_key_head_dim": size.recurrent_head_dim,
            "linear_value_head_dim": size.recurrent_head_dim,
        }

    @classmethod
    def small_vision_config(cls, size: Size) -> dict[str, Any]:
        """Return Qwen3-VL's fields, without DeepStack."""
        return super().small_vision_config(size) | {"deepstack_visual_indexes": []}


class Qwen35Moe(Qwen35):
    """Qwen3.5 with experts, and a gated shared expert, in every layer."""

    name = "qwen3_5_moe"
    # With the true number of experts, and their true width beside the model's.
    bench_shape = Qwen35.bench_shape._replace(
        size=replace(_BENCH_SIZE, experts=256, chosen_experts=8, expert_ffn=64, shared_ffn=64, layers=4)
    )

    @cached_property
    def experts(self) -> ExpertSizes:
        """The sizes of the experts that every layer has."""
        text = self.text
        return ExpertSizes(
            count=text.num_experts,
            chosen=text.num_experts_per_tok,
            hidden=text.hidden_size,
            width=text.moe_intermediate_size,
            shared_width=text.shared_expert_intermediate_size,
            layers=frozenset(range(text.num_hidden_layers)),
        )

    @classmethod
    def small_text_config(cls, size: Size) -> dict[str, Any]:
        """Return Qwen3.5's fields, with experts in place of the MLP."""
        fields = super().small_text_config(size)
        del fields["intermediate_size"]
        return fields | {
            "num_experts": size.experts,
            "num_experts_per_tok": size.chosen_experts,
            "moe_intermediate_size": size.expert_ffn,
            "shared_expert_intermediate_size": size.shared_ffn,
        }
