"""This process's tensor-, pipeline- and data-parallel groups."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import timedelta

from megatron.core import parallel_state
from torch.distributed import ProcessGroup

from megatron_opdv.config.layout import Layout


@dataclass(frozen=True)
class ParallelDims:
    """A replica is the ranks that hold one copy of the model: one data-parallel rank."""

    tensor: ProcessGroup
    pipeline: ProcessGroup
    data: ProcessGroup

    @staticmethod
    def create(layout: Layout, timeout: timedelta) -> ParallelDims:
        """Also sets Megatron's global groups, which its layers read. Our code uses the returned value."""
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(
            tensor_model_parallel_size=layout.tensor_model_parallel_size,
            pipeline_model_parallel_size=layout.pipeline_model_parallel_size,
            distributed_timeout_minutes=int(timeout.total_seconds() / 60),
        )
        return ParallelDims(
            parallel_state.get_tensor_model_parallel_group(),
            parallel_state.get_pipeline_model_parallel_group(),
            parallel_state.get_data_parallel_group(),
        )

    @property
    def first_stage(self) -> bool:
        return self.pipeline.rank() == 0

    @property
    def last_stage(self) -> bool:
        return self.pipeline.rank() == self.pipeline.size() - 1

    @property
    def leads_replica(self) -> bool:
        return self.first_stage and self.tensor.rank() == 0
