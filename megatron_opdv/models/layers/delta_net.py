"""Gated DeltaNet, Qwen3.5's recurrent layer: its description, its Megatron module, and its cached state.

A "pack" is a training micro-batch: one long sequence of all its prompts, then all their responses. A
response "forks" from its prompt: it starts from the prompt's last state and convolution inputs. In the
cache, a "row" is one sequence of the decoding batch. The "weight map" says which Hugging Face tensors
(`Part`s) each parameter holds. `pad_tokens` restores the padding that sequence parallelism adds.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, assert_never

import torch
from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes
from megatron.core.transformer import ModuleSpec, TransformerConfig
from torch import Tensor, nn

from megatron_opdv.config.layout import Layout
from megatron_opdv.models.kernels.convolution import convolve_one_token, forked_convolution, last_tokens
from megatron_opdv.models.kernels.delta_rule import delta_rule, delta_step, forked_delta_rule
from megatron_opdv.models.kernels.pointwise import delta_rule_gates, gated_rms_norm
from megatron_opdv.models.kernels.segments import Segments
from megatron_opdv.models.layers.classes import LayerClasses
from megatron_opdv.models.layers.context import (
    AttentionContext,
    DecodeContext,
    LayerCache,
    PrefillContext,
    pad_tokens,
)
from megatron_opdv.models.layers.kind import CacheBytes, LayerKind
from megatron_opdv.models.precision import FLOAT32_BYTES, element_bytes
from megatron_opdv.models.weight_map import (
    Part,
    Rule,
    Shape,
    column_linear_rules,
    replicated_rule,
    row_linear_rules,
)


@dataclass(frozen=True)
class GatedDeltaNet(LayerKind):
    """Linear attention: a short convolution, then a recurrent state that the delta rule updates."""

    is_recurrent: ClassVar[bool] = True

    num_key_heads: int  # queries have as many
    num_value_heads: int
    key_head_dim: int
    value_head_dim: int
    conv_taps: int  # the tokens that the convolution sees

    @property
    def key_width(self) -> int:
        """The channels of all key heads."""
        return self.num_key_heads * self.key_head_dim

    @property
    def value_width(self) -> int:
        """The channels of all value heads."""
        return self.num_value_heads * self.value_head_dim

    @property
    def conv_channels(self) -> int:
        """The channels of queries, keys and values together."""
        return 2 * self.key_width + self.value_width

    def module_spec(self, classes: LayerClasses, rope_pairs: slice | None = None) -> ModuleSpec:
        """Return the spec of a `DeltaNetModule` with these sizes, built from `classes`."""
        return ModuleSpec(DeltaNetModule, params={"kind": self, "classes": classes})

    def rules(self, name: str, hf_layer: str, hidden_size: int) -> list[Rule]:
        """Return the module's weight map. Our input projection fuses four of Hugging Face's."""
        hf_name = f"{hf_layer}.linear_attn"
        heads = self.num_value_heads
        input_parts = [
            *self._qkv_parts(f"{hf_name}.in_proj_qkv", (self.conv_channels, hidden_size)),
            Part(f"{hf_name}.in_proj_z", (self.value_width, hidden_size)),
            Part(f"{hf_name}.in_proj_b", (heads, hidden_size)),
            Part(f"{hf_name}.in_proj_a", (heads, hidden_size)),
        ]
        conv_parts = self._qkv_parts(f"{hf_name}.conv1d.weight", (self.conv_channels, 1, self.conv_taps))
        return [
            *column_linear_rules(f"{name}.in_proj", input_parts),
            Rule(f"{name}.conv_weight", conv_parts, dim=0),
            Rule(f"{name}.A_log", (Part(f"{hf_name}.A_log", (heads,)),), dim=0),
            Rule(f"{name}.dt_bias", (Part(f"{hf_name}.dt_bias", (heads,)),), dim=0),
            replicated_rule(f"{name}.norm_weight", f"{hf_name}.norm.weight", (self.value_head_dim,)),
            *row_linear_rules(f"{name}.out_proj", f"{hf_name}.out_proj", hidden_size, self.value_width),
        ]

    def sharded_sizes(self) -> dict[str, int]:
        """Return the key heads, which tensor ranks hold whole, each with its value heads."""
        return {"Gated DeltaNet key heads": self.num_key_heads}

    def flops(self, segments: Segments) -> float:
        """Return the FLOPs of the recurrence over a pack's tokens."""
        state_elements = self.value_width * self.key_head_dim
        return 6 * state_elements * segments.all.total  # a token reads the state twice, and writes it once

    def activation_elements(self, layout: Layout) -> float:
        """Return the elements that one layer saves per token, over all tensor ranks."""
        return 4 * self.key_width + 10 * self.value_width

    def cache_bytes(self, layout: Layout) -> CacheBytes:
        """Return the bytes of one sequence's state and convolution history in one layer."""
        state = FLOAT32_BYTES * self.value_width * self.key_head_dim
        conv_history = element_bytes(layout) * self.conv_channels * (self.conv_taps - 1)
        return CacheBytes(per_sequence=state + conv_history)

    def _qkv_parts(self, hf_name: str, shape: Shape) -> tuple[Part, ...]:
        """Return the query rows, the key rows and the value rows of a tensor that stacks the three."""
        return (
            Part(hf_name, shape, start=0, length=self.key_width),
            Part(hf_name, shape, start=self.key_width, length=self.key_width),
            Part(hf_name, shape, start=2 * self.key_width, length=self.value_width),
        )


