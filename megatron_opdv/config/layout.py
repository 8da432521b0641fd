"""How a model is spread over processes, and in which precision and with which kernels it runs.

A pack is a packed micro-batch.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from megatron_opdv.config.flags import Requirement, field_values, flag, megatron_flag, with_flag
from megatron_opdv.errors import UserError

# Compiled functions, as Megatron's --no-NAME-fusion flags name them.
FUSIONS = ("bias_swiglu", "bias_gelu", "bias_dropout", "rope")
_UNFUSED = "as in Megatron: on a GPU, leave this function uncompiled"
_TENSOR = Requirement(
    lambda layout: layout.tensor_model_parallel_size > 1, "without --tensor-model-parallel-size"
)
_STAGES = Requirement(
    lambda layout: layout.pipeline_model_parallel_size > 1, "without --pipeline-model-parallel-size"
)
_FULL = Requirement(
    lambda layout: layout.recompute_granularity == "full", "without --recompute-granularity full"
)
_SELECTIVE = Requirement(
    lambda layout: layout.recompute_granularity == "selective", "without selective recomputation"
)


@dataclass(frozen=True)
class Layout:
    """Parallel sizes, recomputation, precision and kernels. The flags keep Megatron's names."""

    tensor_model_parallel_size: int = megatron_flag(1)
    pipeline_model_parallel_size: int = megatron_flag(1)
    context_parallel_size: int = megatron_flag(1, "ranks that share each pack's tokens and images")
    expert_model_parallel_size: int = megatron_flag(1, "ranks that share each layer's experts")
    decoder_first_pipeline_num_layers: int | None = megatron_flag(None, requires=[_STAGES])
    decoder_last_pipeline_num_layers: int | None = megatron_flag(None, requires=[_STAGES])
    sequence_parallel: bool = megatron_flag(False, requires=[_TENSOR])
    use_distributed_optimizer: bool = megatron_flag(False)
    optimizer_cpu_offload: bool = megatron_flag(
        False, "keep Adam's state and all float32 weights in host memory"
    )
    overlap_grad_reduce: bool = megatron_flag(False, "reduce gradients during the last pack's backward pass")
    overlap_param_gather: bool = megatron_flag(
        False,
        "gather the new weights of student and teacher in the background",
        requires=[with_flag("use_distributed_optimizer"), with_flag("overlap_grad_reduce")],
    )
    ddp_bucket_size: int | None = megatron_flag(
        None, "parameters reduced at once (40,000,000)", requires=[with_flag("overlap_grad_reduce")]
    )
    recompute_granularity: str | None = megatron_flag(None, choices=("full", "selective"))
    recompute_method: str | None = megatron_flag(None, choices=("uniform", "block"), requires=[_FULL])
    recompute_num_layers: int | None = megatron_flag(None, requires=[_FULL])
    recompute_activations: bool = megatron_flag(False, requires=[_SELECTIVE])
    recompute_modules: tuple[str, ...] = megatron_flag((), requires=[_SELECTIVE])
    recompute_as_needed: bool = flag(
        False, "for each pack, recompute as few layers as the GPU's memory allows"
    )
    bf16: bool = megatron_flag(False, "compute in bfloat16, with float32 master weights")
    transformer_impl: str = megatron_flag("local", "transformer_engine on a GPU that has it")
    no_bias_swiglu_fusion: bool = flag(False, _UNFUSED)
    no_bias_gelu_fusion: bool = flag(False, _UNFUSED)
    no_bias_dropout_fusion: bool = flag(False, _UNFUSED)
    no_rope_fusion: bool = flag(False, _UNFUSED)

    @property
    def transformer_engine(self) -> bool:
        """Whether the layers are Transformer Engine's, not Megatron's local ones."""
        return self.transformer_impl == "transformer_engine"

    @property
    def unfused(self) -> frozenset[str]:
        """The names in FUSIONS that a --no-NAME-fusion flag turns off."""
        return frozenset(name for name in FUSIONS if getattr(self, f"no_{name}_fusion"))

    @property
    def replica_size(self) -> int:
        """The number of ranks in one data-parallel replica."""
        return (
            self.tensor_model_parallel_size * self.context_parallel_size * self.pipeline_model_parallel_size
        )

    @property
    def least_processes(self) -> int:
        """The smallest world size for this layout. An expert-parallel group may span several replicas."""
        expert_ranks = self.expert_model_parallel_size * self.pipeline_model_parallel_size
        return math.lcm(self.replica_size, expert_ranks)

    def stages(self, layers: int) -> list[range]:
        """Divide a number of layers over the pipeline stages, and return each stage's layer indices.

        Flags may fix the first and last stages' layer counts. The other stages share the rest evenly, and
        the later ones take the remainder, as the first stage also holds the vision encoder.
        """
        counts: list[int | None] = [None] * self.pipeline_model_parallel_size
        counts[0] = self.decoder_first_pipeline_num_layers
        counts[-1] = self.decoder_last_pipeline_num_layers
        unsized_stages = counts.count(None)
        unassigned_layers = layers - sum(count or 0 for count in counts)
        # These add up to `unassigned_layers`, differ by at most one, and have the larger ones last.
        even_counts = ((unassigned_layers + index) // unsized_stages for index in range(unsized_stages))

        stages = []
        start = 0
        for count in counts:
            if count is None:
                count = next(even_counts)
            stages.append(range(start, start + count))
            start += count
        return stages


def layout_of(given: Mapping[str, Any], has_engine: bool) -> Layout:
    """Build a layout from the flags that the user gave.

    Raises UserError for a value that is out of range, an unsupported --recompute-modules, or a
    --transformer-impl that cannot run.

    Args:
        given: Flags by name. Those that are not the layout's are ignored.
        has_engine: Whether Transformer Engine can run. It is then the default.
    """
    values = field_values(Layout, given)
    _fill_in_recomputation(values)
    if set(values.get("recompute_modules", ())) - {"core_attn", "mlp"}:
        raise UserError("--recompute-modules takes core_attn and mlp.")

    available = ["transformer_engine", "local"] if has_engine else ["local"]
    chosen = values.setdefault("transformer_impl", available[0])
    if chosen not in available:
        raise UserError(
            f"--transformer-impl {chosen} is not available: Transformer Engine needs a GPU and its package."
        )
    return Layout(**values)


def _fill_in_recomputation(values: dict[str, Any]) -> None:
    """Complete `values`, the layout's flags that the user gave, with the recomputation that they imply.

    --recompute-as-needed is ours: for each pack it sets how many of the first layers are recomputed, which
    Megatron's "block" method allows. The Slurm scripts always pass it, so beside any other --recompute- flag
    it is dropped, and only makes the granularity default to "full".
    """
    if values.get("recompute_activations"):
        values.setdefault("recompute_granularity", "selective")
    if values.get("recompute_as_needed"):
        recompute_flags = {name for name in values if name.startswith("recompute_")}
        if recompute_flags == {"recompute_as_needed"}:
            values["recompute_method"] = "block"
        else:
            del values["recompute_as_needed"]
        values.setdefault("recompute_granularity", "full")
    if values.get("recompute_granularity") == "full":
        values.setdefault("recompute_method", "uniform")
        values.setdefault("recompute_num_layers", 1)
