"""Whether a run fits its GPUs, and how it divides their memory between activations and the sampler.

The sampler draws the responses. It is "embedded" if it is the in-process generation engine, and "colocated"
if it is a vLLM server on the trainer's GPUs. "State" is all that stays allocated throughout a step. A pack is
a packed micro-batch.
"""

import gc
import logging
import math
import os
from typing import NamedTuple

import torch

from megatron_opdv.config.settings import Settings
from megatron_opdv.distributed.world import World
from megatron_opdv.errors import UserError
from megatron_opdv.gpu import host_memory
from megatron_opdv.rollout.embedded.engine import DEFAULT_BUDGET
from megatron_opdv.training.planning import footprint
from megatron_opdv.training.planning.activations import Activations, RecomputeAsNeeded
from megatron_opdv.training.planning.advice import advise
from megatron_opdv.training.planning.data import TrainingData
from megatron_opdv.training.planning.footprint import GIB, RESERVED, USABLE
from megatron_opdv.training.planning.workload import Workload

log = logging.getLogger(__name__)


class MemoryBudget(NamedTuple):
    """How a rank uses the memory that weights and optimizer state leave.

    Attributes:
        recompute: With --recompute-as-needed, what chooses the layers to recompute for each pack.
        sampler_bytes: For the embedded sampler's cache, or for a whole colocated server. Equal on all ranks.
        teacher_sampler_bytes: For the cache in which the teacher decodes, if it does. Equal on all ranks.
    """

    recompute: RecomputeAsNeeded | None
    sampler_bytes: float
    teacher_sampler_bytes: float


def budget_memory(workload: Workload, data: TrainingData, world: World) -> MemoryBudget:
    """Check that the run fits, and divide the free memory. Every rank calls this, before weights load.

    Raises:
        UserError: If weights and state alone exceed the GPU's memory, or offloaded state the host's.
    """
    settings = workload.settings
    stage = world.dims.pipeline.rank()
    free = free_memory_by_stage(settings, world)[stage]
    with world.failing_together():
        _check_gpu(workload, data, stage, free)
        _check_host(workload, stage)

    free_after_state = free - footprint.state(footprint.estimate(workload, stage))
    recompute = None
    if settings.layout.recompute_as_needed:
        recompute = RecomputeAsNeeded(Activations(workload.student, workload, stage), free_after_state)
    # A server's share covers its weights too. The embedded sampler's is only its cache: what its working
    # memory leaves, or a fixed default on a CPU, where `free` is infinite.
    if settings.colocate_rollouts:
        sampler_bytes = free_after_state
    elif free == math.inf:
        sampler_bytes = DEFAULT_BUDGET
    else:
        sampler_bytes = free_after_state - footprint.sampler_needs(workload, stage).working
    teacher_bytes: float = DEFAULT_BUDGET
    if free != math.inf:
        teacher_bytes = free_after_state - footprint.teacher_sampler_needs(workload, stage).working
    # All stages must batch alike.
    return MemoryBudget(recompute, min(world.all_gather(sampler_bytes)), min(world.all_gather(teacher_bytes)))


def free_memory_by_stage(settings: Settings, world: World | None) -> list[float]:
    """Return the bytes that tensors may take on each pipeline stage. A dry run has no `world`."""
    stages = settings.layout.pipeline_model_parallel_size
    if world is None:
        return [_free_memory(settings, torch.device("cpu"))] * stages
    # The fullest GPU of a stage counts: its tensor-parallel ranks must recompute the same layers.
    own = (world.dims.pipeline.rank(), _free_memory(settings, world.device))
    by_stage = [math.inf] * stages
    for stage, free in world.all_gather(own):
        by_stage[stage] = min(by_stage[stage], free)
    return by_stage


def check_dry_run(workload: Workload, data: TrainingData) -> None:
    """With --gpu-memory-gb, say that the run fits such a GPU, or raise a UserError with flags that would."""
    settings = workload.settings
    free = footprint.planned_free_memory(settings)
    if free is None:
        return
    for stage in range(settings.layout.pipeline_model_parallel_size):
        _check_gpu(workload, data, stage, free)
    log.info("It fits a GPU of %g GiB.", settings.gpu_memory_gb)


def _free_memory(settings: Settings, device: torch.device) -> float:
    """The bytes that tensors may take: by --gpu-memory-gb, else as measured. A CPU has no limit."""
    planned = footprint.planned_free_memory(settings)
    if planned is not None:
        return planned
    if device.type != "cuda":
        return math.inf
    gc.collect()  # reference cycles may still hold the tensors of an earlier run in this process
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    unused, _ = torch.cuda.mem_get_info(device)
    # Less a share for the allocator's fragmentation, and NCCL's and cuBLAS's buffers.
    return USABLE * (unused + cached) - RESERVED


def _check_gpu(workload: Workload, data: TrainingData, stage: int, free: float) -> None:
    """Check a pipeline stage's estimated memory against the `free` bytes of its GPU.

    If weights and optimizer state alone do not fit, raise UserError. If only the largest micro-batch may
    not fit, warn; a dry run raises then too.
    """
    sizes = footprint.estimate(workload, stage, free_memory=0)
    peak = footprint.peak(sizes)
    if peak <= free:
        return
    state = footprint.state(sizes)
    message = (
        f"stage {stage} needs about {peak / GIB:.1f} GiB with its fullest pack, {state / GIB:.1f} of them "
        f"for weights and state, and the GPU has room for {max(0, free) / GIB:.1f}. "
        f"{advise(workload, data, free)}"
    )
    # Undo `_free_memory`'s safety margins, so that only a run which is sure to fail is refused.
    free_without_margins = (free + RESERVED) / USABLE
    cannot_fit = state > free_without_margins
    if workload.settings.dry_run or cannot_fit:
        raise UserError(message)
    log.warning("%s", message)


def _check_host(workload: Workload, stage: int) -> None:
    """Check what the ranks on this node would keep in host memory against all that it has.

    If the state of --optimizer-cpu-offload and --async-save does not fit, raise UserError. If it does, but
    not with the teacher's hidden states, only warn: most responses end before their limit.
    """
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    total = host_memory()
    needed = footprint.host_state_bytes(workload, stage) * local_ranks
    if needed <= total:
        most_needed = footprint.host_bytes(workload, stage) * local_ranks
        if most_needed > total:
            log.warning(
                "If every response reaches its limit, the run needs about %.0f GiB of host memory with the "
                "teacher's hidden states, and this machine has %.0f. Lower --global-batch-size or "
                "--max-response-length.",
                most_needed / GIB,
                total / GIB,
            )
        return
    if workload.settings.async_save:
        flag = "--async-save"
        fix = "Remove that flag (in a Slurm recipe, set ASYNC_SAVE=0)."
    else:
        flag = "--optimizer-cpu-offload"
        fix = "Train adapters with --lora-rank instead."
    raise UserError(
        f"with {flag} the run needs about {needed / GIB:.0f} GiB of host memory, and this machine has "
        f"{total / GIB:.0f}. {fix}"
    )
