"""An estimate of each stage's memory, and whether it fits the GPU."""

import logging
import math
from dataclasses import replace

import torch

from megatron_opdv.distributed.world import World
from megatron_opdv.errors import UserError
from megatron_opdv.models.families.base import HEAD
from megatron_opdv.models.trainable import count, shapes
from megatron_opdv.models.vlm import stage_of
from megatron_opdv.training.planning.activations import Activations, AsNeeded
from megatron_opdv.training.planning.plan import Plan, world_size

log = logging.getLogger(__name__)

_GIB = 2**30
# What tensors cannot have: a share lost between the allocator's blocks, and NCCL's and cuBLAS's buffers.
_USABLE, _RESERVED = 0.92, 2 * _GIB
_SAVINGS = {
    "--recompute-as-needed": {"recompute_granularity": "full", "recompute_as_needed": True},
    "--bf16": {"bf16": True},
    "--use-distributed-optimizer": {"use_distributed_optimizer": True},
}


def describe(plan: Plan) -> str:
    settings, layout, checked = plan.settings, plan.settings.layout, plan.data.schedule.checked
    lines = [
        f"{settings.hf_model}: {plan.source.family}, {parameter_count(plan):,} parameters, "
        f"{'bf16' if layout.bf16 else 'float32'}, {layout.transformer_impl} layers, method {settings.method}",
        f"{world_size(settings)} process(es) = tensor {layout.tensor_model_parallel_size} x pipeline "
        f"{layout.pipeline_model_parallel_size} x data {world_size(settings) // layout.replica_size}",
        f"{settings.data_path}: {len(checked.rows):,} rows, {len(checked.faults)} skipped as bad, "
        f"longest prompt {max(checked.lengths.values()):,} tokens",
    ]
    return "\n".join(lines)


def memory_table(plan: Plan) -> str:
    stages = plan.settings.layout.stages(plan.family.text.num_hidden_layers)
    estimates = [estimate(plan, stage) for stage in range(len(stages))]
    lines = [
        f"Estimated memory of each rank in GiB, with the fullest pack ({_fullest_pack(plan):,} tokens):",
        "".join(f"{name:>12}" for name in ["stage", "layers", *estimates[0], "total"]),
    ]
    for stage, (layers, sizes) in enumerate(zip(stages, estimates, strict=True)):
        figures = [f"{size / _GIB:.2f}" for size in [*sizes.values(), sum(sizes.values())]]
        lines.append(
            "".join(f"{cell:>12}" for cell in [stage, f"{layers.start}-{layers.stop - 1}", *figures])
        )
    return "\n".join(lines)


def parameter_count(plan: Plan) -> int:
    return count(shapes(plan.family.rules(1).values()))


