"""The optimizer's float32 weights. The teacher's average and the checkpoints are cut in the same shards."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from megatron_opdv.models.vlm import VisionLanguageModel
from megatron_opdv.models.weight_map import Rule

type StateDict = dict[str, list[Tensor]]  # for each kind of tensor, one for each shard


@dataclass(frozen=True)
class Shard:
    """This rank's stretch of a trained parameter, flattened: all of it, unless the optimizer is sharded."""

    rule: Rule
    parameter: Tensor
    start: int
    master: Tensor  # the optimizer's own tensor; empty where other ranks hold it all

    def of(self, parameter: Tensor) -> Tensor:
        return parameter.detach().view(-1)[self.start : self.start + self.master.numel()]


def find_shards(model: VisionLanguageModel, optimizer: Any) -> list[Shard]:
    trained = [(rule, parameter) for rule, parameter in model.mapped_parameters() if parameter.requires_grad]
    if not optimizer.config.use_distributed_optimizer:
        return [Shard(rule, each, 0, getattr(each, "main_param", each)) for rule, each in trained]
    parameters = chain(*optimizer.model_fp32_groups, *optimizer.model_float16_groups)
    masters = dict(
        zip(
            parameters,
            chain(*optimizer.shard_fp32_groups, *optimizer.shard_fp32_from_float16_groups),
            strict=True,
        )
    )
    return [
        Shard(rule, each, optimizer._get_model_param_range_map(each)["param"].start, masters[each])
        if each in masters
        else Shard(rule, each, 0, each.new_empty(0, dtype=torch.float32))
        for rule, each in trained
    ]


@torch.no_grad()
def write_own(shards: list[Shard], values: Sequence[Tensor], parameters: Sequence[Tensor]) -> None:
    """Set this rank's stretch of each parameter from its float32 values, unless they are one tensor."""
    pairs = [
        (shard.of(parameter), each.view(-1))
        for shard, each, parameter in zip(shards, values, parameters, strict=True)
        if each.dtype != parameter.dtype
    ]
    if pairs:
        torch._foreach_copy_([own for own, _ in pairs], [each for _, each in pairs])
