"""Megatron's optimizers, with their state beside the parameters. Experts have one of their own.

A shard is this rank's part of a trained parameter, and its master is the optimizer's float32 copy of that
part.
"""

from itertools import chain
from typing import Any

import torch
from megatron.core.optimizer import (
    OptimizerConfig,
    ParamKey,
    ParamPredicate,
    get_megatron_optimizer,
    get_standard_config_overrides,
)
from torch import Tensor

from megatron_opdv.config.settings import Settings
from megatron_opdv.distributed.device import cuda_type_names
from megatron_opdv.models.vlm import VisionLanguageModel
from megatron_opdv.training.optimizer.shards import make_shards


class DeviceAdam:
    """An `Adam` whose master weights and moments are on the parameters' device.

    Args:
        ddp: Megatron's DistributedDataParallel around the model.
    """

    def __init__(self, ddp: Any, settings: Settings) -> None:
        config = _optimizer_config(settings)
        overrides = get_standard_config_overrides(config) | _encoder_override(ddp.module, settings)
        with cuda_type_names(ddp.parameters()):
            self._megatron = get_megatron_optimizer(config, [ddp], overrides)
        # Each of Megatron's optimizers wraps an Adam: PyTorch's, Transformer Engine's or Apex's.
        self._wrappers = [
            wrapper for wrapper in self._megatron.chained_optimizers if not wrapper.is_stub_optimizer
        ]
        self._adams = [wrapper.optimizer for wrapper in self._wrappers]
        for wrapper in self._wrappers:
            # Allocate the moments now, so that a checkpoint can be loaded into them before any step.
            wrapper.init_state_fn(wrapper.optimizer, wrapper.config)
            for group in wrapper.optimizer.param_groups:  # Megatron leaves this to its scheduler
                group["weight_decay"] = settings.weight_decay * group["wd_mult"]
        masters = self._masters(ddp)
        self.shards = make_shards(ddp.module, settings.layout, lambda parameter: masters[parameter])

    def moments(self, name: str) -> list[Tensor]:
        """Return "exp_avg" or "exp_avg_sq" for each shard. An empty shard gets an empty tensor."""
        state = {}
        for adam in self._adams:
            state.update(adam.state)
        return [state[shard.master][name] if shard.master.numel() else shard.master for shard in self.shards]

    def set_updates(self, updates: int) -> None:
        """Set the number of updates so far, which the bias correction reads.

        It also switches PyTorch's own Adam to its fused kernel, which keeps each count on its parameter's
        device.
        """
        for adam in self._adams:
            for group in adam.param_groups:
                if not isinstance(adam, torch.optim.Adam | torch.optim.AdamW):
                    group["step"] = updates  # where Transformer Engine and Apex keep it
                    continue
                group["fused"] = True
                for master in group["params"]:
                    adam.state[master]["step"] = torch.tensor(float(updates), device=master.device)

    def step(self, lr: float) -> None:
        """Update the master weights, and write them to the parameters."""
        for adam in self._adams:
            for group in adam.param_groups:
                group["lr"] = lr * group["lr_mult"]
        self._megatron.prepare_grads()
        self._megatron.step_with_ready_grads()
        self._megatron.zero_grad()

    def _masters(self, ddp: Any) -> dict[Tensor, tuple[int, Tensor]]:
        """Find each parameter's float32 master weights in Megatron's optimizers.

        Returns:
            By parameter: the index at which this rank's shard starts in the flattened parameter, and
            the shard.
        """
        masters = {}
        if not ddp.ddp_config.use_distributed_optimizer:
            for parameter in ddp.parameters():
                masters[parameter] = (0, getattr(parameter, "main_param", parameter))
            return masters

        for parameter in ddp.parameters():  # it stays empty if other ranks hold the whole parameter
            masters[parameter] = (0, parameter.new_empty(0, dtype=torch.float32))
        for wrapper in self._wrappers:
            parameters = chain(*wrapper.model_fp32_groups, *wrapper.model_float16_groups)
            shards = chain(*wrapper.shard_fp32_groups, *wrapper.shard_fp32_from_float16_groups)
            for parameter, master in zip(parameters, shards, strict=True):
                start = wrapper._get_model_param_range_map(parameter)["param"].start
                masters[parameter] = (start, master)
        return masters


def _optimizer_config(settings: Settings) -> OptimizerConfig:
    """Return Megatron's optimizer config for the run's precision, sharding and AdamW flags."""
    layout = settings.layout
    return OptimizerConfig(
        bf16=layout.bf16,
        params_dtype=torch.bfloat16 if layout.bf16 else torch.float32,
        use_distributed_optimizer=layout.use_distributed_optimizer,
        overlap_param_gather=layout.overlap_param_gather,
        lr=settings.lr,
        min_lr=settings.min_lr,
        weight_decay=settings.weight_decay,
        adam_beta1=settings.adam_beta1,
        adam_beta2=settings.adam_beta2,
        adam_eps=settings.adam_eps,
    )


def _encoder_override(model: VisionLanguageModel, settings: Settings) -> dict[ParamKey, dict[str, float]]:
    """Return what has Megatron put the encoder's parameters in groups of their own, with their `lr_mult`."""
    encoder = {parameter for rule, parameter in model.mapped_parameters() if rule.in_encoder}
    in_encoder = ParamPredicate(name="in_encoder", fn=lambda parameter: parameter in encoder)
    return {ParamKey(predicate=in_encoder): {"lr_mult": settings.encoder_lr_scale}}
