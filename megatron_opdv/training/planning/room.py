"""Whether a run fits its GPUs, how it shares their memory out, and which flags would make it fit."""

import logging
import math
import os
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

import torch

from megatron_opdv.config.flags import dashed
from megatron_opdv.config.layout import layout_of
from megatron_opdv.distributed.world import World
from megatron_opdv.errors import UserError
from megatron_opdv.models.fit import fitted
from megatron_opdv.models.trainable import Trainable
from megatron_opdv.rollout.embedded.engine import DEFAULT_BUDGET
from megatron_opdv.training.planning import footprint
from megatron_opdv.training.planning.activations import Activations, AsNeeded
from megatron_opdv.training.planning.footprint import GIB, RESERVED, USABLE
from megatron_opdv.training.planning.plan import Plan, world_size

log = logging.getLogger(__name__)

type Flags = dict[str, Any]

# Each with a guess of the share that it adds to a step's time, which serves only to order them.
_SAVINGS: list[tuple[Flags, float]] = [
    ({"bf16": True}, -1),
    ({"use_distributed_optimizer": True}, 0.01),
    ({"recompute_as_needed": True}, 0.1),
    ({"optimizer_cpu_offload": True}, 0.5),
]
_ADAPTERS = {"lora_rank": 16}


def fit(plan: Plan, world: World) -> tuple[AsNeeded | None, float]:
    """Before weights load, check that the run fits.

    Return what chooses its recomputation, if anything; and the bytes for the embedded sampler's cache, or for
    a colocated server.
    """
    stage = world.dims.pipeline.rank()
    # The fullest GPU of a stage counts: its tensor-parallel ranks must recompute the same layers.
    rooms = world.all_gather((stage, _room(plan, world.device)))
    room = min(each for other, each in rooms if other == stage)
    with world.failing_together():
        _check_fit(plan, stage, room)
        _check_host(plan, stage)
    left = room - footprint.state(footprint.estimate(plan, stage))
    recompute = AsNeeded(Activations(plan, stage), left) if plan.settings.layout.recompute_as_needed else None
    if not plan.settings.colocate_rollouts:
        left = DEFAULT_BUDGET if room == math.inf else left - footprint.sampler_needs(plan, stage)[0]
    return recompute, min(world.all_gather(left))  # all stages must make the same batches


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
        f"for weights and state, and the GPU has room for {max(0, room) / GIB:.1f}. {_cure(plan, room)}"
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


def _cure(plan: Plan, room: float) -> str:
    """Adapters change what is learnt, so they come second."""
    same = _fastest(plan, room, {})
    adapted = None if plan.settings.has_adapters else _fastest(plan, room, _ADAPTERS)
    if same and adapted:
        return f"It fits with {same}.\nIf adapters will do, it also fits with {adapted}."
    if same or adapted:
        return f"It fits with {same or adapted}."
    return (
        "Use more GPUs, or lower --max-pixels, --max-response-length or --rollouts-per-prompt; and see "
        "that no other job is on this GPU."
    )


def _fastest(plan: Plan, room: float, more: Flags) -> str | None:
    """The flags to add. Those that the user gave stay."""
    settings, layout = plan.settings, plan.settings.layout
    given = {name: value for name, value in vars(layout).items() if name in settings.given}
    choices = [[({}, 0), saving] for saving in _SAVINGS if not saving[0].keys() & given.keys()]
    if "tensor_model_parallel_size" not in given:
        sizes = (size for size in (2, 4, 8) if world_size(settings) % (size * layout.replica_size) == 0)
        cuts = [
            ({"tensor_model_parallel_size": size, "sequence_parallel": True}, 0.1 * size) for size in sizes
        ]
        choices.append([({}, 0), *cuts])
    if (experts := plan.family.experts) and "expert_model_parallel_size" not in given:
        shares = (size for size in range(2, world_size(settings) + 1) if experts.count % size == 0)
        choices.append([({}, 0), *(({"expert_model_parallel_size": size}, 0.01 * size) for size in shares)])
    if "context_parallel_size" not in given:
        sizes = (size for size in (2, 4, 8) if world_size(settings) % (size * layout.replica_size) == 0)
        choices.append([({}, 0), *(({"context_parallel_size": size}, 0.15 * size) for size in sizes)])
    settings = replace(settings, world_size=world_size(settings), **more)
    trainable = Trainable.of(settings, plan.family) if more else plan.trainable
    for chosen in sorted(product(*choices), key=lambda chosen: sum(cost for _, cost in chosen)):
        flags = {name: value for each, _ in chosen for name, value in each.items()}
        with suppress(UserError):  # a layout that the model does not take
            other = layout_of(given | flags, bool(layout.fusions), layout.transformer_engine and not more)
            other = fitted(
                other, plan.family, world_size(settings), plan.teacher.family if plan.teacher else None
            )
            tried = replace(plan, settings=replace(settings, layout=other), trainable=trainable)
            stages = range(other.pipeline_model_parallel_size)
            if all(footprint.peak(footprint.estimate(tried, stage, room=0)) <= room for stage in stages):
                return " ".join(
                    dashed(name) + f" {value}" * (value is not True) for name, value in (more | flags).items()
                )
    return None
