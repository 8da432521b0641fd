"""AdamW in host memory, for --optimizer-cpu-offload.

Megatron's own offloading needs CUDA streams and Transformer Engine, and first makes its float32 weights on
the GPU. Here those never exist there: each gradient comes to the host, and its new values go back.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from megatron_opdv.config.settings import Settings
from megatron_opdv.training.optimizer.shards import buffers_of, make_shards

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

    def step(self, lr: float) -> None:
        settings = self._settings
        for shard, *moments in zip(self.shards, *self._moments.values(), strict=True):
            decay = settings.weight_decay if shard.parameter.dim() > 1 else 0.0  # as in Megatron
            whole = shard.gradient, shard.of(shard.parameter), shard.master, *moments
            for gradient, values, *state in zip(*(each.split(_PIECE) for each in whole), strict=True):
                self._adamw(self._buffer[: len(gradient)].copy_(gradient), state, lr, decay)
                values.copy_(state[0])
        self._updates += 1
        if settings.layout.use_distributed_optimizer and not settings.layout.overlap_param_gather:
            self._ddp.start_param_sync()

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
        low, high = 0, parameter.numel()
        if self._settings.layout.use_distributed_optimizer:
            (buffer,) = (each for each in buffers_of(self._ddp) if parameter in each.param_index_map)
            start, _, bucket = buffer.param_index_map[parameter]
            (first, last), group = buffer.bucket_indices[bucket], buffer.data_parallel_group
            size = (last - first) // group.size()
            low, high = (max(0, first + rank * size - start) for rank in (group.rank(), group.rank() + 1))
        return low, parameter.detach().view(-1)[low:high].to("cpu", torch.float32, copy=True)
