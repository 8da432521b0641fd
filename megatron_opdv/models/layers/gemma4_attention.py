"""Gemma 4's attention, whose values are normalised, and whose keys and values may be an earlier layer's."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from megatron.core import tensor_parallel
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor, nn

from megatron_opdv.config.layout import Layout
from megatron_opdv.models.kernels.decode_attention import KeysAndValues
from megatron_opdv.models.kernels.qkv import norm_and_rotate_unscaled, split_and_norm_all
from megatron_opdv.models.layers.attention import CoreAttention, FullAttention
from megatron_opdv.models.layers.classes import LayerClasses
from megatron_opdv.models.layers.context import AttentionContext
from megatron_opdv.models.layers.kind import CacheBytes
from megatron_opdv.models.weight_map import Part, Rule, column_linear_rules, norm_rules, row_linear_rules


@dataclass(frozen=True)
class Gemma4Attention(FullAttention):
    """Grouped-query attention with a norm on queries, keys and values, whose scores are not scaled."""

    qk_norm: bool = True
    values_from_keys: bool = False  # one projection gives both
    key_source: int | None = None  # where layers share keys and values: the index of the one that makes them
    reuses_keys: bool = False  # True in all those but that one

    @property
    def key_width(self) -> int:
        """The elements of one token's keys, and of its values."""
        return self.num_kv_heads * self.head_dim

    @property
    def key_projections(self) -> int:
        """How many projections the layer has beside that of its queries."""
        if self.reuses_keys:
            return 0
        return 1 if self.values_from_keys else 2

    def module_spec(self, classes: LayerClasses, rope_pairs: slice | None = None) -> ModuleSpec:
        """Return the spec of a Gemma4SelfAttention with these sizes, built from `classes`."""
        params = {"kind": self, "classes": classes, "rope_pairs": rope_pairs}
        return ModuleSpec(Gemma4SelfAttention, params=params)

    def rules(self, name: str, hf_layer: str, hidden_size: int) -> list[Rule]:
        """Return the weight map of the projections and norms that this layer has.

        The weight map says which Hugging Face tensors each parameter holds. `name` is this module's name
        in our model, and `hf_layer` the whole layer's in Hugging Face's.
        """
        hf_name = f"{hf_layer}.self_attn"
        query_width = self.num_heads * self.head_dim
        key_shape = (self.key_width, hidden_size)
        # Where k_proj gives the values too, vLLM holds two copies of it, and would add a LoRA adapter only to
        # the keys' copy. So it takes no adapter there.
        keys = Part(f"{hf_name}.k_proj", key_shape, adaptable=not self.values_from_keys)
        values = Part(f"{hf_name}.v_proj", key_shape)
        parts = [Part(f"{hf_name}.q_proj", (query_width, hidden_size))]
        parts += [keys, values][: self.key_projections]

        rules = column_linear_rules(f"{name}.linear_qkv", parts, self.num_kv_heads)
        rules += row_linear_rules(f"{name}.linear_proj", f"{hf_name}.o_proj", hidden_size, query_width)
        rules += norm_rules(f"{name}.q_layernorm", f"{hf_name}.q_norm", self.head_dim)
        if not self.reuses_keys:
            rules += norm_rules(f"{name}.k_layernorm", f"{hf_name}.k_norm", self.head_dim)
        return rules

    def activation_elements(self, layout: Layout) -> float:
        """Return the elements that one layer saves per token, over all tensor ranks."""
        missing_projections = 2 - self.key_projections
        return super().activation_elements(layout) - missing_projections * self.key_width

    def cache_bytes(self, layout: Layout) -> CacheBytes:
        """Return the bytes of one token's keys and values, or none if they lie in another layer's cache."""
        return CacheBytes() if self.reuses_keys else super().cache_bytes(layout)


class Gemma4SelfAttention(nn.Module):
    """The module of a `Gemma4Attention`, on Megatron's linear layers. Only a Gemma4Layer calls it."""

    def __init__(
        self,
        config: TransformerConfig,
        *,
        kind: Gemma4Attention,
        classes: LayerClasses,
        rope_pairs: slice | None,
        **_: Any,
    ) -> None:
        super().__init__()
        self.kind = kind
        self._rope_pairs = rope_pairs
        self._eps = config.layernorm_epsilon
        self._key_heads = kind.num_kv_heads // config.tensor_model_parallel_size
        self._recomputes = is_recomputed_alone("core_attn", config)

        query_width = kind.num_heads * kind.head_dim
        qkv_width = query_width + kind.key_projections * kind.key_width
        options = {"config": config, "init_method": config.init_method, "bias": False, "is_expert": False}
        self.linear_qkv = classes.column(
            config.hidden_size, qkv_width, gather_output=False, skip_bias_add=False, **options
        )
        # Megatron adds up the tensor ranks' gradients of norms with these names.
        self.q_layernorm = classes.norm(config, kind.head_dim, self._eps)
        if not kind.reuses_keys:
            self.k_layernorm = classes.norm(config, kind.head_dim, self._eps)
        self.core_attention = CoreAttention(
            attn_mask_type=AttnMaskType.causal, pattern=kind.pattern, cache_key=kind.key_source
        )
        self.linear_proj = classes.row(
            query_width, config.hidden_size, input_is_parallel=True, skip_bias_add=True, **options
        )

    def forward(
        self, hidden: Tensor, rotation: Tensor, context: AttentionContext, shared: Tensor | None
    ) -> tuple[Tensor, KeysAndValues]:
        """Return the output, like `hidden`, and the keys and values, each [tokens, key heads, size].

        Args:
            hidden: [tokens, 1, hidden].
            rotation: RoPE's cosines and sines, [tokens, 2, pairs].
            context: The attention context.
            shared: For a layer that reuses them: the elements of the keys, then the values, in any shape.
        """
        if self._rope_pairs is not None:
            rotation = rotation[:, :, self._rope_pairs].contiguous()
        qkv, _bias = self.linear_qkv(hidden)
        q, k, v = self._heads(qkv.view(len(qkv), self._key_heads, -1, self.kind.head_dim), rotation, shared)

        attend = partial(self.core_attention, packed_seq_params=context)
        no_mask = None
        inputs = (q[:, None], k[:, None], v[:, None], no_mask)
        if self._recomputes and self.training:
            distribute_saved_activations = False
            out = tensor_parallel.checkpoint(attend, distribute_saved_activations, *inputs)
        else:
            out = attend(*inputs)
        output, _bias = self.linear_proj(out)
        return output, KeysAndValues(k, v)

    def _heads(self, qkv: Tensor, rotation: Tensor, shared: Tensor | None) -> tuple[Tensor, ...]:
        """Return queries, keys and values, each [tokens, its heads, size], normed and rotated.

        `shared` is None in a layer that makes its own keys and values. Otherwise it holds an earlier
        layer's, already normed and rotated, and `qkv` holds only queries.
        """
        if shared is None:
            return split_and_norm_all(
                qkv,
                rotation,
                query_weight=self.q_layernorm.weight,
                key_weight=self.k_layernorm.weight,
                eps=self._eps,
                values_from_keys=self.kind.values_from_keys,
            )
        weight = self.q_layernorm.weight
        q = norm_and_rotate_unscaled(qkv.flatten(1, 2), rotation, weight=weight, eps=self._eps)
        k, v = shared.contiguous().view(2, len(q), self._key_heads, self.kind.head_dim)
        return q, k, v


def is_recomputed_alone(module: str, config: TransformerConfig) -> bool:
    """Return whether selective recomputation covers `module`, a value of --recompute-modules."""
    return config.recompute_granularity == "selective" and module in config.recompute_modules
