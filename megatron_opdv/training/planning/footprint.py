"""An estimate of each stage's memory."""

import math
from dataclasses import replace
from functools import lru_cache

from megatron_opdv.config.layout import Layout
from megatron_opdv.models.families.base import HEAD
from megatron_opdv.models.trainable import Trainable, count, shapes
from megatron_opdv.models.vlm import stage_of
from megatron_opdv.rollout.embedded.cache import CacheSize
from megatron_opdv.rollout.embedded.engine import DEFAULT_BUDGET
from megatron_opdv.rollout.embedded.stages import PREFILL_TOKENS
from megatron_opdv.rollout.embedded.tokens import LOGIT_ROWS
from megatron_opdv.training.planning.activations import Activations
from megatron_opdv.training.planning.plan import Plan, world_size

GIB = 2**30
# What tensors cannot have: a share lost between the allocator's blocks, and NCCL's and cuBLAS's buffers.
USABLE, RESERVED = 0.92, 2 * GIB
# Guesses of what vLLM keeps while it sleeps, and of what it needs besides weights and cache.
_SERVER_ASLEEP, _SERVER_AT_WORK = 2 * GIB, 3 * GIB

type Sizes = dict[str, float]


def describe(plan: Plan) -> str:
    settings, layout, checked = plan.settings, plan.settings.layout, plan.data.schedule.checked
    rows, context = checked.rows, layout.context_parallel_size
    lines = [
        f"{settings.hf_model}: {plan.source.family}, {parameter_count(plan):,} parameters, "
        f"{'bf16' if layout.bf16 else 'float32'}, {layout.transformer_impl} layers, method {settings.method}",
        f"{count(plan.trainable.tensors()):,} parameters train"
        + f", in adapters of rank {settings.lora_rank}" * settings.has_adapters,
        f"{world_size(settings)} process(es) = tensor {layout.tensor_model_parallel_size} x pipeline "
        f"{layout.pipeline_model_parallel_size}{f' x context {context}' * (context > 1)} "
        f"x data {world_size(settings) // layout.replica_size}"
        + f"; experts over {layout.expert_model_parallel_size}"
        * (layout.expert_model_parallel_size > 1),
        f"{rows.name}: {len(rows):,} rows{f' in {len(rows.files):,} files' * (len(rows.files) > 1)}, "
        f"{len(checked.faults)} skipped as bad, longest prompt {max(checked.lengths.values()):,} tokens",
    ]
    if plan.teacher:
        lines.insert(
            2,
            f"frozen teacher {settings.teacher_hf_model}: {parameter_count(plan.of_teacher()):,} parameters",
        )
    if left_out := len(rows) - plan.data.schedule.size:
        cause = f"--split {settings.split}"
        if rows.held_out_by_source():
            cause = "The data's own split"
        lines.append(f"{cause} keeps {left_out:,} of them out of training")
    for part in rows.parts if len(rows.parts) > 1 else ():
        lines.append(f"  {part.name}: {len(part.rows):,} rows, {part.weight:.1%} of each step")
    if settings.epochs:
        lines.append(f"--epochs {settings.epochs:g} is {settings.train_iters:,} steps")
    if plan.data.dialect.notice:
        lines.append(plan.data.dialect.notice)
    return "\n".join(lines)


def memory_table(plan: Plan) -> str:
    stages = plan.settings.layout.stages(plan.family.text.num_hidden_layers)
    estimates = [estimate(plan, stage, planned_room(plan)) for stage in range(len(stages))]
    lines = [
        f"Estimated memory of each rank in GiB, with the fullest pack ({_fullest_pack(plan):,} tokens). "
        "Sampler and activations take turns.",
        "".join(f"{name:>12}" for name in ["stage", "layers", *estimates[0], "total"]),
    ]
    for stage, (layers, sizes) in enumerate(zip(stages, estimates, strict=True)):
        cells = [
            stage,
            f"{layers.start}-{layers.stop - 1}",
            *(f"{each / GIB:.2f}" for each in [*sizes.values(), peak(sizes)]),
        ]
        lines.append("".join(f"{cell:>12}" for cell in cells))
    if most := max(host_bytes(plan, stage) for stage in range(len(stages))):
        lines.append(f"Each rank also keeps up to {most / GIB:.1f} GiB in host memory.")
    return "\n".join(lines)


def parameter_count(plan: Plan) -> int:
    return count(shapes(plan.family.rules(1).values()))


def planned_room(plan: Plan) -> float | None:
    """The bytes that tensors may take on a card of --gpu-memory-gb."""
    return plan.settings.gpu_memory_gb and USABLE * plan.settings.gpu_memory_gb * GIB - RESERVED


