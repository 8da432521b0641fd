"""The student's exponential moving average, in the student's layout."""

from __future__ import annotations

import torch
from torch import Tensor

from megatron_opdv.config import Settings
from megatron_opdv.models.vlm import VisionLanguageModel
from megatron_opdv.training.shards import publish
from megatron_opdv.training.student import Student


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
        self.average: list[Tensor] = [
            shard.of(parameter).float()
            for shard, parameter in zip(student.shards, self._parameters, strict=True)
        ]
        self.copy_student()

    def copy_student(self) -> None:
        torch._foreach_copy_(self.average, self._masters())
        self.publish()

    def follow(self) -> None:
        torch._foreach_lerp_(self.average, self._masters(), self._rate)
        self.publish()

    def publish(self) -> None:
        for shard, values, parameter in zip(
            self._student.shards, self.average, self._parameters, strict=True
        ):
            publish(shard, values, parameter, self._student.sharded_over)

    def _masters(self) -> list[Tensor]:
        return [shard.master.detach().view(-1) for shard in self._student.shards]
