"""How a model is spread over processes. The fields are Megatron's flags."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

from megatron_opdv.errors import UserError

if TYPE_CHECKING:
    from megatron_opdv.models.family import Family

# Megatron's fused kernels, as its --no-NAME-fusion flags name them. They need a GPU.
FUSIONS = ("bias_swiglu", "bias_gelu", "bias_dropout", "rope")


@dataclass(frozen=True)
class Layout:
    tensor_model_parallel_size: int = 1
    pipeline_model_parallel_size: int = 1
    decoder_first_pipeline_num_layers: int | None = None
    decoder_last_pipeline_num_layers: int | None = None
    sequence_parallel: bool = False
    use_distributed_optimizer: bool = False
    overlap_grad_reduce: bool = False
    overlap_param_gather: bool = False
    ddp_bucket_size: int | None = None
    recompute_granularity: str | None = None
    recompute_method: str | None = None
    recompute_num_layers: int | None = None
    recompute_modules: tuple[str, ...] = ()
    recompute_as_needed: bool = False
    fusions: tuple[str, ...] = ()  # those of FUSIONS that are on
    bf16: bool = False
    transformer_impl: str = "local"

    @property
    def transformer_engine(self) -> bool:
        return self.transformer_impl == "transformer_engine"

    def fuses(self, name: str) -> bool:
        return name in self.fusions

    @property
    def replica_size(self) -> int:
        return self.tensor_model_parallel_size * self.pipeline_model_parallel_size

    def stages(self, layers: int) -> list[range]:
        """Each stage's layers. Spare ones go to the later stages, as the first carries the encoder."""
        counts: list[int | None] = [None] * self.pipeline_model_parallel_size
        counts[0] = self.decoder_first_pipeline_num_layers
        counts[-1] = self.decoder_last_pipeline_num_layers
        free, left = counts.count(None), layers - sum(count or 0 for count in counts)
        shares = ((left + index) // free for index in range(free))
        ends = accumulate(next(shares) if count is None else count for count in counts)
        return [range(start, end) for start, end in pairwise([0, *ends])]

    def fitted(self, family: Family, world_size: int) -> Layout:
        """This layout with room for DeepStack on its first stage; or an error that names those that work."""
        layout = self._with_deepstack(family)
        if not (fault := layout._fault(family, world_size)):
            return layout
        tensor, pipeline = self.tensor_model_parallel_size, self.pipeline_model_parallel_size
        sizes = [(t, p) for t in range(1, world_size + 1) for p in range(1, world_size // t + 1)]
        possible = [
            size for size in sizes if not Layout(*size)._with_deepstack(family)._fault(family, world_size)
        ]
        nearest = sorted(possible, key=lambda size: abs(size[0] - tensor) + abs(size[1] - pipeline))[:3]
        options = "".join(
            f"\n  --tensor-model-parallel-size {t} --pipeline-model-parallel-size {p}" for t, p in nearest
        )
        raise UserError(f"{fault}. The nearest layouts that work with {world_size} process(es):{options}")

    def _with_deepstack(self, family: Family) -> Layout:
        first = self.stages(family.text.num_hidden_layers)[0]
        if self.decoder_first_pipeline_num_layers is None and len(first) < family.deepstack_levels:
            return replace(self, decoder_first_pipeline_num_layers=family.deepstack_levels)
        return self

    def _fault(self, family: Family, world_size: int) -> str | None:
        tensor, pipeline = self.tensor_model_parallel_size, self.pipeline_model_parallel_size
        layers = family.text.num_hidden_layers
        stages = self.stages(layers)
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
        if world_size % self.replica_size:
            return (
                f"--tensor-model-parallel-size {tensor} with --pipeline-model-parallel-size {pipeline} needs "
                f"a multiple of {self.replica_size} processes; start them with torchrun --nproc-per-node"
            )
        return None