def estimate(plan: Plan, stage: int, room: float | None = None) -> Sizes:
    """Bytes. The sampler takes what `room` leaves, and at least enough for one prompt."""
    layout, (trained, frozen, shard) = plan.settings.layout, _parameters(plan, stage)
    width, on_device = 2 if layout.bf16 else 4, shard * (not layout.optimizer_cpu_offload)
    sizes = {
        "weights": width * (trained + frozen),
        "gradients": 4 * trained,
        "optimizer": (8 + 4 * layout.bf16) * on_device,
        "teacher": (width * trained + 4 * layout.bf16 * on_device) * plan.averages,
    }
    tokens, patches = _fullest_pack(plan), _most_patches(plan)
    activations = Activations(plan, stage).least_bytes(
        *(each / layout.context_parallel_size for each in (tokens, patches))
    )
    if plan.teacher:
        teacher = plan.of_teacher()
        sizes["teacher"] = width * sum(_parameters(teacher, stage)[:2])
        own = (each / layout.context_parallel_size for each in (tokens, _most_patches(teacher)))
        activations = max(activations, Activations(teacher, stage).forward_only_bytes(*own))
    if plan.settings.colocate_rollouts:
        sizes["vLLM asleep"] = _SERVER_ASLEEP
    working, least, most = sampler_needs(plan, stage)
    cache = DEFAULT_BUDGET if room is None else room - state(sizes) - working
    return sizes | {"sampler": working + min(max(cache, least), most), "activations": activations}


def state(sizes: Sizes) -> float:
    """What stays throughout a step."""
    return sum(size for name, size in sizes.items() if name not in ("sampler", "activations"))


def peak(sizes: Sizes) -> float:
    return state(sizes) + max(sizes["sampler"], sizes["activations"])


def host_bytes(plan: Plan, stage: int) -> float:
    """Offloaded state; and a background save's copy, of what no other rank saves."""
    settings, layout = plan.settings, plan.settings.layout
    sharded = replace(
        plan, settings=replace(settings, layout=replace(layout, use_distributed_optimizer=True))
    )
    offloaded, copied = _parameters(plan, stage)[2], _parameters(sharded, stage)[2]
    return plan.state_bytes * (layout.optimizer_cpu_offload * offloaded + settings.async_save * copied)


def sampler_needs(plan: Plan, stage: int) -> tuple[float, float, float]:
    """Bytes besides its cache; the cache of one group; and that of a whole step's, at full length."""
    settings, layout, longest = plan.settings, plan.settings.layout, plan.data.longest_prompt
    if not plan.needs_sampler or (settings.servers and not settings.colocate_rollouts):
        return 0, 0, 0
    prompts = math.ceil(settings.global_batch_size * layout.replica_size / world_size(settings))
    responses = settings.rollouts_per_prompt if plan.method.samples else 1
    if settings.colocate_rollouts:  # each server holds all the layers
        size = CacheSize.of(plan.family, Layout(layout.tensor_model_parallel_size, bf16=layout.bf16))
        weights = (2 if layout.bf16 else 4) * parameter_count(plan) / layout.tensor_model_parallel_size
        group = size.group(longest, responses, settings.max_response_length)
        return weights + _SERVER_AT_WORK, group, prompts * group
    prompts = math.ceil(prompts / layout.context_parallel_size)
    group = CacheSize.of(plan.family, layout).group(longest, responses, settings.max_response_length)
    tokens = max(longest, min(PREFILL_TOKENS, prompts * longest))
    # While a token is drawn: float32 log-probabilities and chances, and the float64 sums of those.
    logits = 24 * min(LOGIT_ROWS, prompts * responses) * plan.family.text.vocab_size
    return (
        max(Activations(plan, stage).forward_only_bytes(tokens, _patches(plan, tokens)), logits),
        group,
        prompts * group,
    )


def _parameters(plan: Plan, stage: int) -> tuple[int, int, float]:
    """On one rank: those that train, the frozen ones, and those whose float32 state it keeps."""
    counts = _stage_parameters(
        plan.trainable, plan.settings.layout, world_size(plan.settings), plan.source.tied
    )
    return counts[stage]


@lru_cache(maxsize=1024)  # the search for flags that fit asks about each layout many times
def _stage_parameters(
    trainable: Trainable, layout: Layout, processes: int, tied: bool
) -> list[tuple[int, int, float]]:
    ranks = layout.tensor_model_parallel_size
    stages = layout.stages(trainable.family.text.num_hidden_layers)
    trained = [0] * len(stages)
    frozen = [0] * len(stages)
    with_state = [0.0] * len(stages)
    for name, rule in trainable.rules(ranks).items():
        if name == HEAD and tied and len(stages) == 1:
            continue
        stage = stage_of(name, stages)
        cuts = layout.expert_model_parallel_size if rule.is_expert else ranks
        size = math.prod(rule.local_matrix(cuts))
        if rule not in trainable:
            frozen[stage] += size
            continue
        trained[stage] += size
        copies = processes // len(stages) // cuts
        with_state[stage] += size / copies if layout.use_distributed_optimizer else size
    return list(zip(trained, frozen, with_state, strict=True))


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
    return _patches(plan, visual)


def _patches(plan: Plan, visual_tokens: int) -> float:
    return visual_tokens * plan.family.merged_width / plan.family.vision.hidden_size
