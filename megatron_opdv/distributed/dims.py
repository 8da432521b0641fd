"""This process's group in each kind of parallelism.

A pack is a packed micro-batch.
"""

from __future__ import annotations

from dataclasses import dataclass
from datetime import timedelta

from megatron.core import parallel_state
from torch.distributed import ProcessGroup

from megatron_opdv.config.layout import Layout
from megatron_opdv.distributed.context import NO_CONTEXT_PARALLEL, ContextParallel


@dataclass(frozen=True)
class ParallelDims:
    """The process groups that this rank belongs to.

    A replica is the tensor, context and pipeline ranks that work on the same packs: one data-parallel rank.
    Experts are not split by tensor rank. They are shared out over the ranks of a stage, of any replica.

    Attributes:
        tensor: The ranks that split each dense weight.
        pipeline: One rank of each stage.
        data: One rank of each replica.
        context: The ranks that split a pack's tokens.
        expert: The ranks that each hold other experts of a layer.
        data_and_context: The ranks that hold the same dense weights.
        expert_data: The ranks that hold the same experts.
    """

    tensor: ProcessGroup
    pipeline: ProcessGroup
    data: ProcessGroup
    context: ContextParallel
    expert: ProcessGroup
    data_and_context: ProcessGroup
    expert_data: ProcessGroup

    @staticmethod
    def create(layout: Layout, timeout: timedelta) -> ParallelDims:
        """Make the groups of `layout`. Every rank calls this.

        It also replaces Megatron's global groups, which its layers read. Our code uses the returned value.
        """
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(
            tensor_model_parallel_size=layout.tensor_model_parallel_size,
            pipeline_model_parallel_size=layout.pipeline_model_parallel_size,
            context_parallel_size=layout.context_parallel_size,
            expert_model_parallel_size=layout.expert_model_parallel_size,
            expert_tensor_parallel_size=1,
            distributed_timeout_minutes=int(timeout.total_seconds() / 60),
        )
        context = NO_CONTEXT_PARALLEL
        if layout.context_parallel_size > 1:
            context = ContextParallel(parallel_state.get_context_parallel_group())
        return ParallelDims(
            tensor=parallel_state.get_tensor_model_parallel_group(),
            pipeline=parallel_state.get_pipeline_model_parallel_group(),
            data=parallel_state.get_data_parallel_group(),
            context=context,
            expert=parallel_state.get_expert_model_parallel_group(),
            data_and_context=parallel_state.get_data_parallel_group(with_context_parallel=True),
            expert_data=parallel_state.get_expert_data_parallel_group(),
        )

    @property
    def first_stage(self) -> bool:
        """True on the pipeline stage that has the vision encoder and the embedding."""
        return self.pipeline.rank() == 0

    @property
    def last_stage(self) -> bool:
        """True on the pipeline stage that has the output head."""
        return self.pipeline.rank() == self.pipeline.size() - 1

    @property
    def is_stage_leader(self) -> bool:
        """True on tensor rank 0 and context rank 0: one rank of each stage of each replica."""
        return self.tensor.rank() == 0 and self.context.rank == 0

    @property
    def is_replica_leader(self) -> bool:
        """True on the leader of the first stage: one rank of each replica."""
        return self.first_stage and self.is_stage_leader
