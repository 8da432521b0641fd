"""Whether a run fits its GPUs, and how it shares their memory out."""

import logging
import math
import os

import torch

from megatron_opdv.distributed.world import World
from megatron_opdv.errors import UserError
from megatron_opdv.rollout.embedded.engine import DEFAULT_BUDGET
from megatron_opdv.training.planning import footprint
from megatron_opdv.training.planning.activations import Activations, RecomputeAsNeeded
from megatron_opdv.training.planning.advice import advise
from megatron_opdv.training.planning.footprint import GIB, RESERVED, USABLE
from megatron_opdv.training.planning.plan import Plan

log = logging.getLogger(__name__)


def fit(plan: Plan, world: World) -> tuple[RecomputeAsNeeded | None, float]:
    """Before weights load, check that the run fits.

    Return what chooses its recomputation, if anything; and the bytes for the embedded sampler's cache, or for
    a colocated server.
    """
    stage = world.dims.pipeline.rank()
    room = free_memory_by_stage(plan, world)[stage]
    with world.failing_together():
        _check_fit(plan, stage, room)
        _check_host(plan, stage)
    left = room - footprint.state(footprint.estimate(plan, stage))
    recompute = (
        RecomputeAsNeeded(Activations(plan, stage), left)
        if plan.settings.layout.recompute_as_needed
        else None
    )
    if not plan.settings.colocate_rollouts:
        left = DEFAULT_BUDGET if room == math.inf else left - footprint.sampler_needs(plan, stage)[0]
    return recompute, min(world.all_gather(left))  # all stages must make the same batches


def free_memory_by_stage(plan: Plan, world: World | None) -> list[float]:
    """The bytes that tensors may take on each pipeline stage. A dry run has no `world`."""
    stages = range(plan.settings.layout.pipeline_model_parallel_size)
    if world is None:
        return [_room(plan, torch.device("cpu")) for _ in stages]
    # The fullest GPU of a stage counts: its tensor-parallel ranks must recompute the same layers.
    ranks = world.all_gather((world.dims.pipeline.rank(), _room(plan, world.device)))
    return [min(free for own_stage, free in ranks if own_stage == stage) for stage in stages]


def check_dry_run(plan: Plan) -> None:
    if (room := footprint.planned_room(plan)) is not None:
        for stage in range(plan.settings.layout.pipeline_model_parallel_size):
            _check_fit(plan, stage, room)
        log.info("It fits a GPU of %g GiB.", plan.settings.gpu_memory_gb)


def _room(plan: Plan, device: torch.device) -> float:
    if (planned := footprint.planned_room(plan)) is not None:
        return planned
    if device.type != "cuda":
        return math.inf
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return USABLE * (torch.cuda.mem_get_info(device)[0] + cached) - RESERVED


def _check_fit(plan: Plan, stage: int, room: float) -> None:
    """Refuse a run whose weights and state alone do not fit; warn where only its fullest pack may not."""
    sizes = footprint.estimate(plan, stage, room=0)
    need, state = footprint.peak(sizes), footprint.state(sizes)
    if need <= room:
        return
    message = (
        f"stage {stage} needs about {need / GIB:.1f} GiB with its fullest pack, {state / GIB:.1f} of them "
        f"for weights and state, and the GPU has room for {max(0, room) / GIB:.1f}. {advise(plan, room)}"
    )
    if plan.settings.dry_run or state > (room + RESERVED) / USABLE:
        raise UserError(message)
    log.warning("%s", message)


def _check_host(plan: Plan, stage: int) -> None:
    need = footprint.host_bytes(plan, stage) * int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if need > (total := os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")):
        flag, cure = "--optimizer-cpu-offload", "Train adapters with --lora-rank instead."
        if plan.settings.async_save:
            flag, cure = "--async-save", "Remove that flag (in a Slurm recipe, set ASYNC_SAVE=0)."
        raise UserError(
            f"with {flag} the run needs about {need / GIB:.0f} GiB of host memory, and this machine has "
            f"{total / GIB:.0f}. {cure}"
        )
