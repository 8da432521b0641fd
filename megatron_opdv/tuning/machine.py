"""Finds, with the planner's estimate, the flags under which a tuning fits its machine."""

import logging
import operator
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate

import torch

from megatron_opdv.config.parser import merge_flags
from megatron_opdv.config.settings import Settings
from megatron_opdv.errors import UserError
from megatron_opdv.gpu import has_gpu, host_memory
from megatron_opdv.models.families.registry import family_of
from megatron_opdv.models.hub import HfModel
from megatron_opdv.models.precision import element_bytes
from megatron_opdv.training.planning.advice import fits
from megatron_opdv.training.planning.budget import free_memory_by_stage
from megatron_opdv.training.planning.footprint import GIB, parameter_count, planned_free_memory
from megatron_opdv.training.planning.plan import plan_dry_run
from megatron_opdv.tuning.recipe import Flags, adapter_flags

log = logging.getLogger(__name__)

_SMALL_PACK = 2048  # tokens
# A CPU run that trains all weights peaks at about 42 bytes a parameter. The rest is for other programs.
_HOST_BYTES_PER_PARAMETER = 48


def weights_fit(settings: Settings, model: HfModel) -> bool:
    """Return whether the model's unquantised weights alone fit the GPU, or one of --gpu-memory-gb."""
    memory_gb = _memory_gb(settings.gpu_memory_gb)
    free = planned_free_memory(replace(settings, gpu_memory_gb=memory_gb))
    if free is None:
        return True
    return element_bytes(settings.layout) * parameter_count(family_of(model.config)) <= free


def all_weights_can_train(flags: Flags, given: Flags, model: HfModel) -> bool:
    """Return whether the run fits with no adapters: on the GPU, one of --gpu-memory-gb, or else the host.

    Args:
        flags: All the run's flags so far.
        given: Those of them that are the user's.
    """
    memory_gb = _memory_gb(flags.get("gpu_memory_gb"))
    if memory_gb is None:
        return _HOST_BYTES_PER_PARAMETER * parameter_count(family_of(model.config)) <= host_memory()
    candidates = _accumulated(_exact_savings(flags))
    return any(_fits(merge_flags(flags, added, given), memory_gb) for added in candidates)


def flags_that_fit(flags: Flags, given: Flags, model: HfModel) -> Flags:
    """Return the further flags with which the run fits the GPU, or one of --gpu-memory-gb.

    It adds `_exact_savings`, and then adapters, until the estimate fits. If it never does, all are returned,
    with --load-in-4bit if that makes it fit. Otherwise the trainer says what else would help. A CPU needs
    none.

    Args:
        flags: All the run's flags so far.
        given: Those of them that are the user's, and stay as they are.
    """
    memory_gb = _memory_gb(flags.get("gpu_memory_gb"))
    if memory_gb is None:
        return {}

    savings = _exact_savings(flags)
    if "lora_rank" not in flags and "lora_init" not in flags:
        savings.append(adapter_flags(model))
    for added in _accumulated(savings):
        if _fits(merge_flags(flags, added, given), memory_gb):
            return added

    in_four_bits = added | {"load_in_4bit": True}
    with suppress(UserError):  # the run takes no 4 bits: it has servers, or the model has experts
        if _fits(merge_flags(flags, in_four_bits, given), memory_gb):
            log.warning(
                "Only in 4 bits does the run fit the GPU's %.1f GiB. They change the model's answers a "
                "little, and the export has the unquantised weights.",
                memory_gb,
            )
            return in_four_bits
    return added


def _memory_gb(flag_value: float | None) -> float | None:
    """Return the GiB to plan for: --gpu-memory-gb, or else what the GPU has free. A CPU has no limit."""
    if flag_value is not None or not has_gpu():
        return flag_value
    free_bytes, _ = torch.cuda.mem_get_info()
    return free_bytes / GIB


def _fits(flags: Flags, memory_gb: float) -> bool:
    """Whether the planner's estimate for a run with these flags fits a GPU of `memory_gb` GiB."""
    settings = Settings(**flags | {"gpu_memory_gb": memory_gb})
    return fits(plan_dry_run(settings).workload, free_memory_by_stage(settings, None))


def _exact_savings(flags: Flags) -> list[Flags]:
    """Return the ways to save memory that leave the result as it is.

    They are recomputation, unless `flags` already settles that, and smaller packed micro-batches.
    """
    savings: list[Flags] = []
    if not any(name.startswith("recompute_") for name in flags):
        savings.append({"recompute_as_needed": True})
    savings.append({"max_tokens_per_pack": _SMALL_PACK})
    return savings


def _accumulated(savings: list[Flags]) -> Iterator[Flags]:
    """Yield no flags, then those of the first saving, then those of the first two, and so on."""
    return accumulate(savings, operator.or_, initial={})