# From [tokens, channels] to queries, keys and values, each [tokens, heads, size].
type _SplitHeads = Callable[[Tensor], list[Tensor]]


class DeltaNetModule(nn.Module):
    """Takes the place of a layer's self-attention. Each rank holds whole key heads and their value heads."""

    def __init__(
        self, config: TransformerConfig, *, kind: GatedDeltaNet, classes: LayerClasses, **_: Any
    ) -> None:
        super().__init__()
        ranks = config.tensor_model_parallel_size
        heads = kind.num_value_heads // ranks
        key_width = kind.key_width // ranks
        value_width = kind.value_width // ranks
        conv_channels = kind.conv_channels // ranks
        self._head_dims = [kind.key_head_dim, kind.key_head_dim, kind.value_head_dim]
        self._qkv_widths = [key_width, key_width, value_width]
        # The input projection's outputs on this rank: QKV, the output gate, the write strength and the decay.
        self._input_widths = [conv_channels, value_width, heads, heads]
        self._eps = config.layernorm_epsilon

        options = {"config": config, "init_method": config.init_method, "bias": False, "is_expert": False}
        self.in_proj = classes.column(
            config.hidden_size,
            sum(self._input_widths) * ranks,
            gather_output=False,
            skip_bias_add=False,
            **options,
        )
        self.out_proj = classes.row(
            kind.value_width, config.hidden_size, input_is_parallel=True, skip_bias_add=True, **options
        )

        self.conv_weight = nn.Parameter(torch.empty(conv_channels, kind.conv_taps, dtype=config.params_dtype))
        # These two set a decay that compounds over thousands of tokens, so they stay in float32.
        self.A_log = nn.Parameter(torch.empty(heads))
        self.dt_bias = nn.Parameter(torch.empty(heads))
        for parameter in (self.conv_weight, self.A_log, self.dt_bias):
            set_tensor_model_parallel_attributes(parameter, is_parallel=True, dim=0, stride=1)
        self.norm_weight = nn.Parameter(torch.empty(kind.value_head_dim, dtype=config.params_dtype))
        vars(self.norm_weight)["sum_gradients_across_tp_domain"] = True  # each rank sees its own heads only

    def forward(
        self, hidden: Tensor, *, packed_seq_params: AttentionContext, **_: Any
    ) -> tuple[Tensor, None]:
        """From `hidden`, [tokens, 1, hidden], to an output of that shape and its bias, which is None."""
        projected, _bias = self.in_proj(hidden)
        # As in Hugging Face, `b` gives the write strength, and `a` the decay.
        qkv, output_gate, b, a = projected.squeeze(1).split(self._input_widths, dim=-1)
        log_decay, beta = delta_rule_gates(a, b, a_log=self.A_log, dt_bias=self.dt_bias)

        split_heads = partial(self._split_heads, widths=self._qkv_widths, dim=1)
        match packed_seq_params:
            case Segments() as segments:
                out = self._run_on_pack(qkv, log_decay, beta, segments)
            case PrefillContext() as context:
                cache = context.cache_of(self, RecurrentCache)
                out = cache.prefill(qkv, log_decay, beta, self.conv_weight, split_heads, context.segments)
            case DecodeContext() as context:
                cache = context.cache_of(self, RecurrentCache)
                out = cache.decode(qkv, log_decay, beta, self.conv_weight, split_heads)
            case other:
                assert_never(other)

        out = gated_rms_norm(out, output_gate, weight=self.norm_weight, eps=self._eps)
        return self.out_proj(out[:, None])

    def _run_on_pack(self, qkv: Tensor, log_decay: Tensor, beta: Tensor, segments: Segments) -> Tensor:
        """Run the convolution and the delta rule over a pack, in which responses fork from their prompts.

        Args:
            qkv: [tokens, channels].
            log_decay: [tokens, value heads].
            beta: The write strength, [tokens, value heads].
            segments: The pack's prompts and responses.

        Returns:
            [tokens, value heads, size].
        """
        context_ranks = segments.context
        heads = len(self.A_log)
        conv_weight: Tensor = self.conv_weight
        widths = self._qkv_widths
        if context_ranks.size > 1:  # they trade their tokens for heads here, and back at the end
            inputs = self._split_heads(qkv, widths, dim=1)
            inputs = [context_ranks.to_heads(part, heads).flatten(1) for part in inputs]
            weights = self._split_heads(conv_weight, widths, dim=0)
            weights = [context_ranks.local_heads(part, heads).flatten(0, 1) for part in weights]
            qkv = torch.cat(inputs, dim=1)
            conv_weight = torch.cat(weights)
            widths = [len(part) for part in weights]
            log_decay = context_ranks.to_heads(log_decay, heads)
            beta = context_ranks.to_heads(beta, heads)

        convolved = forked_convolution(qkv, conv_weight, segments)
        q, k, v = self._split_heads(convolved, widths, dim=1)
        out = forked_delta_rule(q, k, v, log_decay, beta, segments=segments)
        return context_ranks.to_tokens(out, heads)

    def _split_heads(self, qkv: Tensor, widths: list[int], dim: int) -> list[Tensor]:
        """Split the channels in `dim` into queries, keys and values of these widths, each by head."""
        parts = zip(qkv.split(widths, dim), self._head_dims, strict=True)
        return [part.unflatten(dim, (-1, head_dim)) for part, head_dim in parts]


