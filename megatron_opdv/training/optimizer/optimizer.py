"""Megatron's DDP and learning-rate schedule, and AdamW, around the parameters that train.

A shard is this rank's part of a trained parameter, and its master weights are the float32 values of that
part.
"""

import math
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

from megatron_opdv.config.layout import Layout
from megatron_opdv.config.settings import Settings
from megatron_opdv.distributed.dims import ParallelDims
from megatron_opdv.distributed.grad_reduce import OrderedReduction
from megatron_opdv.models.hub import HfModel
from megatron_opdv.models.vlm import VisionLanguageModel
from megatron_opdv.models.weights import read_initial_values
from megatron_opdv.training.optimizer.device_adam import DeviceAdam
from megatron_opdv.training.optimizer.host_adam import HostAdam
from megatron_opdv.training.optimizer.shards import MOMENTS, Adam, StateDict, buffers_of, write_shards

_CLIP_EPS = 1e-6  # as in Megatron and PyTorch


class Optimizer:
    """Reduces, clips and applies a model's gradients. Every rank makes every call.

    Args:
        source: The model's Hugging Face folder, from which a bf16 model's float32 master weights are read.

    Attributes:
        ddp: Megatron's DistributedDataParallel around the model. Backward passes must go through it.
        shards: This rank's shard of each parameter that trains.
        sharded: Whether other ranks hold other shards of the same parameters.
        updates: The number of steps that have been applied.
    """

    def __init__(self, model: VisionLanguageModel, settings: Settings, source: HfModel) -> None:
        layout = settings.layout
        self._settings = settings
        model.config.finalize_model_grads_func = finalize_model_grads
        self.ddp = _wrap_in_ddp(model, layout)
        self._reductions = []  # these start the buckets' gradient reductions, in one order on all replicas
        if layout.overlap_grad_reduce:
            self._reductions.append(OrderedReduction(self.ddp.bucket_groups))
            self._reductions.append(OrderedReduction(self.ddp.expert_parallel_bucket_groups))
        self._gathering = False  # whether other replicas' shards of the last update are still on their way

        adam_class = HostAdam if layout.optimizer_cpu_offload else DeviceAdam
        self._adam: Adam = adam_class(self.ddp, settings)
        self._schedule = _lr_schedule(settings)
        self.shards = self._adam.shards
        copies = max(buffer.data_parallel_group.size() for buffer in buffers_of(self.ddp))
        self.sharded = layout.use_distributed_optimizer and copies > 1
        if layout.bf16:  # the files may be float32, so read the master weights from them and not from bf16
            for shard in self.shards:
                read_initial_values(model, source, shard.rule, shard.master.detach().view(-1), shard.start)
        self.set_updates(updates=0)

    @property
    def lr(self) -> float:
        """The learning rate of the next update."""
        return float(self._schedule.get_lr({}))

    def state_dict(self) -> StateDict:
        """Return the float32 tensors that a checkpoint holds: the master weights and Adam's moments."""
        self.wait()  # without bf16, the master weights are the parameters, which an all-gather may be writing
        state = {"student": [shard.master for shard in self.shards]}
        for name in MOMENTS:
            state[name] = self._adam.moments(name)
        return state

    def write_parameters(self) -> None:
        """Set the parameters from the master weights, after those were loaded."""
        masters = [shard.master for shard in self.shards]
        parameters = [shard.parameter for shard in self.shards]
        write_shards(self.shards, masters, parameters)
        if self.sharded:
            self.ddp.start_param_sync(force_sync=True)

    def wait(self) -> None:
        """Wait until the parameters have all of the last update, with --overlap-param-gather."""
        if not self._gathering:
            return
        for group in [*self.ddp.bucket_groups, *self.ddp.expert_parallel_bucket_groups]:
            group.finish_param_sync(skip_next_bucket_dispatch=True)
        self._gathering = False

    def set_updates(self, updates: int) -> None:
        """Put the schedule and Adam's bias correction where this many updates leave them."""
        self.updates = updates
        self._schedule.num_steps = updates
        self._adam.set_updates(updates)

    def zero_gradients(self) -> None:
        """Prepare for a step's first forward pass."""
        self.wait()
        for reduction in self._reductions:
            reduction.reset()
        self.ddp.zero_grad_buffer()

    @torch.no_grad()
    def step(self) -> float:
        """Clip the gradient and apply it, unless it is not finite. Return its norm, the same on all ranks.

        An applied step also advances the learning rate. With --overlap-param-gather it starts the all-gather
        of the new weights, which `wait` ends.
        """
        shards = [shard for shard in self.shards if shard.master.numel()]
        # The norm is over all ranks, so a shard that another rank also holds must count only once.
        counted = [shard.gradient for shard in shards if not shard.is_copy]
        norm = float(get_grad_norm_fp32(counted, grad_stats_parallel_group=dist.group.WORLD))
        if not math.isfinite(norm):
            return norm

        max_norm = self._settings.clip_grad
        if shards and 0 < max_norm < norm + _CLIP_EPS:
            torch._foreach_mul_([shard.gradient for shard in shards], max_norm / (norm + _CLIP_EPS))
        self._adam.step(self.lr)
        if self._settings.layout.overlap_param_gather:
            self.ddp.start_param_sync()
            self._gathering = True
        self.updates += 1
        self._schedule.num_steps = self.updates
        return norm


