"""Softmax attention, whole or within a sliding window: its description and its Megatron modules.

A "pack" is a training micro-batch: one long sequence of all its prompts, then all their responses. The
"attention context", passed as `packed_seq_params`, says whether a pass trains on a pack (`Segments`),
prefills or decodes. The "weight map" says which Hugging Face tensors (`Part`s) each parameter holds.
"""

import copy
import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, assert_never

from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor, nn

from megatron_opdv.config.layout import Layout
from megatron_opdv.models.kernels.attention import segment_attention
from megatron_opdv.models.kernels.pattern_attention import pattern_attention
from megatron_opdv.models.kernels.patterns import CAUSAL, Pattern
from megatron_opdv.models.kernels.pointwise import sigmoid_gate
from megatron_opdv.models.kernels.qkv import split_and_rotate, split_norm_and_rotate, split_qkv
from megatron_opdv.models.kernels.segments import Segments
from megatron_opdv.models.layers.classes import LayerClasses
from megatron_opdv.models.layers.context import AttentionContext, DecodeContext, PrefillContext
from megatron_opdv.models.layers.key_value_cache import KeyValueCache, SlidingCache
from megatron_opdv.models.layers.kind import CacheBytes, LayerKind
from megatron_opdv.models.layers.rotary import Rope
from megatron_opdv.models.precision import FLOAT32_BYTES, element_bytes
from megatron_opdv.models.weight_map import Part, Rule, column_linear_rules, norm_rules, row_linear_rules


@dataclass(frozen=True)
class FullAttention(LayerKind):
    """Grouped-query attention in which a token sees every earlier token, unless `pattern` says otherwise."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: Rope | None = None
    causal: bool = True  # False in an encoder, where a patch sees its whole image
    qk_norm: bool = False  # RMSNorm on each query head and key head, before RoPE
    qkv_bias: bool = False
    output_gate: bool = False  # a sigmoid gate on each head's output; needs `qk_norm`
    softmax_scale: float | None = None  # by default 1 / sqrt(head_dim)
    pattern: Pattern = CAUSAL

    @property
    def group_size(self) -> int:
        """The number of query heads that share a key head."""
        return self.num_heads // self.num_kv_heads

    def module_spec(self, classes: LayerClasses, rope_pairs: slice | None = None) -> ModuleSpec:
        """Return the spec of an `Attention` module with these sizes, built from `classes`."""
        qk_norm = classes.norm if self.qk_norm else None
        submodules = SelfAttentionSubmodules(
            linear_qkv=classes.column,
            core_attention=partial(CoreAttention, pattern=self.pattern),
            linear_proj=classes.row,
            q_layernorm=qk_norm,
            k_layernorm=qk_norm,
        )
        return ModuleSpec(Attention, params={"kind": self, "rope_pairs": rope_pairs}, submodules=submodules)

    def megatron_options(self) -> dict[str, Any]:
        """Return the heads and switches that Megatron's attention reads from its config."""
        return {
            "num_attention_heads": self.num_heads,
            "num_query_groups": self.num_kv_heads,
            "kv_channels": self.head_dim,
            "qk_layernorm": self.qk_norm,
            "add_qkv_bias": self.qkv_bias,
            "attention_output_gate": self.output_gate,
        }

    def rules(self, name: str, hf_layer: str, hidden_size: int) -> list[Rule]:
        """Return the weight map of the fused QKV projection, the output projection and any QK norms."""
        hf_name = f"{hf_layer}.self_attn"
        query_width = self.num_heads * self.head_dim
        key_shape = (self.num_kv_heads * self.head_dim, hidden_size)
        if self.output_gate:
            # Hugging Face puts each head's gate after its query; Megatron, a group's gates after its queries.
            shape = (2 * query_width, hidden_size)
            stride = 2 * self.head_dim
            parts = [
                Part(f"{hf_name}.q_proj", shape, start=0, length=self.head_dim, stride=stride),
                Part(f"{hf_name}.q_proj", shape, start=self.head_dim, length=self.head_dim, stride=stride),
            ]
        else:
            parts = [Part(f"{hf_name}.q_proj", (query_width, hidden_size))]
        parts.append(Part(f"{hf_name}.k_proj", key_shape))
        parts.append(Part(f"{hf_name}.v_proj", key_shape))

        rules = column_linear_rules(f"{name}.linear_qkv", parts, self.num_kv_heads, bias=self.qkv_bias)
        rules += row_linear_rules(f"{name}.linear_proj", f"{hf_name}.o_proj", hidden_size, query_width)
        if self.qk_norm:
            rules += norm_rules(f"{name}.q_layernorm", f"{hf_name}.q_norm", self.head_dim)
            rules += norm_rules(f"{name}.k_layernorm", f"{hf_name}.k_norm", self.head_dim)
        return rules

    def sharded_sizes(self) -> dict[str, int]:
        """Return the key heads, which tensor ranks hold whole, each with its query heads."""
        return {"key-value heads": self.num_kv_heads}

    def flops(self, segments: Segments) -> float:
        """Return the FLOPs of the scores and the weighted sums, over each pair of a query and a key."""
        flops_per_pair = 4 * self.num_heads * self.head_dim
        return flops_per_pair * self.pattern.pairs(segments)

    def activation_elements(self, layout: Layout) -> float:
        """Return the elements that one layer saves per token, over all tensor ranks."""
        query_width = self.num_heads * self.head_dim
        key_width = self.num_kv_heads * self.head_dim
        # The projection's output and what is split from it, and attention's output.
        elements: float = 3 * query_width + 4 * key_width
        elements += self.num_heads * FLOAT32_BYTES / element_bytes(layout)  # the log-sum-exp
        if self.output_gate:
            elements += 3 * query_width
        if layout.context_parallel_size > 1:
            elements += query_width  # the output is held twice: sharded by heads, and by tokens
        return elements

    def cache_bytes(self, layout: Layout) -> CacheBytes:
        """Return the bytes of one token's keys and values in one layer."""
        return CacheBytes(per_token=2 * self.num_kv_heads * self.head_dim * element_bytes(layout))


