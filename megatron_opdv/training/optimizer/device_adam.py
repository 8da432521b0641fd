"""Megatron's optimizers, with their state beside the parameters. Experts have one of their own."""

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
            self._megatron = get_megatron_optimizer(_optimizer_config(settings), [ddp])
        self._chained = [each for each in self._megatron.chained_optimizers if not each.is_stub_optimizer]
        self._adams = [each.optimizer for each in self._chained]
        for each in self._chained:
            each.init_state_fn(each.optimizer, each.config)
            for group in each.optimizer.param_groups:  # Megatron leaves this to its scheduler
                group["weight_decay"] = settings.weight_decay * group["wd_mult"]
        self.shards = make_shards(ddp.module, settings.layout, self._own_stretches(ddp).__getitem__)

    def moments(self, name: str) -> list[Tensor]:
        state = {master: each for adam in self._adams for master, each in adam.state.items()}
        return [state[shard.master][name] if shard.master.numel() else shard.master for shard in self.shards]

    def set_updates(self, updates: int) -> None:
        for adam, group in [(each, own) for each in self._adams for own in each.param_groups]:
            if not isinstance(adam, torch.optim.Adam | torch.optim.AdamW):
                group["step"] = updates  # where Transformer Engine and Apex keep it
                continue
            group["fused"] = True
            for master in group["params"]:
                adam.state[master]["step"] = torch.tensor(float(updates), device=master.device)

    def step(self, lr: float) -> None:
        for group in chain(*(adam.param_groups for adam in self._adams)):
            group["lr"] = lr
        self._megatron.prepare_grads()
        self._megatron.step_with_ready_grads()
        self._megatron.zero_grad()

    def _own_stretches(self, ddp: Any) -> dict[Tensor, tuple[int, Tensor]]:
        if not ddp.ddp_config.use_distributed_optimizer:
            return {each: (0, getattr(each, "main_param", each)) for each in ddp.parameters()}
        stretches = {each: (0, each.new_empty(0, dtype=torch.float32)) for each in ddp.parameters()}
        for megatron in self._chained:
            own = chain(*megatron.model_fp32_groups, *megatron.model_float16_groups)
            masters = chain(*megatron.shard_fp32_groups, *megatron.shard_fp32_from_float16_groups)
            for each, master in zip(own, masters, strict=True):
                stretches[each] = megatron._get_model_param_range_map(each)["param"].start, master
        return stretches


def _optimizer_config(settings: Settings) -> OptimizerConfig:
    names = "lr", "min_lr", "weight_decay", "adam_beta1", "adam_beta2", "adam_eps"
    return OptimizerConfig(
        bf16=settings.layout.bf16,
        params_dtype=torch.bfloat16 if settings.layout.bf16 else torch.float32,
        use_distributed_optimizer=settings.layout.use_distributed_optimizer,
        overlap_param_gather=settings.layout.overlap_param_gather,
        **{name: getattr(settings, name) for name in names},
    )
