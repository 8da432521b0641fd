"""Qwen3.5's Gated DeltaNet as a tensor-parallel Megatron module, for shared-prefix rows."""

from functools import partial
from typing import Any

import torch
from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes
from torch import Tensor, nn
from torch.nn import functional

from megatron_opdv.distributed.context import WHOLE
from megatron_opdv.models.kernels.delta_rule import forked_delta_rule
from megatron_opdv.models.kernels.segments import Segments

_LENGTH_STEP = 512


class GatedDeltaNet(nn.Module):
    """Takes the place of a layer's self-attention. Each rank holds whole key heads and their value heads."""

    def __init__(self, config: Any, *, text: Any, column: type, row: type, **_: Any) -> None:
        super().__init__()
        ranks = config.tensor_model_parallel_size
        self.key_size, self.value_size = text.linear_key_head_dim, text.linear_value_head_dim
        heads = text.linear_num_value_heads // ranks
        keys, values = text.linear_num_key_heads // ranks * self.key_size, heads * self.value_size
        self.qkv_widths = [keys, keys, values]
        self.widths = [sum(self.qkv_widths), values, heads, heads]
        self.eps = config.layernorm_epsilon
        shared = {"config": config, "init_method": config.init_method, "bias": False, "is_expert": False}
        self.in_proj = column(
            config.hidden_size, sum(self.widths) * ranks, gather_output=False, skip_bias_add=False, **shared
        )
        self.out_proj = row(
            values * ranks, config.hidden_size, input_is_parallel=True, skip_bias_add=True, **shared
        )
        dtype = config.params_dtype
        self.conv_weight = nn.Parameter(torch.empty(self.widths[0], text.linear_conv_kernel_dim, dtype=dtype))
        # These two set a decay that compounds over thousands of tokens, so they stay in float32.
        self.A_log, self.dt_bias = nn.Parameter(torch.empty(heads)), nn.Parameter(torch.empty(heads))
        for weight in (self.conv_weight, self.A_log, self.dt_bias):
            set_tensor_model_parallel_attributes(weight, True, 0, 1)
        self.norm_weight = nn.Parameter(torch.empty(self.value_size, dtype=dtype))
        vars(self.norm_weight)["sum_gradients_across_tp_domain"] = True  # each rank sees its own heads only

    def forward(self, hidden: Tensor, *, packed_seq_params: Any, **_: Any) -> tuple[Tensor, None]:
        if isinstance(row := packed_seq_params, Segments):
            convolve, rule = (
                partial(forked_convolution, segments=row),
                partial(forked_delta_rule, segments=row),
            )
        else:  # a sampler's cache
            convolve, rule = partial(row.convolve, self), partial(row.delta_rule, self)
        qkv, gate, b, a = self.in_proj(hidden)[0].squeeze(1).split(self.widths, dim=-1)
        g, beta = -self.A_log.exp() * functional.softplus(a.float() + self.dt_bias), b.sigmoid()
        context, heads = getattr(row, "context", WHOLE), len(self.A_log)
        weight: Tensor = self.conv_weight
        widths = self.qkv_widths
        if context.size > 1:
            parts = [context.to_heads(each, heads).flatten(1) for each in self._heads(qkv, widths, 1)]
            weights = [
                context.own_heads(each, heads).flatten(0, 1) for each in self._heads(weight, widths, 0)
            ]
            qkv, weight, widths = torch.cat(parts, dim=1), torch.cat(weights), [*map(len, weights)]
            g, beta = context.to_heads(g, heads), context.to_heads(beta, heads)
        q, k, v = self._heads(functional.silu(convolve(qkv, weight)), widths, 1)
        out = context.to_tokens(rule(q, k, v, g, beta), heads)
        out = functional.rms_norm(out, [self.value_size], self.norm_weight, self.eps)
        return self.out_proj((out.flatten(1) * functional.silu(gate))[:, None])

    def _heads(self, x: Tensor, widths: list[int], dim: int) -> list[Tensor]:
        """The channels of queries, keys and values, each by head."""
        sizes = self.key_size, self.key_size, self.value_size
        return [
            each.unflatten(dim, (-1, size)) for each, size in zip(x.split(widths, dim), sizes, strict=True)
        ]


def tail(x: Tensor, reach: int) -> Tensor:
    """The last tokens, which the convolution of the next one reaches."""
    return functional.pad(x[-reach:], (0, 0, max(0, reach - len(x)), 0))


def forked_convolution(x: Tensor, weight: Tensor, segments: Segments) -> Tensor:
    """A causal depthwise convolution of [tokens, channels], where a response follows on from its prompt."""
    channels, reach = weight.shape[0], weight.shape[1] - 1
    pieces = x.split(segments.all.lengths)
    tails = [tail(prompt, reach) for prompt in pieces[: len(segments.prompts.lengths)]]
    before = [x.new_zeros(reach, channels)] * len(tails) + [tails[parent] for parent in segments.parents]
    parts = [part for pair in zip(before, pieces, strict=True) for part in pair]
    # cuDNN plans again for each length, so a GPU gets few lengths.
    spare = -sum(map(len, parts)) % _LENGTH_STEP if x.is_cuda else 0
    joined = torch.cat([*parts, x.new_zeros(spare, channels)])
    # As a channels-last image, the row needs no transposed copy.
    image = joined[None, None].permute(0, 3, 1, 2)
    out = (
        functional.conv2d(image, weight[:, None, None], groups=channels)
        .permute(0, 2, 3, 1)
        .reshape(-1, channels)
    )
    sizes = [size for length in segments.all.lengths for size in (reach, length)]
    return torch.cat(out.split([*sizes[1:], spare])[::2])