def _wrap_in_ddp(model: VisionLanguageModel, layout: Layout) -> Any:
    """Megatron's DistributedDataParallel around the model, with float32 gradient buffers."""
    dims = model.dims
    bucket_size = _bucket_size(layout, dims)
    config = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        use_distributed_optimizer=layout.use_distributed_optimizer,
        overlap_grad_reduce=layout.overlap_grad_reduce,
        overlap_param_gather=layout.overlap_param_gather,
        bucket_size=bucket_size,
    )
    buffer_layout = None
    if layout.use_distributed_optimizer:
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        buffer_layout = DistributedOptimizer.compute_full_param_layout(
            trained, bucket_size, dims.data_and_context.size(), config, dims.expert_data.size()
        )
    ddp = DistributedDataParallel(model.config, config, model, full_param_layout=buffer_layout)
    if layout.overlap_param_gather:
        # DDP would wait for each weight's all-gather in its module's forward hook. But the loss reads the
        # head's weight without calling that module, so no hook would run. `Optimizer.wait` waits instead.
        ddp.disable_forward_pre_hook(param_sync=False)
    return ddp


def _bucket_size(layout: Layout, dims: ParallelDims) -> int | None:
    """The elements of a gradient bucket, by default as in Megatron; or None for a single bucket."""
    # As in Megatron, only the first pipeline stage has several buckets. The others end their backward
    # passes earlier, and reduce their gradients while it is still working.
    if not layout.overlap_grad_reduce or not dims.first_stage:
        return None
    return layout.ddp_bucket_size or max(40_000_000, 1_000_000 * dims.data_and_context.size())


def _lr_schedule(settings: Settings) -> OptimizerParamScheduler:
    """Return Megatron's learning-rate scheduler for the run, counted in steps and with no optimizer."""
    return OptimizerParamScheduler(
        SimpleNamespace(param_groups=[]),  # it is only asked for the rate
        init_lr=settings.lr_warmup_init,
        max_lr=settings.lr,
        min_lr=settings.lr if settings.lr_decay_style == "constant" else settings.min_lr,
        lr_warmup_steps=settings.warmup_steps,
        # Megatron requires the decay to end after the warm-up.
        lr_decay_steps=max(settings.lr_decay_iters or settings.train_iters, settings.warmup_steps + 1),
        lr_decay_style=settings.lr_decay_style,
        start_wd=settings.weight_decay,
        end_wd=settings.weight_decay,
        wd_incr_steps=settings.train_iters,
        wd_incr_style="constant",
    )
