"""Megatron's optimizer, with its state beside the parameters."""

import math
from itertools import chain
from typing import Any

import torch
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from megatron_opdv.config.settings import Settings
from megatron_opdv.distributed.device import cuda_type_names
from megatron_opdv.training.optimizer.shards import make_shards


class DeviceAdam:
    def __init__(self, ddp: Any, settings: Settings) -> None:
        with cuda_type_names(ddp.parameters()):
            (self._megatron,) = get_megatron_optimizer(_optimizer_config(settings), [ddp]).chained_optimizers
        self._adam, self._clip = self._megatron.optimizer, settings.clip_grad
        self._megatron.init_state_fn(self._adam, self._megatron.config)
        self.shards = make_shards(ddp.module, settings.layout, self._own_stretches(ddp).__getitem__)

    def moments(self, name: str) -> list[Tensor]:
        masters = (shard.master for shard in self.shards)
        return [self._adam.state[master][name] if master.numel() else master for master in masters]

    def set_updates(self, updates: int) -> None:
        for group in self._adam.param_groups:
            if not isinstance(self._adam, torch.optim.Adam | torch.optim.AdamW):
                group["step"] = updates  # where Transformer Engine and Apex keep it
                continue
            group["fused"] = True
            for master in group["params"]:
                self._adam.state[master]["step"] = torch.tensor(float(updates), device=master.device)

    def step(self, lr: float) -> float:
        for group in self._adam.param_groups:
            group["lr"] = lr
        self._megatron.prepare_grads()
        norm = float(self._megatron.clip_grad_norm(self._clip))
        if math.isfinite(norm):
            self._megatron.step_with_ready_grads()
        self._megatron.zero_grad()
        return norm

    def _own_stretches(self, ddp: Any) -> dict[Tensor, tuple[int, Tensor]]:
        megatron, parameters = self._megatron, list(ddp.parameters())
        if not megatron.config.use_distributed_optimizer:
            return {each: (0, getattr(each, "main_param", each)) for each in parameters}
        stretches = {each: (0, each.new_empty(0, dtype=torch.float32)) for each in parameters}
        own = chain(*megatron.model_fp32_groups, *megatron.model_float16_groups)
        masters = chain(*megatron.shard_fp32_groups, *megatron.shard_fp32_from_float16_groups)
        for each, master in zip(own, masters, strict=True):
            stretches[each] = megatron._get_model_param_range_map(each)["param"].start, master
        return stretches


def _optimizer_config(settings: Settings) -> OptimizerConfig:
    names = "lr", "min_lr", "weight_decay", "adam_beta1", "adam_beta2", "adam_eps", "clip_grad"
    return OptimizerConfig(
        bf16=settings.layout.bf16,
        params_dtype=torch.bfloat16 if settings.layout.bf16 else torch.float32,
        use_distributed_optimizer=settings.layout.use_distributed_optimizer,
        overlap_param_gather=settings.layout.overlap_param_gather,
        **{name: getattr(settings, name) for name in names},
    )
