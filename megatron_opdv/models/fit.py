"""Whether a model can be split across ranks as a layout asks."""

from dataclasses import replace

from megatron_opdv.config.layout import Layout
from megatron_opdv.errors import UserError
from megatron_opdv.models.families.base import Family


def fitted(layout: Layout, family: Family, world_size: int) -> Layout:
    """The layout, with DeepStack's layers on its first stage. If it does not fit, name some that do."""
    fitting = _with_deepstack(layout, family)
    if not (fault := _fault(fitting, family, world_size)):
        return fitting
    tensor, pipeline = layout.tensor_model_parallel_size, layout.pipeline_model_parallel_size
    sizes = [(t, p) for t in range(1, world_size + 1) for p in range(1, world_size // t + 1)]
    layouts = {size: _with_deepstack(Layout(*size), family) for size in sizes}
    possible = [size for size, each in layouts.items() if not _fault(each, family, world_size)]
    nearest = sorted(possible, key=lambda size: abs(size[0] - tensor) + abs(size[1] - pipeline))[:3]
    options = "".join(
        f"\n  --tensor-model-parallel-size {t} --pipeline-model-parallel-size {p}" for t, p in nearest
    )
    raise UserError(f"{fault}. The nearest layouts that work with {world_size} process(es):{options}")


def _with_deepstack(layout: Layout, family: Family) -> Layout:
    first = layout.stages(family.text.num_hidden_layers)[0]
    if layout.decoder_first_pipeline_num_layers is None and len(first) < family.deepstack_levels:
        return replace(layout, decoder_first_pipeline_num_layers=family.deepstack_levels)
    return layout


def _fault(layout: Layout, family: Family, world_size: int) -> str | None:
    tensor, pipeline = layout.tensor_model_parallel_size, layout.pipeline_model_parallel_size
    layers = family.text.num_hidden_layers
    stages = layout.stages(layers)
    for name, size in family.divided_sizes().items():
        if size % tensor:
            return f"--tensor-model-parallel-size {tensor} does not divide the model's {size} {name}"
    if not all(stages) or stages[-1].stop != layers:
        return (
            f"the model's {layers} layers cannot fill the stages that --pipeline-model-parallel-size "
            f"{pipeline} and the --decoder-*-pipeline-num-layers flags ask for"
        )
    if len(stages[0]) < family.deepstack_levels:
        return (
            f"DeepStack feeds the first {family.deepstack_levels} layers, so "
            f"--decoder-first-pipeline-num-layers must be {family.deepstack_levels} or more"
        )
    if world_size % layout.replica_size:
        return (
            f"--tensor-model-parallel-size {tensor} with --pipeline-model-parallel-size {pipeline} needs "
            f"a multiple of {layout.replica_size} processes; start them with torchrun --nproc-per-node"
        )
    return None
