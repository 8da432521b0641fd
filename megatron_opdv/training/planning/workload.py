"""The facts about a run that decide its memory. They hold no rows, so a search can vary them cheaply.

A "sharp" prompt or view shows the teacher the whole image at a higher resolution than the student's. The
teacher's "first glance" is its own greedy answer to a row, which BlinkOPD compares with the student's.
"""

import math
import os
from dataclasses import dataclass, replace
from typing import Any, Self

from megatron_opdv.config.layout import Layout
from megatron_opdv.config.settings import Settings
from megatron_opdv.methods.base import Method
from megatron_opdv.models.families.base import Family
from megatron_opdv.models.fit import teacher_layout
from megatron_opdv.models.trainable import Trainable
from megatron_opdv.training.planning.teacher import TeacherModel

# A sharp prompt has at most this many times the student's tokens: four tiles and an overview, for one tile.
_MOST_SHARP_RATIO = 5


@dataclass(frozen=True)
class ModelShape:
    """A model as it is spread over the ranks: the student, or a frozen teacher.

    Attributes:
        family: Its architecture and sizes.
        trainable: Which of its parameters train.
        layout: Its parallelism, precision and recomputation.
        tied: Whether its output head is its embedding.
        four_bit: Whether the weights of its blocks are held in 4 bits.
    """

    family: Family
    trainable: Trainable
    layout: Layout
    tied: bool
    four_bit: bool = False


@dataclass(frozen=True)
class Workload:
    """All that the memory estimate reads.

    Attributes:
        settings: The run's settings.
        method: The training method.
        trainable: The student's family, and which of its parameters train.
        tied: Whether the student's output head is its embedding.
        teacher: The model of --teacher-hf-model, if there is one.
        needs_sampler: Whether responses are drawn, for training or for the held-out rows.
        longest_prompt: In tokens, of the training rows and the held-out ones.
        longest_training_prompt: In tokens, of the training rows alone.
        longest_sharp_prompt: In tokens, of the teacher's sharp views; 0 if there are none.
    """

    settings: Settings
    method: Method
    trainable: Trainable
    tied: bool
    teacher: TeacherModel | None
    needs_sampler: bool
    longest_prompt: int
    longest_training_prompt: int
    longest_sharp_prompt: int = 0

    @property
    def student(self) -> ModelShape:
        """The model that trains, in the run's layout."""
        settings = self.settings
        return ModelShape(
            self.trainable.family, self.trainable, settings.layout, self.tied, settings.load_in_4bit
        )

    @property
    def frozen_teacher(self) -> ModelShape | None:
        """The model of --teacher-hf-model in the layout that it runs in, or None without that flag."""
        if not self.teacher:
            return None
        family = self.teacher.family
        layout = teacher_layout(self.settings.layout, family)
        return ModelShape(family, Trainable(family), layout, self.teacher.source.tied)

    @property
    def has_ema_teacher(self) -> bool:
        """Whether the teacher is the student's exponential moving average."""
        return self.method.has_teacher and not self.teacher

    @property
    def teacher_decodes(self) -> bool:
        """Whether the teacher draws responses: its first glances, or those that are trained on."""
        writes_responses = self.method.teacher_responds and not self.settings.replay_rollouts
        return writes_responses or self.method.teacher_glances

    @property
    def state_bytes(self) -> int:
        """The bytes of a trained parameter's float32 value, Adam's two moments, and any moving average."""
        return 16 if self.has_ema_teacher else 12

    @property
    def prompts_per_replica(self) -> int:
        """The prompts of a step that one data-parallel replica gets, if they are shared out evenly."""
        settings = self.settings
        return math.ceil(settings.global_batch_size * settings.layout.replica_size / world_size(settings))

    def with_settings(self, **changes: Any) -> Self:
        """Return a copy in which the named settings have other values."""
        return replace(self, settings=replace(self.settings, **changes))

    def with_longest_prompt(self, length: int) -> Self:
        """Return a copy in which no prompt of the student's is longer than `length` tokens.

        The teacher's sharp prompts shrink with them, unless --teacher-max-pixels fixes their size.
        """
        longest_sharp_prompt = self.longest_sharp_prompt
        if not self.settings.teacher_max_pixels:
            longest_sharp_prompt = min(longest_sharp_prompt, _MOST_SHARP_RATIO * length)
        return replace(
            self,
            longest_sharp_prompt=longest_sharp_prompt,
            longest_prompt=min(length, self.longest_prompt),
            longest_training_prompt=min(length, self.longest_training_prompt),
        )


def world_size(settings: Settings) -> int:
    """Return the number of ranks. Outside torchrun, a dry run plans for the fewest that its layout needs."""
    default = settings.layout.least_processes if settings.dry_run else 1
    return settings.world_size or int(os.environ.get("WORLD_SIZE", default))
