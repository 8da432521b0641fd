"""This process's group in each kind of parallelism."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import timedelta

from megatron.core import parallel_state
from torch.distributed import ProcessGroup

from megatron_opdv.config.layout import Layout
from megatron_opdv.distributed.context import NO_CONTEXT_PARALLEL, ContextParallel


@dataclass(frozen=True)
class ParallelDims:
    """A replica is the ranks that work on the same groups: one data-parallel rank.

    Experts are not cut by tensor rank. They are shared out over ranks of a stage, of any replica.
    """

    tensor: ProcessGroup
    pipeline: ProcessGroup
    data: ProcessGroup
    context: ContextParallel
    expert: ProcessGroup
    data_and_context: ProcessGroup  # hold the same dense weights: data and context
    expert_data: ProcessGroup

    @staticmethod
    def create(layout: Layout, timeout: timedelta) -> ParallelDims:
        """Also sets Megatron's global groups, which its layers read. Our code uses the returned value."""
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(
            tensor_model_parallel_size=layout.tensor_model_parallel_size,
            pipeline_model_parallel_size=layout.pipeline_model_parallel_size,
            context_parallel_size=layout.context_parallel_size,
            expert_model_parallel_size=layout.expert_model_parallel_size,
            expert_tensor_parallel_size=1,
            distributed_timeout_minutes=int(timeout.total_seconds() / 60),
        )
        return ParallelDims(
            parallel_state.get_tensor_model_parallel_group(),
            parallel_state.get_pipeline_model_parallel_group(),
            parallel_state.get_data_parallel_group(),
            ContextParallel(parallel_state.get_context_parallel_group())
            if layout.context_parallel_size > 1
            else NO_CONTEXT_PARALLEL,
            parallel_state.get_expert_model_parallel_group(),
            parallel_state.get_data_parallel_group(with_context_parallel=True),
            parallel_state.get_expert_data_parallel_group(),
        )

    @property
    def first_stage(self) -> bool:
        return self.pipeline.rank() == 0

    @property
    def last_stage(self) -> bool:
        return self.pipeline.rank() == self.pipeline.size() - 1

    @property
    def is_stage_leader(self) -> bool:
        """Of its replica."""
        return self.tensor.rank() == self.context.rank == 0

    @property
    def is_replica_leader(self) -> bool:
        return self.first_stage and self.is_stage_leader
