"""The student's exponential moving average, in the student's layout."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_opdv.config.settings import Settings
from megatron_opdv.models.vlm import VisionLanguageModel
from megatron_opdv.training.student import Student
from megatron_opdv.training.trainable import write_own


class Teacher:
    """The average is float32, as bf16 would round its small moves away, and is sharded like Adam's state."""

    def __init__(self, settings: Settings, student: Student) -> None:
        self._rate, self._student = settings.teacher_ema_rate, student
        shared = student.model.pre_process and settings.vision_encoder == "shared"
        self.model = VisionLanguageModel(
            student.model.family, settings.layout, student.model.encoder if shared else None
        )
        self.model.to(student.shards[0].parameter.device).requires_grad_(False).eval()
        by_name = {rule.name: parameter for rule, parameter in self.model.mapped_parameters()}
        self._parameters = [by_name[shard.rule.name] for shard in student.shards]
        self._overlap = settings.layout.overlap_param_gather
        self._buckets = self._flatten() if student.sharded_over is not None else []
        self._gathering: list[Any] = []
        self.average: list[Tensor] = [
            shard.of(parameter).float()
            for shard, parameter in zip(student.shards, self._parameters, strict=True)
        ]
        self.copy_student()

    def copy_student(self) -> None:
        self.gathered()
        torch._foreach_copy_(self.average, self._masters())
        self.publish()

    def follow(self) -> None:
        self.gathered()
        torch._foreach_lerp_(self.average, self._masters(), self._rate)
        self.publish()

    def publish(self) -> None:
        """Set the parameters from the average: this rank's share, then the others' by one gather a type."""
        write_own(self._student.shards, self.average, self._parameters)
        group = self._student.sharded_over
        for buckets in self._buckets:
            assert group is not None
            with dist._coalescing_manager(group, async_ops=True) as gathering:
                for bucket in buckets:
                    dist.all_gather_into_tensor(bucket, bucket.chunk(group.size())[group.rank()], group)
            self._gathering.append(gathering)
        if not self._overlap:
            self.gathered()

    def gathered(self) -> VisionLanguageModel:
        """The model, once it has every rank's share. Whatever reads its weights must get it here."""
        while self._gathering:
            self._gathering.pop().wait()
        return self.model

    def _flatten(self) -> list[list[Tensor]]:
        """Move the parameters into buffers laid out like the student's, and return each one's buckets."""
        own = {
            shard.parameter: each for shard, each in zip(self._student.shards, self._parameters, strict=True)
        }
        buckets = []
        for buffer in self._student.ddp.buffers:
            flat = torch.zeros_like(buffer.param_data)
            for parameter, (start, end, _) in buffer.param_index_map.items():
                own[parameter].data = flat[start:end].view(parameter.shape)
            buckets.append([flat[start:end] for start, end in buffer.bucket_indices])
        return buckets

    def _masters(self) -> list[Tensor]:
        return [shard.master.detach().view(-1) for shard in self._student.shards]
