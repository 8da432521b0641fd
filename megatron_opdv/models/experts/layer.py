"""Megatron's MoELayer, with a router that knows padding, and a rank's experts in one grouped product.

A "pack" is a micro-batch, described by `Segments`. The "load" is how many tokens chose each expert.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe import moe_utils, router
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from torch import Tensor, nn
from torch.nn import functional

from megatron_opdv.models.kernels.pointwise import weighted_swiglu
from megatron_opdv.models.kernels.segments import Segments
from megatron_opdv.models.layers.context import AttentionContext
from megatron_opdv.models.layers.mlp import SharedExpert


def moe_layer_builder(column: type, row: type) -> Callable[..., MoELayer]:
    """Return what Megatron calls to build a layer's experts, given the shared expert's two linear classes."""
    shared_expert = partial(SharedExpert, submodules=MLPSubmodules(column, row))
    return partial(MoELayer, submodules=MoESubmodules(Experts, shared_expert, Router))


def grouped_product(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Multiply each expert's tokens by that expert's weight.

    Args:
        x: [tokens, inputs], sorted by expert.
        weights: [experts, outputs, inputs].
        ends: [experts], int32: the index after each expert's last token.

    Returns:
        [tokens, outputs].
    """
    return torch._grouped_mm(x, weights.transpose(1, 2), ends)


class Experts(nn.Module):
    """A rank's `count` experts, stacked as in transformers. Megatron's own need Transformer Engine."""

    def __init__(self, count: int, config: TransformerConfig, /, **_: Any) -> None:
        super().__init__()
        hidden = config.hidden_size
        width = config.moe_ffn_hidden_size
        self.gate_up = nn.Parameter(torch.empty(count, 2 * width, hidden, dtype=config.params_dtype))
        self.down = nn.Parameter(torch.empty(count, hidden, width, dtype=config.params_dtype))
        for weight in self.parameters():
            vars(weight)["allreduce"] = False  # so DDP reduces it among the ranks that hold these experts

    def forward(self, x: Tensor, tokens_per_expert: Tensor, probabilities: Tensor) -> tuple[Tensor, None]:
        """Return each token's output times its probability, [tokens, hidden]; and None for the bias.

        Args:
            x: [tokens, hidden], sorted by expert.
            tokens_per_expert: [experts].
            probabilities: The router's probability of each token's expert, [tokens].
        """
        if len(x) == 0:
            # The kernels refuse an empty matrix, but the weights must stay in the autograd graph. So run
            # one dummy token through expert 0, and return none of its output.
            dummy_token = functional.pad(x, (0, 0, 0, 1))
            dummy_counts = functional.one_hot(torch.tensor(0), len(tokens_per_expert))
            output, _ = self(dummy_token, dummy_counts, functional.pad(probabilities, (0, 1)))
            return output[:0], None
        ends = tokens_per_expert.cumsum(0, dtype=torch.int32).to(x.device, non_blocking=True)
        activations = weighted_swiglu(grouped_product(x, self.gate_up, ends), probabilities)
        return grouped_product(activations, self.down, ends), None


class Router(router.Router):
    """A top-k router. Padding is routed like any token, but counts neither in the load nor in the loss."""

    load: Tensor  # [experts]: the student's tokens that chose each, since the trainer last cleared it

    def __init__(self, config: TransformerConfig, **options: Any) -> None:
        super().__init__(config, **options)
        self.register_buffer("load", torch.zeros(self.num_experts, dtype=torch.long), persistent=False)

    def forward(
        self, hidden: Tensor, *_: Any, packed_seq_params: AttentionContext, **__: Any
    ) -> tuple[Tensor, Tensor]:
        """From `hidden`, [tokens, 1, hidden], to what `routing` returns.

        A training pass with gradients also adds its tokens, without padding, to `load`. If the pack has a
        `balance_weight`, it attaches the load-balancing loss to the probabilities, for the backward pass.
        """
        logits = self.gating(hidden).view(-1, self.num_experts)
        probabilities, routing_map = self.routing(logits)

        # Count once for each of the student's packs: a recomputed layer's first pass has no gradient.
        segments = packed_seq_params
        if not torch.is_grad_enabled() or not isinstance(segments, Segments) or segments.real is None:
            return probabilities, routing_map
        # `real` is False for padding. Under sequence parallelism this rank has only its chunk of the tokens.
        local_tokens = segments.real.chunk(self.tp_group.size())[self.tp_group.rank()]
        is_real = local_tokens[:, None]
        counts = (routing_map & is_real).sum(0)
        self.load += counts
        if segments.balance_weight:
            loss = self._balancing_loss(logits.softmax(-1) * is_real, counts, segments.balance_weight)
            probabilities = moe_utils.MoEAuxLossAutoScaler.apply(probabilities, loss)
        return probabilities, routing_map

    def routing(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the chosen experts' probabilities and a mask of those experts. All are [tokens, experts]."""
        return moe_utils.topk_routing_with_score_function(logits, self.config.moe_router_topk)

    def _balancing_loss(self, probabilities: Tensor, counts: Tensor, weight: float) -> Tensor:
        """Return this rank's part of Megatron's aux_loss, which is over a whole pack.

        Args:
            probabilities: [tokens, experts], before the top k are chosen; zero for padding.
            counts: This rank's tokens for each expert, [experts]. The pack's ranks sum it in place.
            weight: The loss's coefficient.
        """
        top_k = self.config.moe_router_topk
        dist.all_reduce(counts, group=self.tp_cp_group)
        num_tokens = counts.sum() // top_k
        return moe_utils.switch_load_balancing_loss_func(
            probabilities, counts, num_tokens, top_k, self.num_experts, weight
        )
