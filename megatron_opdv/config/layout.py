"""How a model is spread over processes, and in which precision and with which kernels it runs."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from megatron_opdv.config.flags import Need, field_values, flag, megatron_flag, with_flag
from megatron_opdv.errors import UserError

# Compiled functions, as Megatron's --no-NAME-fusion flags name them.
FUSIONS = ("bias_swiglu", "bias_gelu", "bias_dropout", "rope")
_UNFUSED = "as in Megatron: on a GPU, leave this function uncompiled"
_TENSOR: Need = lambda s: s.tensor_model_parallel_size > 1, "without --tensor-model-parallel-size"
_STAGES: Need = lambda s: s.pipeline_model_parallel_size > 1, "without --pipeline-model-parallel-size"
_FULL: Need = lambda s: s.recompute_granularity == "full", "without --recompute-granularity full"
_SELECTIVE: Need = lambda s: s.recompute_granularity == "selective", "without selective recomputation"


@dataclass(frozen=True)
class Layout:
    tensor_model_parallel_size: int = megatron_flag(1)
    pipeline_model_parallel_size: int = megatron_flag(1)
    context_parallel_size: int = megatron_flag(1, "ranks that share each pack's tokens and images")
    expert_model_parallel_size: int = megatron_flag(1, "ranks that share each layer's experts")
    decoder_first_pipeline_num_layers: int | None = megatron_flag(None, needs=[_STAGES])
    decoder_last_pipeline_num_layers: int | None = megatron_flag(None, needs=[_STAGES])
    sequence_parallel: bool = megatron_flag(False, needs=[_TENSOR])
    use_distributed_optimizer: bool = megatron_flag(False)
    optimizer_cpu_offload: bool = megatron_flag(
        False, "keep Adam's state and all float32 weights in host memory"
    )
    overlap_grad_reduce: bool = megatron_flag(False, "reduce gradients during the last pack's backward pass")
    overlap_param_gather: bool = megatron_flag(
        False,
        "gather the new weights of student and teacher in the background",
        needs=[with_flag("use_distributed_optimizer"), with_flag("overlap_grad_reduce")],
    )
    ddp_bucket_size: int | None = megatron_flag(
        None, "parameters reduced at once (40,000,000)", needs=[with_flag("overlap_grad_reduce")]
    )
    recompute_granularity: str | None = megatron_flag(None)
    recompute_method: str | None = megatron_flag(None, needs=[_FULL])
    recompute_num_layers: int | None = megatron_flag(None, needs=[_FULL])
    recompute_activations: bool = megatron_flag(False, needs=[_SELECTIVE])
    recompute_modules: tuple[str, ...] = megatron_flag((), needs=[_SELECTIVE])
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
        return self.transformer_impl == "transformer_engine"

    @property
    def unfused(self) -> frozenset[str]:
        """Those of FUSIONS that their flags turn off."""
        return frozenset(name for name in FUSIONS if getattr(self, f"no_{name}_fusion"))

    @property
    def replica_size(self) -> int:
        sizes = self.tensor_model_parallel_size, self.context_parallel_size, self.pipeline_model_parallel_size
        return math.prod(sizes)

    @property
    def least_processes(self) -> int:
        """A stage's experts are shared out over its ranks, whichever replica those belong to."""
        return math.lcm(
            self.replica_size, self.expert_model_parallel_size * self.pipeline_model_parallel_size
        )

    def stages(self, layers: int) -> list[range]:
        """Each stage's layers. Spare ones go to the later stages, as the first carries the encoder."""
        counts: list[int | None] = [None] * self.pipeline_model_parallel_size
        counts[0] = self.decoder_first_pipeline_num_layers
        counts[-1] = self.decoder_last_pipeline_num_layers
        free, left = counts.count(None), layers - sum(count or 0 for count in counts)
        shares = ((left + index) // free for index in range(free))
        ends = accumulate(next(shares) if count is None else count for count in counts)
        return [range(start, end) for start, end in pairwise([0, *ends])]


def layout_of(given: Mapping[str, Any], has_engine: bool) -> Layout:
    """`has_engine` says whether Transformer Engine can run."""
    values = field_values(Layout, given)
    if given.get("recompute_activations"):
        values.setdefault("recompute_granularity", "selective")
    if values.pop("recompute_as_needed", False):
        # The recipes pass it, so any other --recompute- flag of the user's must win.
        if not any(name.startswith("recompute_") for name in values):
            values |= {"recompute_as_needed": True, "recompute_method": "block"}
        values.setdefault("recompute_granularity", "full")
    if values.get("recompute_granularity") == "full":
        values = {"recompute_method": "uniform", "recompute_num_layers": 1} | values
    if set(values.get("recompute_modules", ())) - {"core_attn", "mlp"}:
        raise UserError("--recompute-modules takes core_attn and mlp.")
    chosen = values.setdefault("transformer_impl", "transformer_engine" if has_engine else "local")
    if chosen != "local" and not (has_engine and chosen == "transformer_engine"):
        raise UserError(
            f"--transformer-impl {chosen} is not available: Transformer Engine needs a GPU and its package."
        )
    return Layout(**values)
