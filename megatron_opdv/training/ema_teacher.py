"""The teacher that is an exponential moving average of the student.

A shard is this rank's part of a trained parameter's float32 values. A group is one row's prompt, its
responses, and its views: the texts and images on which the teacher scores them.
"""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_opdv.config.settings import Settings
from megatron_opdv.models.lora.layers import holding_adapters
from megatron_opdv.training.batches.batch import Group
from megatron_opdv.training.meter import Meter
from megatron_opdv.training.optimizer.shards import StateDict, buffers_of, write_shards
from megatron_opdv.training.student import Student
from megatron_opdv.training.teacher import Scored, score_views
from megatron_opdv.training.vision import Vision


class _Buffer(NamedTuple):
    """The teacher's counterpart of one of DDP's parameter buffers."""

    group: dist.ProcessGroup  # the ranks that each own an equal part of every bucket
    buckets: list[Tensor]


class EmaTeacher:
    """A `Teacher` with its own values of what trains. It borrows the student's modules and frozen weights.

    The average is float32, as bf16 would round its small moves away, and is sharded like Adam's state.

    Attributes:
        model: The student's modules.
        vision: Encodes their images.
    """

    def __init__(self, settings: Settings, student: Student, vision: Vision, meter: Meter) -> None:
        self._settings = settings
        self.vision = vision
        self._meter = meter
        self.model = student.model
        self._optimizer = student.optimizer
        self._shards = student.optimizer.shards
        self._all_gathers: list[Any] = []  # those in flight
        # For each shard: the whole parameter in the model's dtype, and this rank's part of it in float32.
        # `to(shard.master)` takes the master's dtype and device, so offloading moves the average too.
        self._weights, self._buffers = self._allocate()
        self._average = [
            shard.slice_of(weight).to(shard.master)
            for shard, weight in zip(self._shards, self._weights, strict=True)
        ]
        self.loaded(kinds=())  # start as a copy of the student
        with self.in_model():
            self.head_weight = self.model.head_weight.detach() if self.model.post_process else None

    def score(self, groups: list[Group], distilled_views: int) -> Scored:
        """Score each group's responses after each view. The first `distilled_views` keep hidden states."""
        # `holding_adapters` fuses each layer's LoRA matrices once for all the passes.
        with self.in_model(), torch.no_grad(), holding_adapters(self.model):
            return score_views(self.model, groups, distilled_views, self._settings, self.vision, self._meter)

    def decoding(self) -> AbstractContextManager[None]:
        """Return a context within which `model` holds the teacher's weights, for the embedded engine."""
        self._optimizer.wait()  # for any parameter all-gather, before the weights are swapped
        return self.in_model()

    def follow(self) -> None:
        """Move the average towards the student by --teacher-ema-rate, unless the step was skipped."""
        if self._updates == self._optimizer.updates:
            return
        with self._meter("optimizer"):
            self._wait()
            torch._foreach_lerp_(self._average, self._student_masters(), self._settings.teacher_ema_rate)
            self._write_weights()

    def state_dict(self) -> StateDict:
        """Return the float32 average, one flat tensor for each shard."""
        self._wait()  # in float32 the average lies in the buffers that are being gathered
        return {"teacher": self._average}

    def loaded(self, kinds: Collection[str]) -> None:
        """Set the teacher's weights after a checkpoint is loaded, whose kinds of tensor are `kinds`.

        If it had no teacher, the moving average starts as a copy of the student.
        """
        if "teacher" not in kinds:
            torch._foreach_copy_(self._average, self._student_masters())
        self._write_weights()

    @contextmanager
    def in_model(self) -> Iterator[None]:
        """Within the block, the student's modules hold the teacher's weights, and are in evaluation mode."""
        self._wait()
        student_weights = [shard.parameter.data for shard in self._shards]
        try:
            self._swap_in(self._weights)
            with self.model.evaluating():
                yield
        finally:
            self._swap_in(student_weights)

    def _swap_in(self, weights: list[Tensor]) -> None:
        """Point each trained parameter of the student's modules at its tensor in `weights`. No copy."""
        for shard, weight in zip(self._shards, weights, strict=True):
            shard.parameter.data = weight

    def _write_weights(self) -> None:
        """Cast this rank's float32 average into the teacher's weights, and all-gather the other ranks'.

        With --overlap-param-gather it returns before they have arrived; `_wait` waits for them.
        """
        self._updates = self._optimizer.updates  # the student's updates that the average includes
        write_shards(self._shards, self._average, self._weights)
        for group, buckets in self._buffers:
            with dist._coalescing_manager(group, async_ops=True) as all_gather:
                for bucket in buckets:
                    local_part = bucket.chunk(group.size())[group.rank()]
                    dist.all_gather_into_tensor(bucket, local_part, group)
            self._all_gathers.append(all_gather)
        if not self._settings.layout.overlap_param_gather:
            self._wait()

    def _wait(self) -> None:
        """Wait until the other ranks' shards of the weights have arrived."""
        while self._all_gathers:
            self._all_gathers.pop().wait()

    def _allocate(self) -> tuple[list[Tensor], list[_Buffer]]:
        """Allocate the teacher's copy of each trained parameter, and return those and their buffers.

        With a sharded optimizer the copies are views of flat buffers, laid out like DDP's so that they
        can be all-gathered by bucket. Otherwise there are no buffers.
        """
        if not self._optimizer.sharded:
            return [torch.empty_like(shard.parameter) for shard in self._shards], []
        weight_of = {}
        buffers = []
        for ddp_buffer in buffers_of(self._optimizer.ddp):
            flat = torch.zeros_like(ddp_buffer.param_data)
            for parameter, (start, end, _) in ddp_buffer.param_index_map.items():
                weight_of[parameter] = flat[start:end].view(parameter.shape)
            buckets = [flat[start:end] for start, end in ddp_buffer.bucket_indices]
            buffers.append(_Buffer(ddp_buffer.data_parallel_group, buckets))
        return [weight_of[shard.parameter] for shard in self._shards], buffers

    def _student_masters(self) -> list[Tensor]:
        """The student's float32 weights, one flat tensor for each shard."""
        return [shard.master.detach().view(-1) for shard in self._shards]
