"""AdamW in host memory, for --optimizer-cpu-offload.

Megatron's own offloading needs CUDA streams and Transformer Engine, and first makes its float32 weights on
the GPU. Here those never exist there: each gradient comes to the host, and its new values go back.

A shard is this rank's part of a trained parameter, and its master is the float32 copy of that part.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from megatron_opdv.config.settings import Settings
from megatron_opdv.training.optimizer.shards import MOMENTS, Shard, buffers_of, make_shards

_CHUNK = 2**25  # elements that travel at once, through one pinned buffer


class HostAdam:
    """An `Adam` whose master weights and moments are in host memory.

    Args:
        ddp: Megatron's DistributedDataParallel around the model.
    """

    def __init__(self, ddp: Any, settings: Settings) -> None:
        self._ddp = ddp
        self._settings = settings
        self._updates = 0
        self.shards = make_shards(ddp.module, settings.layout, self._master_of)
        self._moments = {}
        for name in MOMENTS:
            self._moments[name] = [torch.zeros_like(shard.master) for shard in self.shards]
        largest_shard = max(shard.master.numel() for shard in self.shards)
        on_gpu = ddp.module.device.type == "cuda"
        self._gradient_buffer = torch.empty(min(_CHUNK, largest_shard), pin_memory=on_gpu)

    def moments(self, name: str) -> list[Tensor]:
        """Return "exp_avg" or "exp_avg_sq" for each shard."""
        return self._moments[name]

    def set_updates(self, updates: int) -> None:
        """Set the number of updates so far, which the bias correction reads."""
        self._updates = updates

    def step(self, lr: float) -> None:
        """Update the master weights, and write them to the parameters."""
        for index, shard in enumerate(self.shards):
            self._update(shard, self._moments["exp_avg"][index], self._moments["exp_avg_sq"][index], lr)
        self._updates += 1
        layout = self._settings.layout
        # All-gather the other ranks' shards. With --overlap-param-gather, `Optimizer.step` starts that.
        if layout.use_distributed_optimizer and not layout.overlap_param_gather:
            self._ddp.start_param_sync()

    def _update(self, shard: Shard, exp_avg: Tensor, exp_avg_sq: Tensor, lr: float) -> None:
        """Apply AdamW to one shard, a chunk at a time."""
        settings = self._settings
        if shard.rule.in_encoder:
            lr *= settings.encoder_lr_scale
        weight_decay = settings.weight_decay if shard.parameter.dim() > 1 else 0.0  # as in Megatron
        for start in range(0, shard.master.numel(), _CHUNK):
            chunk = slice(start, start + _CHUNK)
            master = shard.master[chunk]
            gradient = self._gradient_buffer[: len(master)]
            gradient.copy_(shard.gradient[chunk])
            adamw(
                params=[master],
                grads=[gradient],
                exp_avgs=[exp_avg[chunk]],
                exp_avg_sqs=[exp_avg_sq[chunk]],
                max_exp_avg_sqs=[],
                state_steps=[torch.tensor(float(self._updates))],
                lr=lr,
                beta1=settings.adam_beta1,
                beta2=settings.adam_beta2,
                eps=settings.adam_eps,
                weight_decay=weight_decay,
                fused=True,
                amsgrad=False,
                maximize=False,
            )
            shard.slice_of(shard.parameter)[chunk].copy_(master)

    def _master_of(self, parameter: Tensor) -> tuple[int, Tensor]:
        """The start of this rank's shard of `parameter`, and a float32 copy of that shard on the host."""
        start = 0
        end = parameter.numel()
        if self._settings.layout.use_distributed_optimizer:
            start, end = self._shard_range(parameter)
        return start, parameter.detach().view(-1)[start:end].to("cpu", torch.float32, copy=True)

    def _shard_range(self, parameter: Tensor) -> tuple[int, int]:
        """This rank's equal part of the parameter's DDP bucket, counted from the parameter's first element.

        It may reach past the parameter's end.
        """
        (buffer,) = [buffer for buffer in buffers_of(self._ddp) if parameter in buffer.param_index_map]
        parameter_start, _, bucket = buffer.param_index_map[parameter]
        bucket_start, bucket_end = buffer.bucket_indices[bucket]
        group = buffer.data_parallel_group
        length = (bucket_end - bucket_start) // group.size()
        start = bucket_start + group.rank() * length - parameter_start
        return max(0, start), max(0, start + length)
