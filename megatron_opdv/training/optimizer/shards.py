"""The optimizer's float32 weights. The teacher's average and the checkpoints are cut in the same shards."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from megatron_opdv.config.layout import Layout
from megatron_opdv.models.vlm import VisionLanguageModel
from megatron_opdv.models.weight_map import Rule
from megatron_opdv.models.weights import process_groups

type StateDict = dict[str, list[Tensor]]  # for each kind of tensor, one for each shard


@dataclass(frozen=True)
class Shard:
    """This rank's stretch of a trained parameter, flattened: all of it, unless the optimizer is sharded."""

    rule: Rule
    parameter: Tensor
    start: int
    master: Tensor  # the optimizer's own tensor; empty where other ranks hold it all
    is_copy: bool  # whether another rank has the same values, and is the one that saves and counts them

    def of(self, parameter: Tensor) -> Tensor:
        return parameter.detach().view(-1)[self.start : self.start + self.master.numel()]

    @property
    def gradient(self) -> Tensor:
        return self.of(vars(self.parameter)["main_grad"])


class Adam(Protocol):
    """AdamW on float32 shards, whose gradients are in `main_grad`."""

    shards: list[Shard]

    def moments(self, name: str) -> list[Tensor]:
        """exp_avg or exp_avg_sq, for each shard."""

    def set_updates(self, updates: int) -> None:
        """For the bias correction."""

    def step(self, lr: float) -> None:
        """Update, and write the parameters."""


def buffers_of(ddp: Any) -> list[Any]:
    """Experts have buffers of their own, as other ranks share them."""
    return [*ddp.buffers, *ddp.expert_parallel_buffers]


def make_shards(
    model: VisionLanguageModel, layout: Layout, own: Callable[[Tensor], tuple[int, Tensor]]
) -> list[Shard]:
    """`own` gives the start and the float32 values of this rank's stretch of a parameter."""
    dims, shards = model.dims, []
    for rule, parameter in model.mapped_parameters():
        if parameter.requires_grad:
            replicated = process_groups(rule, dims)[1].rank() > 0 and not layout.use_distributed_optimizer
            copied = getattr(parameter, "shared", False) or (rule.dim is None and dims.tensor.rank() > 0)
            shards.append(Shard(rule, parameter, *own(parameter), is_copy=replicated or copied))
    return shards


@torch.no_grad()
def write_own(shards: list[Shard], values: Sequence[Tensor], parameters: Sequence[Tensor]) -> None:
    """Set this rank's stretch of each parameter from its float32 values, unless they are one tensor."""
    pairs = [
        (shard.of(parameter), each.view(-1))
        for shard, each, parameter in zip(shards, values, parameters, strict=True)
        if each.numel() and each.data_ptr() != shard.of(parameter).data_ptr()
    ]
    if pairs and pairs[0][0].device == pairs[0][1].device:
        torch._foreach_copy_([own for own, _ in pairs], [each for _, each in pairs])
        return
    for own, each in pairs:  # from host memory
        own.copy_(each)