class RecurrentCache(LayerCache):
    """One layer's convolution history and recurrent state.

    A prompt's are held once until its responses start, as each response then changes them in its own way.
    `prefill` and `decode` take queries, keys and values before the convolution as `qkv`, [tokens, channels],
    and `log_decay` and `beta` as [tokens, value heads]. They return [tokens, value heads, size].
    """

    _history: Tensor  # [rows, taps - 1, channels]: the convolution's last inputs
    _state: Tensor  # [rows, value heads, ...], in float32

    def __init__(self) -> None:
        # Each list has a tensor from each pass.
        self._prefilled_histories: list[Tensor] = []
        self._prefilled_states: list[Tensor] = []

    def prefill(
        self,
        qkv: Tensor,
        log_decay: Tensor,
        beta: Tensor,
        conv_weight: Tensor,
        split_heads: _SplitHeads,
        segments: Segments,
    ) -> Tensor:
        """Run the layer over whole prompts, and store the history and the state at the end of each."""
        prompts = segments.prompts
        num_tokens = prompts.total
        unpadded = qkv[:num_tokens]
        history_length = conv_weight.shape[1] - 1
        histories = [last_tokens(prompt, history_length) for prompt in unpadded.split(prompts.lengths)]
        self._prefilled_histories.append(torch.stack(histories))

        q, k, v = split_heads(forked_convolution(unpadded, conv_weight, segments))
        no_initial_state = None
        out, states = delta_rule(
            prompts, no_initial_state, q, k, v, log_decay[:num_tokens], beta[:num_tokens]
        )
        self._prefilled_states.append(states)
        return pad_tokens(out, len(qkv))

    def decode(
        self, qkv: Tensor, log_decay: Tensor, beta: Tensor, conv_weight: Tensor, split_heads: _SplitHeads
    ) -> Tensor:
        """Run the layer on one token of each row, and update the history and the state in place."""
        num_rows = len(self._state)
        convolved, next_history = convolve_one_token(qkv[:num_rows], self._history, weight=conv_weight)
        self._history.copy_(next_history)

        q, k, v = split_heads(convolved)
        out = delta_step(self._state, q, k, v, log_decay[:num_rows], beta[:num_rows])
        return pad_tokens(out, len(qkv))

    def finish_prefill(self, num_prompts: int) -> None:
        """Join the passes' histories and states, so that there is a row for each prompt."""
        self._history = torch.cat(self._prefilled_histories)
        self._prefilled_histories.clear()
        self._state = torch.cat(self._prefilled_states)
        self._prefilled_states.clear()

    def keep_prompts(self, lengths: list[int], kept: list[int]) -> None:
        """Do nothing: all that this cache holds belongs to rows."""

    def keep_rows(self, rows: Tensor, length: int, capacity: int) -> None:
        """Copy the histories and states of these rows. Their size does not depend on the length."""
        self._history = self._history.index_select(0, rows)
        self._state = self._state.index_select(0, rows)
