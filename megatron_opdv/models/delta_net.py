"""Qwen3.5's Gated DeltaNet as a tensor-parallel Megatron module, for shared-prefix rows."""

from functools import partial
from typing import Any

import torch
from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes
from torch import Tensor, nn

from megatron_opdv.distributed.context import NO_CONTEXT_PARALLEL
from megatron_opdv.models.kernels.convolution import forked_convolution
from megatron_opdv.models.kernels.delta_rule import forked_delta_rule
from megatron_opdv.models.kernels.pointwise import delta_rule_gates, gated_rms_norm
from megatron_opdv.models.kernels.segments import Segments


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
        g, beta = delta_rule_gates(a, b, a_log=self.A_log, dt_bias=self.dt_bias)
        context, heads = getattr(row, "context", NO_CONTEXT_PARALLEL), len(self.A_log)
        weight: Tensor = self.conv_weight
        widths = self.qkv_widths
        if context.size > 1:
            parts = [context.to_heads(each, heads).flatten(1) for each in self._heads(qkv, widths, 1)]
            weights = [
                context.local_heads(each, heads).flatten(0, 1) for each in self._heads(weight, widths, 0)
            ]
            qkv, weight, widths = torch.cat(parts, dim=1), torch.cat(weights), [*map(len, weights)]
            g, beta = context.to_heads(g, heads), context.to_heads(beta, heads)
        q, k, v = self._heads(convolve(qkv, weight), widths, 1)
        out = context.to_tokens(rule(q, k, v, g, beta), heads)
        return self.out_proj(gated_rms_norm(out, gate, weight=self.norm_weight, eps=self.eps)[:, None])

    def _heads(self, x: Tensor, widths: list[int], dim: int) -> list[Tensor]:
        """The channels of queries, keys and values, each by head."""
        sizes = self.key_size, self.key_size, self.value_size
        return [
            each.unflatten(dim, (-1, size)) for each, size in zip(x.split(widths, dim), sizes, strict=True)
        ]