class Attention(SelfAttention):
    """Megatron's attention layer, with all that lies between its projections fused."""

    def __init__(
        self, config: TransformerConfig, *, kind: FullAttention, rope_pairs: slice | None, **options: Any
    ) -> None:
        # Megatron reads the heads from the config, but they may differ between the layers of one model.
        config = copy.copy(config)
        vars(config).update(kind.megatron_options())
        mask_type = AttnMaskType.causal if kind.causal else AttnMaskType.no_mask
        super().__init__(config=config, attn_mask_type=mask_type, **options)
        self._rope_pairs = rope_pairs
        self._query_scale = 1.0  # makes up for the kernels, which always scale by 1 / sqrt(head_dim)
        if kind.softmax_scale is not None:
            self._query_scale = kind.softmax_scale * math.sqrt(kind.head_dim)

    def forward(
        self, hidden: Tensor, *, rotary_pos_emb: Tensor | None, packed_seq_params: AttentionContext, **_: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Return the output, [tokens, 1, hidden], and the bias that is still to be added to it.

        Args:
            hidden: [tokens, 1, hidden].
            rotary_pos_emb: RoPE's cosines and sines, [tokens, 2, pairs], where Megatron's layer takes angles.
            packed_seq_params: The attention context.
        """
        qkv, _bias = self.linear_qkv(hidden)
        qkv = qkv.view(len(qkv), self.num_query_groups_per_partition, -1, self.hidden_size_per_attention_head)
        q, k, v, *gates = self._split_heads(qkv, rotary_pos_emb)
        if self._query_scale != 1.0:
            q = q * self._query_scale

        recomputes = self.checkpoint_core_attention and self.training
        attend = self._checkpointed_attention_forward if recomputes else self.core_attention
        no_mask = None
        out = attend(q[:, None], k[:, None], v[:, None], no_mask, packed_seq_params=packed_seq_params)
        if gates:
            out = sigmoid_gate(out, gates[0].view_as(out))
        return self.linear_proj(out)

    def _split_heads(self, qkv: Tensor, rotation: Tensor | None) -> tuple[Tensor, ...]:
        """Return queries, keys, values and any gates, each [tokens, heads, size], normed and rotated.

        With no `rotation`, as in SigLIP, they are only split. Gates and QK norms come only with RoPE.
        """
        if rotation is None:
            return split_qkv(qkv)
        if self._rope_pairs is not None:
            rotation = rotation[:, :, self._rope_pairs].contiguous()
        if self.q_layernorm is None:
            return split_and_rotate(qkv, rotation)
        return split_norm_and_rotate(
            qkv,
            rotation,
            query_weight=self.q_layernorm.weight,
            key_weight=self.k_layernorm.weight,
            eps=self.config.layernorm_epsilon,
            zero_centred=self.config.layernorm_zero_centered_gamma,
            gated=self.config.attention_output_gate,
        )


class CoreAttention(nn.Module):
    """The `core_attention` of Megatron's layer: softmax(q kᵀ) v, as the attention context asks for it.

    Args:
        attn_mask_type: Causal, or no mask in an encoder.
        pattern: Changes which keys a causal layer sees.
        cache_key: Is equal in layers that get the same keys and values, which then share one cache.
    """

    def __init__(
        self, *, attn_mask_type: AttnMaskType, pattern: Pattern, cache_key: Hashable = None, **_: Any
    ) -> None:
        super().__init__()
        self.causal = attn_mask_type == AttnMaskType.causal
        self._pattern = pattern
        self._cache_key = object() if cache_key is None else cache_key

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, _mask: None, *, packed_seq_params: AttentionContext, **_: Any
    ) -> Tensor:
        """From queries, keys and values, each [tokens, 1, heads, size], to [tokens, 1, heads * size]."""
        q = q.squeeze(1)
        k = k.squeeze(1)
        v = v.squeeze(1)
        match packed_seq_params:
            case Segments() as segments:
                out = self._attend_in_pack(q, k, v, segments)
            case PrefillContext() as context:
                out = context.cache_of(self._cache_key, self._new_cache).prefill(q, k, v, context.segments)
            case DecodeContext() as context:
                out = context.cache_of(self._cache_key, self._new_cache).decode(q, k, v, context)
            case other:
                assert_never(other)
        return out.reshape(len(out), 1, -1)

    def _new_cache(self) -> KeyValueCache:
        cache_class = SlidingCache if self._pattern.window else KeyValueCache
        return cache_class(self._pattern)

    def _attend_in_pack(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments) -> Tensor:
        """Attend within a packed training sequence. q, k, v and the result are [local tokens, heads, size].

        Context ranks exchange their token shards for head shards before it, and back after it.
        """
        context_ranks = segments.context
        num_heads = q.shape[1]
        q = context_ranks.to_heads(q, num_heads)
        k = context_ranks.to_heads(k, num_heads)
        v = context_ranks.to_heads(v, num_heads)
        if self.causal:
            out = pattern_attention(q, k, v, segments, self._pattern)
        else:
            out = segment_attention(q, k, v, segments, causal=False)
        return context_ranks.to_tokens(out, num_heads)
