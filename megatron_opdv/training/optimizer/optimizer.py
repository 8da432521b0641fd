"""Megatron's DDP and learning-rate schedule, and AdamW, around the parameters that train."""

import math
from itertools import chain
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import DistributedOptimizer
from megatron.core.optimizer.clip_grads import get_grad_norm_fp32
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from megatron_opdv.config.settings import Settings
from megatron_opdv.distributed.dims import ParallelDims
from megatron_opdv.distributed.grad_reduce import OrderedReduction
from megatron_opdv.models.hub import HfModel
from megatron_opdv.models.vlm import VisionLanguageModel
from megatron_opdv.models.weights import read_initial_values
from megatron_opdv.training.optimizer.device_adam import DeviceAdam
from megatron_opdv.training.optimizer.host_adam import HostAdam
from megatron_opdv.training.optimizer.shards import Adam, StateDict, buffers_of, write_own

_CLIP_EPS = 1e-6  # as in Megatron and PyTorch


class Optimizer:
    def __init__(self, model: VisionLanguageModel, settings: Settings, source: HfModel) -> None:
        self._settings, dims = settings, model.dims
        model.config.finalize_model_grads_func = finalize_model_grads
        self.ddp = _wrap(model, settings, dims)
        self._bucket_groups = self.ddp.bucket_groups, self.ddp.expert_parallel_bucket_groups
        self._reductions = (
            [*map(OrderedReduction, self._bucket_groups)] if settings.layout.overlap_grad_reduce else []
        )
        self._gathering = False  # whether other replicas' shards of the last update are still on their way
        self._adam: Adam = (HostAdam if settings.layout.optimizer_cpu_offload else DeviceAdam)(
            self.ddp, settings
        )
        self._schedule, self.shards = _schedule(settings), self._adam.shards
        copies = max(each.data_parallel_group.size() for each in buffers_of(self.ddp))
        self.sharded = settings.layout.use_distributed_optimizer and copies > 1
        if settings.layout.bf16:  # the source may be more exact than the parameters
            for shard in self.shards:
                read_initial_values(model, source, shard.rule, shard.master.detach().view(-1), shard.start)
        self.set_updates(0)

    @property
    def lr(self) -> float:
        return float(self._schedule.get_lr({}))

    def state_dict(self) -> StateDict:
        """Float32 tensors that a checkpoint holds, one for each shard."""
        self.wait()  # in float32 they lie in the buffers that are being gathered
        moments = {name: self._adam.moments(name) for name in ("exp_avg", "exp_avg_sq")}
        return {"student": [shard.master for shard in self.shards], **moments}

    def write_parameters(self) -> None:
        """Set the parameters from the master weights, after those were loaded."""
        masters, parameters = zip(*((shard.master, shard.parameter) for shard in self.shards), strict=True)
        write_own(self.shards, masters, parameters)
        if self.sharded:
            self.ddp.start_param_sync(force_sync=True)

    def wait(self) -> None:
        """Until the parameters have all of the last update."""
        for group in chain(*self._bucket_groups) if self._gathering else ():
            group.finish_param_sync(skip_next_bucket_dispatch=True)
        self._gathering = False

    def set_updates(self, updates: int) -> None:
        """Put the schedule and Adam's bias correction where this many updates leave them."""
        self.updates = self._schedule.num_steps = updates
        self._adam.set_updates(updates)

    def zero_gradients(self) -> None:
        self.wait()
        for reduction in self._reductions:
            reduction.reset()
        self.ddp.zero_grad_buffer()

    @torch.no_grad()
    def step(self) -> float:
        """Clip the gradient and step, unless it is not finite. Return its norm, which all ranks agree on."""
        shards, limit = [shard for shard in self.shards if shard.master.numel()], self._settings.clip_grad
        counted = [shard.gradient for shard in shards if not shard.is_copy]
        norm = float(get_grad_norm_fp32(counted, grad_stats_parallel_group=dist.group.WORLD))
        if math.isfinite(norm):
            if shards and 0 < limit < norm + _CLIP_EPS:
                torch._foreach_mul_([shard.gradient for shard in shards], limit / (norm + _CLIP_EPS))
            self._adam.step(self.lr)
            if self._settings.layout.overlap_param_gather:
                self.ddp.start_param_sync()
                self._gathering = True
            self.updates = self._schedule.num_steps = self.updates + 1
        return norm


def _wrap(model: VisionLanguageModel, settings: Settings, dims: ParallelDims) -> Any:
    layout = settings.layout
    # As in Megatron, only a first stage has several buckets: the others have time to spare as it finishes.
    in_buckets = layout.overlap_grad_reduce and dims.first_stage
    size = (
        (layout.ddp_bucket_size or max(40_000_000, 1_000_000 * dims.data_and_context.size()))
        if in_buckets
        else None
    )
    config = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        use_distributed_optimizer=layout.use_distributed_optimizer,
        overlap_grad_reduce=layout.overlap_grad_reduce,
        overlap_param_gather=layout.overlap_param_gather,
        bucket_size=size,
    )
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    places = (
        DistributedOptimizer.compute_full_param_layout(
            trained, size, dims.data_and_context.size(), config, dims.expert_data.size()
        )
        if layout.use_distributed_optimizer
        else None
    )
    ddp = DistributedDataParallel(model.config, config, model, full_param_layout=places)
    if layout.overlap_param_gather:
        # DDP would wait for each weight in a forward hook. The loss reads the head with none, so we wait.
        ddp.disable_forward_pre_hook(param_sync=False)
    return ddp


def _schedule(settings: Settings) -> OptimizerParamScheduler:
    return OptimizerParamScheduler(
        SimpleNamespace(param_groups=[]),  # it is only asked for the rate
        init_lr=settings.lr_warmup_init,
        max_lr=settings.lr,
        min_lr=settings.lr if settings.lr_decay_style == "constant" else settings.min_lr,
        lr_warmup_steps=settings.warmup_steps,
        lr_decay_steps=max(settings.lr_decay_iters or settings.train_iters, settings.warmup_steps + 1),
        lr_decay_style=settings.lr_decay_style,
        start_wd=settings.weight_decay,
        end_wd=settings.weight_decay,
        wd_incr_steps=settings.train_iters,
        wd_incr_style="constant",
    )
