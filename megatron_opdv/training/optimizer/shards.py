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

MOMENTS = ("exp_avg", "exp_avg_sq")  # Adam's, as PyTorch names them


@dataclass(frozen=True)
class Shard:
    """This rank's contiguous part of a flattened parameter: all of it, unless the optimizer is sharded.

    Attributes:
        rule: Which Hugging Face tensors the parameter holds.
        parameter: The model's parameter, as this tensor-parallel rank has it.
        start: The index of the shard's first element in the flattened parameter.
        master: The optimizer's float32 values of the shard. Empty where other ranks hold the whole parameter.
        is_copy: Whether another rank has the same values, and is the one that saves and counts them.
    """

    rule: Rule
    parameter: Tensor
    start: int
    master: Tensor
    is_copy: bool

    def slice_of(self, tensor: Tensor) -> Tensor:
        """Return a flat view of this shard's elements in a tensor of the parameter's shape."""
        return tensor.detach().view(-1)[self.start : self.start + self.master.numel()]

    @property
    def gradient(self) -> Tensor:
        """A flat view of this shard's float32 gradient, in DDP's buffer."""
        return self.slice_of(vars(self.parameter)["main_grad"])


class Adam(Protocol):
    """AdamW on float32 shards, whose gradients are in `main_grad`."""

    shards: list[Shard]

    def moments(self, name: str) -> list[Tensor]:
        """Return one of MOMENTS for each shard."""

    def set_updates(self, updates: int) -> None:
        """Set the number of updates so far, which the bias correction reads."""

    def step(self, lr: float) -> None:
        """Update the master weights, and write them to the parameters."""


def buffers_of(ddp: Any) -> list[Any]:
    """Return all of DDP's parameter buffers. Experts have their own, as other ranks share them."""
    return [*ddp.buffers, *ddp.expert_parallel_buffers]


def make_shards(
    model: VisionLanguageModel, layout: Layout, master_of: Callable[[Tensor], tuple[int, Tensor]]
) -> list[Shard]:
    """Return this rank's shard of each parameter that trains.

    Args:
        master_of: Given a parameter, returns the start and the float32 values of this rank's shard.
    """
    shards = []
    for rule, parameter in model.mapped_parameters():
        if not parameter.requires_grad:
            continue
        _, copies = process_groups(rule, model.dims)
        is_data_parallel_copy = copies.rank() > 0 and not layout.use_distributed_optimizer
        is_tensor_parallel_copy = rule.dim is None and model.dims.tensor.rank() > 0
        is_tied_copy = getattr(parameter, "shared", False)  # the last stage's copy of the embedding
        is_copy = is_data_parallel_copy or is_tensor_parallel_copy or is_tied_copy
        start, master = master_of(parameter)
        shards.append(Shard(rule, parameter, start, master, is_copy))
    return shards


@torch.no_grad()
def write_shards(shards: list[Shard], values: Sequence[Tensor], parameters: Sequence[Tensor]) -> None:
    """Copy each shard's float32 `values` into its part of `parameters`, unless both are the same memory."""
    targets = []
    sources = []
    for shard, value, parameter in zip(shards, values, parameters, strict=True):
        target = shard.slice_of(parameter)
        if value.numel() and value.data_ptr() != target.data_ptr():
            targets.append(target)
            sources.append(value.view(-1))
    if targets and targets[0].device == sources[0].device:
        torch._foreach_copy_(targets, sources)
        return
    for target, source in zip(targets, sources, strict=True):  # from host memory
        target.copy_(source)
