"""Megatron's MoELayer, with a router that knows padding, and a rank's experts in one grouped product."""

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
from megatron_opdv.models.mlp import SharedExpert


def expert_layer(column: type, row: type) -> Any:
    shared = partial(SharedExpert, submodules=MLPSubmodules(column, row))
    return partial(MoELayer, submodules=MoESubmodules(Experts, shared, Router))


def grouped_product(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Each stretch of rows, up to its end, through its own of the [experts, outputs, inputs] weights."""
    return torch._grouped_mm(x, weights.transpose(1, 2), ends)


class Experts(nn.Module):
    """Stacked as in transformers. Megatron's own grouped experts need Transformer Engine."""

    def __init__(self, count: int, config: TransformerConfig, /, **_: Any) -> None:
        super().__init__()
        hidden, width, dtype = config.hidden_size, config.moe_ffn_hidden_size, config.params_dtype
        self.gate_up = nn.Parameter(torch.empty(count, 2 * width, hidden, dtype=dtype))
        self.down = nn.Parameter(torch.empty(count, hidden, width, dtype=dtype))
        for weight in self.parameters():
            vars(weight)["allreduce"] = False  # so DDP reduces it among the ranks that hold these experts

    def forward(self, x: Tensor, counts: Tensor, chances: Tensor) -> tuple[Tensor, None]:
        if not len(x):  # no kernel may meet an empty matrix, but the backward pass must still come by
            one = functional.one_hot(torch.tensor(0), len(counts))
            return self(functional.pad(x, (0, 0, 0, 1)), one, functional.pad(chances, (0, 1)))[0][:0], None
        ends = counts.cumsum(0, dtype=torch.int32).to(x.device, non_blocking=True)
        activations = weighted_swiglu(grouped_product(x, self.gate_up, ends), chances)
        return grouped_product(activations, self.down, ends), None


class Router(router.Router):
    """Padding is routed like any token, but counts neither in the load nor in the balancing loss."""

    def __init__(self, config: TransformerConfig, **options: Any) -> None:
        super().__init__(config, **options)
        self.register_buffer("load", torch.zeros(self.num_experts, dtype=torch.long), persistent=False)

    def forward(self, hidden: Tensor, *_: Any, packed_seq_params: Any, **__: Any) -> tuple[Tensor, Tensor]:
        logits = self.gating(hidden).view(-1, self.num_experts)
        chances, chosen = self.routing(logits)
        # Once for each of the student's packs: a recomputed layer's first pass has no gradient.
        if torch.is_grad_enabled() and packed_seq_params.real is not None:
            real = packed_seq_params.real.chunk(self.tp_group.size())[self.tp_group.rank()][:, None]
            counts = (chosen & real).sum(0)
            self.load += counts
            if weight := packed_seq_params.balance_weight:
                loss = self._balancing_loss(logits.softmax(-1) * real, counts, weight)
                chances = moe_utils.MoEAuxLossAutoScaler.apply(chances, loss)
        return chances, chosen

    def routing(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return moe_utils.topk_routing_with_score_function(logits, self.config.moe_router_topk)

    def _balancing_loss(self, chances: Tensor, counts: Tensor, weight: float) -> Tensor:
        """This rank's part of Megatron's aux_loss, which is over a whole pack."""
        top = self.config.moe_router_topk
        dist.all_reduce(counts, group=self.tp_cp_group)
        return moe_utils.switch_load_balancing_loss_func(
            chances, counts, counts.sum() // top, top, self.num_experts, weight
        )
