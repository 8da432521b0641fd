"""Whether a model can be split across ranks as a layout asks."""

from dataclasses import replace

from megatron_opdv.config.flags import dashed
from megatron_opdv.config.layout import Layout
from megatron_opdv.errors import UserError
from megatron_opdv.models.families.base import Family

_ALIGNMENT = 16  # bytes, of a row in a grouped product


def fit_layout(layout: Layout, family: Family, world_size: int, teacher: Family | None = None) -> Layout:
    """The layout with what its models imply. If it does not fit them, name some that do."""
    families = [family, teacher] if teacher else [family]
    _check_experts(layout, families)
    if not (fault := _fault(fitting := _completed(layout, families), families, world_size)):
        return fitting
    tensor, pipeline = layout.tensor_model_parallel_size, layout.pipeline_model_parallel_size
    sizes = [(t, p) for t in range(1, world_size + 1) for p in range(1, world_size // t + 1)]
    others = layout.context_parallel_size, layout.expert_model_parallel_size
    possible = [
        size
        for size in sizes
        if not _fault(_completed(Layout(*size, *others), families), families, world_size)
    ]
    if not possible:
        raise UserError(f"{fault}.")
    nearest = sorted(possible, key=lambda size: abs(size[0] - tensor) + abs(size[1] - pipeline))[:3]
    options = "".join(
        f"\n  --tensor-model-parallel-size {t} --pipeline-model-parallel-size {p}" for t, p in nearest
    )
    raise UserError(f"{fault}. The nearest layouts that work with {world_size} process(es):{options}")


def try_fit_layout(layout: Layout, family: Family, world_size: int, teacher: Family | None) -> Layout | None:
    """Like `fitted`, without its slow search for other layouts."""
    families = [family, teacher] if teacher else [family]
    completed = _completed(layout, families)
    return None if _fault(completed, families, world_size) else completed


def teacher_layout(layout: Layout, teacher: Family) -> Layout:
    """The flags for uneven stages count the student's layers, so a frozen teacher's are spread evenly."""
    even = replace(layout, decoder_first_pipeline_num_layers=None, decoder_last_pipeline_num_layers=None)
    return _with_deepstack(even, teacher)


def _completed(layout: Layout, families: list[Family]) -> Layout:
    if layout.tensor_model_parallel_size > 1 and any(each.experts for each in families):
        layout = replace(layout, sequence_parallel=True)  # or each tensor rank would route the same tokens
    return _with_deepstack(layout, families[0])


def _with_deepstack(layout: Layout, family: Family) -> Layout:
    first = layout.stages(family.text.num_hidden_layers)[0]
    if layout.decoder_first_pipeline_num_layers is None and len(first) < family.deepstack_levels:
        return replace(layout, decoder_first_pipeline_num_layers=family.deepstack_levels)
    return layout


def _check_experts(layout: Layout, families: list[Family]) -> None:
    ranks, experts = layout.expert_model_parallel_size, [each.experts for each in families if each.experts]
    if ranks > 1 and not experts:
        raise UserError("--expert-model-parallel-size has no effect, as the model has no experts; remove it.")
    unit = _ALIGNMENT // (2 if layout.bf16 else 4)
    for each in experts:
        if each.count % ranks:
            raise UserError(
                f"--expert-model-parallel-size {ranks} does not divide the model's {each.count} experts."
            )
        if each.width % unit or each.hidden % unit:
            raise UserError(
                f"--hf-model: its experts' widths, {each.hidden} and {each.width}, must divide by {unit}."
            )


def _fault(layout: Layout, families: list[Family], world_size: int) -> str | None:
    student, *teachers = families
    faults = [_model_fault(teacher_layout(layout, each), each, "teacher") for each in teachers]
    if fault := next(filter(None, [_model_fault(layout, student, "model"), *faults]), None):
        return fault
    if world_size % layout.least_processes:
        sizes = {name: size for name, size in vars(layout).items() if name.endswith("parallel_size")}
        flags = " with ".join(f"{dashed(name)} {size}" for name, size in sizes.items() if size > 1)
        cure = "start them with torchrun --nproc-per-node"
        return f"{flags} needs a multiple of {layout.least_processes} processes; {cure}"
    return None


def _model_fault(layout: Layout, family: Family, whose: str) -> str | None:
    tensor, pipeline = layout.tensor_model_parallel_size, layout.pipeline_model_parallel_size
    layers = family.text.num_hidden_layers
    stages = layout.stages(layers)
    for name, size in family.divided_sizes().items():
        if size % tensor:
            return f"--tensor-model-parallel-size {tensor} does not divide the {whose}'s {size} {name}"
    if not all(stages) or stages[-1].stop != layers:
        return (
            f"the {whose}'s {layers} layers cannot fill the stages that --pipeline-model-parallel-size "
            f"{pipeline} and the --decoder-*-pipeline-num-layers flags ask for"
        )
    if len(stages[0]) < family.deepstack_levels:
        return (
            f"DeepStack feeds the first {family.deepstack_levels} layers, so "
            f"--decoder-first-pipeline-num-layers must be {family.deepstack_levels} or more"
        )
    return None
