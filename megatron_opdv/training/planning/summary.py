"""The text that describes a planned run to its user.

A pack is a packed micro-batch. A "sharp" prompt shows the teacher the whole image at a higher resolution than
the student's.
"""

from megatron_opdv.config.settings import Settings
from megatron_opdv.data.sharpness import describe_views
from megatron_opdv.models.trainable import count_elements
from megatron_opdv.training.planning import footprint
from megatron_opdv.training.planning.footprint import GIB
from megatron_opdv.training.planning.plan import Plan
from megatron_opdv.training.planning.workload import Workload, world_size

_LEAST_SHOWN_BYTES = 0.05 * GIB  # less would read as 0.0


def describe(plan: Plan) -> str:
    """Return a few lines on the run's models, layout and data."""
    return "\n".join([*_model_lines(plan), _layout_line(plan.settings), *_data_lines(plan)])


def memory_table(workload: Workload) -> str:
    """Return the memory estimate as a table, with a row for each pipeline stage."""
    student = workload.student
    stages = student.layout.stages(student.family.text.num_hidden_layers)
    free_memory = footprint.planned_free_memory(workload.settings)
    estimates = [footprint.estimate(workload, stage, free_memory) for stage in range(len(stages))]
    lines = [
        "Estimated memory of each rank in GiB, with the fullest pack "
        f"({footprint.fullest_pack(workload):,} tokens). Sampler and activations take turns.",
        _table_row(["stage", "layers", *estimates[0], "total"]),
    ]
    for stage, layers in enumerate(stages):
        sizes = [*estimates[stage].values(), footprint.peak(estimates[stage])]
        cells = [f"{size / GIB:.2f}" for size in sizes]
        lines.append(_table_row([str(stage), f"{layers.start}-{layers.stop - 1}", *cells]))
    host_bytes = max(footprint.host_bytes(workload, stage) for stage in range(len(stages)))
    if host_bytes >= _LEAST_SHOWN_BYTES:
        lines.append(f"Each rank also keeps up to {host_bytes / GIB:.1f} GiB in host memory.")
    return "\n".join(lines)


def _table_row(cells: list[str]) -> str:
    return "".join(f"{cell:>12}" for cell in cells)


def _model_lines(plan: Plan) -> list[str]:
    """Return the summary's lines on the student, on how much of it trains, and on any frozen teacher."""
    settings = plan.settings
    precision = "bf16" if settings.layout.bf16 else "float32"
    student = (
        f"{settings.hf_model}: {plan.source.family}, {footprint.parameter_count(plan.family):,} parameters, "
        f"{precision}, {settings.layout.transformer_impl} layers, method {settings.method}"
    )
    trained = f"{count_elements(plan.trainable.tensors()):,} parameters train"
    if settings.has_adapters:
        trained += f", in adapters of rank {settings.lora_rank}"
    if settings.load_in_4bit:
        trained += "; the frozen weights of the language model's blocks are held in 4 bits"
    lines = [student, trained]
    if plan.teacher:
        parameters = footprint.parameter_count(plan.teacher.family)
        lines.append(f"frozen teacher {settings.teacher_hf_model}: {parameters:,} parameters")
    return lines


def _layout_line(settings: Settings) -> str:
    """Return the summary's line on how the processes are divided among the kinds of parallelism."""
    layout = settings.layout
    ranks = world_size(settings)
    line = (
        f"{ranks} process(es) = tensor {layout.tensor_model_parallel_size} "
        f"x pipeline {layout.pipeline_model_parallel_size}"
    )
    if layout.context_parallel_size > 1:
        line += f" x context {layout.context_parallel_size}"
    line += f" x data {ranks // layout.replica_size}"
    if layout.expert_model_parallel_size > 1:
        line += f"; experts over {layout.expert_model_parallel_size}"
    return line


def _data_lines(plan: Plan) -> list[str]:
    """Return the summary's lines on the rows: their number, the split, the mixture and the epochs."""
    settings = plan.settings
    checked = plan.data.schedule.checked
    rows = checked.rows
    in_files = f" in {len(rows.files):,} files" if len(rows.files) > 1 else ""
    lines = [
        f"{rows.name}: {len(rows):,} rows{in_files}, {len(checked.faults)} skipped as bad, "
        f"longest prompt {plan.data.longest_training_prompt:,} tokens"
    ]
    views = describe_views(checked.good.values())
    if views and plan.data.longest_sharp_prompt:
        views += f", in prompts of up to {plan.data.longest_sharp_prompt:,} tokens"
    if views:
        lines.append(views)
    left_out = len(rows) - plan.data.schedule.size
    if left_out:
        cause = "The data's own split" if rows.held_out_by_source() else f"--split {settings.split}"
        lines.append(f"{cause} keeps {left_out:,} of them out of training")
    if len(rows.parts) > 1:
        for part in rows.parts:
            lines.append(f"  {part.name}: {len(part.rows):,} rows, {part.weight:.1%} of each step")
    if settings.epochs:
        lines.append(f"--epochs {settings.epochs:g} is {settings.train_iters:,} steps")
    if plan.data.dialect.notice:
        lines.append(plan.data.dialect.notice)
    thinking_notice = plan.data.prompts.thinking_notice(settings.max_response_length)
    if thinking_notice and plan.needs_sampler:
        lines.append(thinking_notice)
    return lines
