"""AdamW in host memory, for --optimizer-cpu-offload.

Megatron's own offloading needs CUDA streams and Transformer Engine, and first makes its float32 weights on
the GPU. Here those never exist there: each gradient comes to the host, and its new values go back.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.optimizer.clip_grads import get_grad_norm_fp32
from torch import Tensor
from torch.optim.adamw import adamw

from megatron_opdv.config.settings import Settings
from megatron_opdv.training.optimizer.shards import Shard, make_shards

_PIECE = 2**25  # elements that travel at once, through one pinned buffer


class HostAdam:
    def __init__(self, ddp: Any, settings: Settings) -> None:
        self._ddp, self._settings, self._updates = ddp, settings, 0
        self.shards = make_shards(ddp.module, settings.layout, self._own_stretch)
        self._moments = {
            name: [torch.zeros_like(shard.master) for shard in self.shards]
            for name in ("exp_avg", "exp_avg_sq")
        }
        size = min(_PIECE, max(shard.master.numel() for shard in self.shards))
        self._buffer = torch.empty(size, pin_memory=ddp.module.device.type == "cuda")

    def moments(self, name: str) -> list[Tensor]:
        return self._moments[name]

    def set_updates(self, updates: int) -> None:
        self._updates = updates

    def step(self, lr: float) -> float:
        settings = self._settings
        counted = [_gradient(shard) for shard in self.shards if not shard.is_copy and shard.master.numel()]
        norm = float(get_grad_norm_fp32(counted, grad_stats_parallel_group=dist.group.WORLD))
        if not math.isfinite(norm):
            return norm
        factor = min(1.0, settings.clip_grad / (norm + 1e-6)) if settings.clip_grad else 1.0
        for shard, *moments in zip(self.shards, *self._moments.values(), strict=True):
            decay = settings.weight_decay if shard.parameter.dim() > 1 else 0.0  # as in Megatron
            whole = _gradient(shard), shard.of(shard.parameter), shard.master, *moments
            for gradient, values, *state in zip(*(each.split(_PIECE) for each in whole), strict=True):
                self._adamw(self._buffer[: len(gradient)].copy_(gradient.mul_(factor)), state, lr, decay)
                values.copy_(state[0])
        self._updates += 1
        if settings.layout.use_distributed_optimizer and not settings.layout.overlap_param_gather:
            self._ddp.start_param_sync()
        return norm

    def _adamw(self, gradient: Tensor, state: list[Tensor], lr: float, decay: float) -> None:
        settings, (master, first, second) = self._settings, state
        options: dict[str, Any] = {
            "beta1": settings.adam_beta1,
            "beta2": settings.adam_beta2,
            "eps": settings.adam_eps,
        }
        options |= {"lr": lr, "weight_decay": decay, "fused": True, "amsgrad": False, "maximize": False}
        adamw([master], [gradient], [first], [second], [], [torch.tensor(float(self._updates))], **options)

    def _own_stretch(self, parameter: Tensor) -> tuple[int, Tensor]:
        """A sharded optimizer gives each data-parallel rank an equal stretch of each of DDP's buckets."""
        low, high, group = 0, parameter.numel(), self._ddp.module.dims.data
        if self._settings.layout.use_distributed_optimizer:
            (buffer,) = (each for each in self._ddp.buffers if parameter in each.param_index_map)
            start, _, bucket = buffer.param_index_map[parameter]
            first, last = buffer.bucket_indices[bucket]
            size = (last - first) // group.size()
            low, high = (max(0, first + rank * size - start) for rank in (group.rank(), group.rank() + 1))
        return low, parameter.detach().view(-1)[low:high].to("cpu", torch.float32, copy=True)


def _gradient(shard: Shard) -> Tensor:
    return shard.of(vars(shard.parameter)["main_grad"])
