"""What a dry run prints: the layout, and an estimate of each stage's memory."""

from __future__ import annotations

import math

from megatron_opdv.models.family import HEAD
from megatron_opdv.models.vlm import stage_of
from megatron_opdv.training.plan import Plan, world_size

_GIB = 2**30


def describe(plan: Plan) -> str:
    settings, layout, checker = plan.settings, plan.settings.layout, plan.schedule.checker
    lines = [
        f"{settings.hf_model}: {plan.source.family}, {parameter_count(plan):,} parameters, "
        f"{'bf16' if layout.bf16 else 'float32'}, {layout.transformer_impl} layers, method {settings.method}",
        f"{world_size(settings)} process(es) = tensor {layout.tensor_model_parallel_size} x pipeline "
        f"{layout.pipeline_model_parallel_size} x data {world_size(settings) // layout.replica_size}",
        f"{settings.data_path}: {len(checker.rows):,} rows, {len(checker.faults)} skipped as bad, "
        f"longest prompt {max(checker.lengths.values()):,} tokens",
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
    shapes = {part.name: part.shape for rule in plan.family.rules(1).values() for part in rule.parts}
    return sum(map(math.prod, shapes.values()))


def estimate(plan: Plan, stage: int) -> dict[str, float]:
    """Bytes. All but the activations are exact."""
    settings, layout = plan.settings, plan.settings.layout
    ranks, stages = layout.tensor_model_parallel_size, layout.stages(plan.family.text.num_hidden_layers)
    trained = frozen = 0
    for name, rule in plan.family.rules(ranks).items():
        if stage_of(name, stages) == stage and not (name == HEAD and plan.source.tied and len(stages) == 1):
            is_frozen = name.startswith("encoder.") and settings.vision_encoder == "shared"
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
        "activations": width * _activations(plan, len(stages[stage]), stage == 0) * (len(stages) - stage),
    }


def _fullest_pack(plan: Plan) -> int:
    settings = plan.settings
    group = (
        max(plan.schedule.checker.lengths.values())
        + settings.rollouts_per_prompt * settings.max_response_length
    )
    return max(
        group,
        min(settings.max_tokens_per_pack, group * (settings.micro_batch_size or settings.global_batch_size)),
    )


def _activations(plan: Plan, layers: int, first: bool) -> float:
    """The numbers that one pack keeps for its backward pass."""
    layout, text, vision, tokens = (
        plan.settings.layout,
        plan.family.text,
        plan.family.vision,
        _fullest_pack(plan),
    )
    ranks = layout.tensor_model_parallel_size

    def kept(layers: int, hidden: float, inner: float) -> float:
        one = 6 * hidden + inner / ranks
        return layers * hidden + 2 * one if layout.recompute_granularity == "full" else (layers + 1) * one

    attention = (4 * text.num_attention_heads + 4 * text.num_key_value_heads) * text.head_dim
    hidden = text.hidden_size / (ranks if layout.sequence_parallel else 1)
    total = tokens * kept(layers, hidden, attention + 5 * text.intermediate_size)
    if first and plan.settings.vision_encoder == "trained":
        visual = max(*plan.schedule.checker.lengths.values(), min(tokens, plan.settings.max_tokens_per_pack))
        patches = visual * plan.family.merged_width / vision.hidden_size
        total += patches * kept(
            vision.num_hidden_layers,
            vision.hidden_size,
            4 * vision.hidden_size + 2 * vision.intermediate_size,
        )
    return total
