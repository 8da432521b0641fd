"""Finds, with the planner's estimate, the flags under which a tuning fits its GPU."""

import torch

from megatron_opdv.config.parser import merge_flags
from megatron_opdv.config.settings import Settings
from megatron_opdv.gpu import has_gpu
from megatron_opdv.models.hub import HfModel
from megatron_opdv.training.planning.advice import fits
from megatron_opdv.training.planning.budget import free_memory_by_stage
from megatron_opdv.training.planning.footprint import GIB
from megatron_opdv.training.planning.plan import plan_dry_run
from megatron_opdv.tuning.recipe import Flags, adapter_flags

_SMALL_PACK = 2048  # tokens


def flags_that_fit(flags: Flags, given: Flags, model: HfModel) -> Flags:
    """Return the further flags with which the run fits the GPU, or one of --gpu-memory-gb.

    It adds `_savings` one after another until the estimate fits. If it never does, all are returned, and the
    trainer says what else would help. A CPU needs none.

    Args:
        flags: All the run's flags so far.
        given: Those of them that are the user's, and stay as they are.
    """
    memory_gb = flags.get("gpu_memory_gb")
    if memory_gb is None:
        if not has_gpu():
            return {}
        free_bytes, _ = torch.cuda.mem_get_info()
        memory_gb = free_bytes / GIB

    added: Flags = {}
    for saving in [{}, *_savings(flags, model)]:
        added |= saving
        settings = Settings(**merge_flags(flags, added, given, {"gpu_memory_gb": memory_gb}))
        workload = plan_dry_run(settings).workload
        if fits(workload, free_memory_by_stage(settings, None)):
            break
    return added


def _savings(flags: Flags, model: HfModel) -> list[Flags]:
    """Return the ways to save memory. Those that leave the result as it is come first.

    They are recomputation, smaller packed micro-batches, and adapters. The first and the last are left out if
    `flags` already settles them.
    """
    savings: list[Flags] = []
    if not any(name.startswith("recompute_") for name in flags):
        savings.append({"recompute_as_needed": True})
    savings.append({"max_tokens_per_pack": _SMALL_PACK})
    if "lora_rank" not in flags and "lora_init" not in flags:
        savings.append(adapter_flags(model))
    return savings