def estimate(plan: Plan, stage: int) -> dict[str, float]:
    """Bytes. All but the activations are exact."""
    settings, layout = plan.settings, plan.settings.layout
    ranks, stages = layout.tensor_model_parallel_size, layout.stages(plan.family.text.num_hidden_layers)
    trained = frozen = 0
    for name, rule in plan.family.rules(ranks).items():
        if stage_of(name, stages) == stage and not (name == HEAD and plan.source.tied and len(stages) == 1):
            is_frozen = rule not in plan.trainable
            size = math.prod(rule.local_matrix(ranks))
            trained, frozen = trained + size * (not is_frozen), frozen + size * is_frozen
    width = 2 if layout.bf16 else 4
    shard = trained / (world_size(settings) // layout.replica_size if layout.use_distributed_optimizer else 1)
    embedded = stage == 0 and plan.needs_sampler and not settings.servers
    return {
        "weights": width * (trained + frozen),
        "gradients": 4 * trained,
        "optimizer": (8 + 4 * layout.bf16) * shard,
        "teacher": (width * trained + 4 * layout.bf16 * shard) * plan.method.has_teacher,
        "sampler": width * parameter_count(plan) * embedded,
        "activations": Activations(plan, stage).most(_fullest_pack(plan), _most_patches(plan)),
    }


def room(plan: Plan, device: torch.device) -> float | None:
    """The bytes that this run's tensors may take on a GPU; None on a CPU, unless a size was given."""
    if gigabytes := plan.settings.gpu_memory_gb:
        return _USABLE * gigabytes * _GIB - _RESERVED
    if device.type != "cuda":
        return None
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return _USABLE * (torch.cuda.mem_get_info(device)[0] + cached) - _RESERVED


def fit(plan: Plan, world: World) -> AsNeeded | None:
    """Before weights load, check that the run fits. Return what chooses its recomputation, if anything."""
    # The fullest GPU of a stage counts: its tensor-parallel ranks must recompute the same layers.
    rooms = world.all_gather((world.dims.pipeline.rank(), room(plan, world.device)))
    least = min(
        (each for stage, each in rooms if stage == world.dims.pipeline.rank() and each is not None),
        default=math.inf,
    )
    with world.failing_together():
        check_fit(plan, world.dims.pipeline.rank(), least)
    sizes = estimate(plan, world.dims.pipeline.rank())
    left = least - sum(sizes.values()) + sizes["activations"]
    return (
        AsNeeded(Activations(plan, world.dims.pipeline.rank()), left)
        if plan.settings.layout.recompute_as_needed
        else None
    )


def check_dry_run(plan: Plan) -> None:
    if (given := room(plan, torch.device("cpu"))) is not None:
        for stage in range(plan.settings.layout.pipeline_model_parallel_size):
            check_fit(plan, stage, given)
        log.info("It fits a GPU of %g GiB.", plan.settings.gpu_memory_gb)


def check_fit(plan: Plan, stage: int, room: float) -> None:
    """Refuse a run whose weights and state alone do not fit; warn where only its fullest pack may not."""
    sizes = estimate(plan, stage)
    need = sum(sizes.values())
    if need <= room:
        return
    message = (
        f"stage {stage} needs about {need / _GIB:.1f} GiB with its fullest pack, "
        f"{sizes['activations'] / _GIB:.1f} of them for activations, and the GPU has room for "
        f"{max(0, room) / _GIB:.1f}. {_cure(plan, stage, room)}"
    )
    if plan.settings.dry_run or need - sizes["activations"] > (room + _RESERVED) / _USABLE:
        raise UserError(message)
    log.warning("%s", message)


def _cure(plan: Plan, stage: int, room: float) -> str:
    layout = plan.settings.layout
    flags: list[str] = []
    for name, change in _SAVINGS.items():
        leaner = replace(layout, **change)  # type: ignore[arg-type]
        before, after = (
            sum(estimate(replace(plan, settings=replace(plan.settings, layout=each)), stage).values())
            for each in (layout, leaner)
        )
        if after < before:
            layout, flags = leaner, [*flags, name]
            if after <= room:
                return f"It fits with {' '.join(flags)}."
    return (
        "Use more GPUs, with --use-distributed-optimizer or a higher --tensor-model-parallel-size, or lower "
        "--max-pixels or --max-response-length; and see that no other job is on this GPU."
    )


def _fullest_pack(plan: Plan) -> int:
    settings = plan.settings
    group = (
        max(plan.data.schedule.checked.lengths.values())
        + settings.rollouts_per_prompt * settings.max_response_length
    )
    return max(
        group,
        min(settings.max_tokens_per_pack, group * (settings.micro_batch_size or settings.global_batch_size)),
    )


def _most_patches(plan: Plan) -> float:
    """As if the prompts of a pack were all image."""
    shared = min(_fullest_pack(plan), plan.settings.max_tokens_per_pack)
    visual = max(*plan.data.schedule.checked.lengths.values(), shared)
    return visual * plan.family.merged_width / plan.family.vision.hidden_size
