"""Whether a model can be split across ranks as a layout asks.

A `Layout` holds the parallel sizes, and a `Family` describes one model's architecture. DeepStack adds
image features to the first `deepstack_levels` decoder layers. Only the first pipeline stage has those
features, so it must hold all of those layers.
"""

from dataclasses import replace

from megatron_opdv.config.flags import dashed
from megatron_opdv.config.layout import Layout
from megatron_opdv.errors import UserError
from megatron_opdv.models.families.base import Family
from megatron_opdv.models.precision import element_bytes

_ROW_ALIGNMENT = 16  # bytes, of a row in a grouped product
_SUGGESTIONS = 3  # layouts that an error message names


def fit_layout(layout: Layout, family: Family, world_size: int, teacher: Family | None = None) -> Layout:
    """Return `layout` with the settings that its models imply, such as a first stage that holds DeepStack.

    Args:
        layout: What the flags ask for.
        family: The student.
        world_size: The number of processes.
        teacher: A frozen teacher, which must fit the same layout.

    Raises:
        UserError: If the models do not fit it. The message names the nearest layouts that work.
    """
    _check_experts(layout, family, teacher)
    completed = _with_implied_settings(layout, family, teacher)
    problem = _find_problem(completed, family, teacher, world_size)
    if problem is None:
        return completed

    nearest = _nearest_working_sizes(layout, family, teacher, world_size)
    if not nearest:
        raise UserError(f"{problem}.")
    lines = [f"{problem}. The nearest layouts that work with {world_size} process(es):"]
    for tensor_size, pipeline_size in nearest:
        lines.append(
            f"  --tensor-model-parallel-size {tensor_size} --pipeline-model-parallel-size {pipeline_size}"
        )
    raise UserError("\n".join(lines))


def try_fit_layout(layout: Layout, family: Family, world_size: int, teacher: Family | None) -> Layout | None:
    """Like `fit_layout`, but return None if the models do not fit, and leave out `_check_experts`."""
    completed = _with_implied_settings(layout, family, teacher)
    if _find_problem(completed, family, teacher, world_size):
        return None
    return completed


def teacher_layout(layout: Layout, teacher: Family) -> Layout:
    """Return a frozen teacher's layout, given the student's.

    The flags for uneven stages count the student's layers, so the teacher's are spread evenly.
    """
    even = replace(layout, decoder_first_pipeline_num_layers=None, decoder_last_pipeline_num_layers=None)
    return _with_deepstack_on_first_stage(even, teacher)


def _nearest_working_sizes(
    layout: Layout, family: Family, teacher: Family | None, world_size: int
) -> list[tuple[int, int]]:
    """Return a few pairs of tensor size and pipeline size that work, those nearest to `layout` first."""
    working = []
    for tensor_size in range(1, world_size + 1):
        for pipeline_size in range(1, world_size // tensor_size + 1):
            candidate = Layout(
                tensor_model_parallel_size=tensor_size,
                pipeline_model_parallel_size=pipeline_size,
                context_parallel_size=layout.context_parallel_size,
                expert_model_parallel_size=layout.expert_model_parallel_size,
            )
            if try_fit_layout(candidate, family, world_size, teacher):
                working.append((tensor_size, pipeline_size))

    def distance(sizes: tuple[int, int]) -> int:
        tensor_size, pipeline_size = sizes
        tensor_distance = abs(tensor_size - layout.tensor_model_parallel_size)
        return tensor_distance + abs(pipeline_size - layout.pipeline_model_parallel_size)

    return sorted(working, key=distance)[:_SUGGESTIONS]


def _with_implied_settings(layout: Layout, family: Family, teacher: Family | None) -> Layout:
    """Return `layout` with sequence parallelism where experts need it, and a first stage for DeepStack."""
    has_experts = family.experts or (teacher and teacher.experts)
    if layout.tensor_model_parallel_size > 1 and has_experts:
        layout = replace(layout, sequence_parallel=True)  # or each tensor rank would route the same tokens
    return _with_deepstack_on_first_stage(layout, family)


def _with_deepstack_on_first_stage(layout: Layout, family: Family) -> Layout:
    """Return `layout` with a first stage that has all layers that DeepStack feeds, unless a flag is set."""
    first_stage = layout.stages(family.text.num_hidden_layers)[0]
    if layout.decoder_first_pipeline_num_layers is None and len(first_stage) < family.deepstack_levels:
        return replace(layout, decoder_first_pipeline_num_layers=family.deepstack_levels)
    return layout


def _check_experts(layout: Layout, family: Family, teacher: Family | None) -> None:
    """Raise a UserError if the expert-parallel size or the dtype does not suit the models' experts."""
    ranks = layout.expert_model_parallel_size
    all_experts = [model.experts for model in (family, teacher) if model and model.experts]
    if ranks > 1 and not all_experts:
        raise UserError("--expert-model-parallel-size has no effect, as the model has no experts; remove it.")
    unit = _ROW_ALIGNMENT // element_bytes(layout)  # the grouped GEMM needs widths that are multiples of it
    for experts in all_experts:
        if experts.count % ranks:
            raise UserError(
                f"--expert-model-parallel-size {ranks} does not divide the model's {experts.count} experts."
            )
        if experts.width % unit or experts.hidden % unit:
            raise UserError(
                f"--hf-model: its experts' widths, {experts.hidden} and {experts.width}, "
                f"must divide by {unit}."
            )


def _find_problem(layout: Layout, family: Family, teacher: Family | None, world_size: int) -> str | None:
    """Return why `layout` does not fit the models or the number of processes, or None if it does."""
    problem = _find_model_problem(layout, family, "model")
    if problem is None and teacher:
        problem = _find_model_problem(teacher_layout(layout, teacher), teacher, "teacher")
    if problem is not None or world_size % layout.least_processes == 0:
        return problem

    flags = []
    for name, size in vars(layout).items():
        if name.endswith("parallel_size") and size > 1:
            flags.append(f"{dashed(name)} {size}")
    return (
        f"{' with '.join(flags)} needs a multiple of {layout.least_processes} processes; "
        "start them with torchrun --nproc-per-node"
    )


def _find_model_problem(layout: Layout, family: Family, role: str) -> str | None:
    """Return why one model cannot be split as `layout` asks, or None. The message calls it `role`."""
    tensor_size = layout.tensor_model_parallel_size
    for name, size in family.sharded_sizes().items():
        if size % tensor_size:
            return f"--tensor-model-parallel-size {tensor_size} does not divide the {role}'s {size} {name}"

    num_layers = family.text.num_hidden_layers
    stages = layout.stages(num_layers)
    has_empty_stage = not all(stages)
    if has_empty_stage or stages[-1].stop != num_layers:
        return (
            f"the {role}'s {num_layers} layers cannot fill the stages that --pipeline-model-parallel-size "
            f"{layout.pipeline_model_parallel_size} and the --decoder-*-pipeline-num-layers flags ask for"
        )
    if len(stages[0]) < family.deepstack_levels:
        return (
            f"DeepStack feeds the first {family.deepstack_levels} layers, so "
            f"--decoder-first-pipeline-num-layers must be {family.deepstack_levels} or more"
        )
    return None
