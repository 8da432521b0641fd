"""Opens and checks a run's rows, and its saved rollouts."""

import copy
import math
from dataclasses import dataclass, replace

import numpy as np

from megatron_opdv.checkpoint import folders
from megatron_opdv.checkpoint.folders import Checkpoint
from megatron_opdv.config.flags import dashed
from megatron_opdv.config.settings import Settings
from megatron_opdv.data.check import RowCheck, scale_to_fit
from megatron_opdv.data.collection.row_set import open_set
from megatron_opdv.data.dialect import STANDARD, Dialect
from megatron_opdv.data.prompts import PromptBuilder, PromptShape
from megatron_opdv.data.split_names import HELD_OUT
from megatron_opdv.distributed.world import World
from megatron_opdv.errors import UserError
from megatron_opdv.methods.base import METHODS, Method
from megatron_opdv.migrations.run_folder import read_run_config
from megatron_opdv.models.hub import HfModel, load_prompt_builder
from megatron_opdv.rollout.replay import ReplayEngine
from megatron_opdv.run.image_scaling import target_length
from megatron_opdv.run.start import row_dialect
from megatron_opdv.training.batches.schedule import CheckedRows, Schedule
from megatron_opdv.training.planning.held_out import Split, choose_split


@dataclass(frozen=True)
class TrainingData:
    prompts: PromptBuilder
    teacher_prompts: PromptBuilder
    schedule: Schedule
    held_out: CheckedRows | None
    replay: ReplayEngine | None
    dialect: Dialect  # how the rows are read
    scaling_is_settled: bool = False  # whether a checkpoint has decided how far images are scaled

    @property
    def checked_sets(self) -> list[CheckedRows]:
        """The training rows, and the held-out ones if there are any."""
        return [rows for rows in (self.schedule.checked, self.held_out) if rows]

    @property
    def longest_prompt(self) -> int:
        return max(max(rows.lengths.values()) for rows in self.checked_sets)

    def shapes(self) -> set[PromptShape]:
        """Those of the student's prompts, in the rows that have been checked."""
        return {row.shape for rows in self.checked_sets for row in rows.good.values() if row.shape}

    def scale_to(self, target_length: int | None) -> None:
        """Scale images to fit prompts of another length, and update the rows' lengths."""
        self.prompts.scale_to(target_length)
        if self.teacher_prompts.target_length is not None:
            self.teacher_prompts.scale_to(target_length)
        for rows in self.checked_sets:
            for index, row in rows.good.items():
                assert row.shape
                rows.lengths[index] = self.prompts.scaled_length(row.shape)

    def with_longest_prompt(self, length: int) -> "TrainingData":
        """A copy for memory estimates alone, in which no prompt is longer than `length`."""

        def shortened(rows: CheckedRows) -> CheckedRows:
            other = copy.copy(rows)
            other.lengths = {0: min(length, max(rows.lengths.values()))}
            return other

        schedule = copy.copy(self.schedule)
        schedule.checked = shortened(self.schedule.checked)
        return replace(self, schedule=schedule, held_out=shortened(self.held_out) if self.held_out else None)

    def start_after(self, start: Checkpoint | None, last_step: int) -> None:
        if start and start.left_out is not None:
            self.schedule.keep_order(start.left_out)
        steps = range(start.step + 1 if start else 1, last_step + 1)
        if self.replay and (missing := next((step for step in steps if step not in self.replay.steps), None)):
            raise UserError(
                f"--replay-rollouts has nothing for step {missing}. Add it, or lower --train-iters."
            )


def open_data(
    settings: Settings, source: HfModel, world: World | None, teacher_prompts: PromptBuilder | None
) -> tuple[Method, TrainingData, Split]:
    """The method comes with the final settings, as the data may decide the number of steps."""
    reading = settings.box_format, settings.column, settings.box_padding
    rows = open_set(settings.data_path, *reading)
    dialect = row_dialect(settings, rows.fingerprint)
    if dialect != STANDARD:
        rows = open_set(settings.data_path, *reading, dialect=dialect)
    prompts = load_prompt_builder(source.folder, settings.image_limits, settings.chat)
    if settings.teacher_max_pixels and not teacher_prompts:
        teacher_prompts = load_prompt_builder(source.folder, settings.teacher_image_limits, settings.chat)
    teacher_prompts = teacher_prompts or prompts
    length, is_settled = target_length(settings, rows.fingerprint)
    scale_to_fit(settings, prompts, teacher_prompts, length)
    split = choose_split(settings, rows, world)
    training, held_back = split.sides
    if settings.epochs:
        steps = round(settings.epochs * len(training) / settings.global_batch_size, 9)
        settings = replace(settings, train_iters=max(1, math.ceil(steps)))
    replay = None
    if settings.replay_rollouts:
        replay = ReplayEngine(
            settings.replay_rollouts, len(rows), source.vocab_size, source.end_ids, rows.fingerprint
        )
        settings = _follow_replay(settings, replay)
    settings = _with_warm_up(settings)
    method = METHODS[settings.method](settings)
    checked = CheckedRows(rows, method.row_check(prompts, teacher_prompts), settings, world)
    schedule, held_out = Schedule(checked, training, settings, replay), None
    if settings.valid_data_path:
        rows = open_set(settings.valid_data_path, *reading, splits=HELD_OUT, dialect=dialect)
        held_back = np.arange(len(rows))
    if len(held_back):
        check = RowCheck(needs_answer=True, prompts=prompts, max_prompt_length=settings.max_prompt_length)
        held_out = CheckedRows(rows, check, settings, world)
        held_out.check(held_back.tolist())
        held_out.require_a_good_row()
    data = TrainingData(prompts, teacher_prompts, schedule, held_out, replay, dialect, is_settled)
    return method, data, split


def _with_warm_up(settings: Settings) -> Settings:
    """By default a short run warms up for a sixth of its steps. One that goes on keeps its warm-up."""
    if {"lr_warmup_iters", "lr_warmup_fraction"} & settings.given.keys():
        return settings
    steps = min(settings.lr_warmup_iters, settings.train_iters // 6)
    if folders.latest(settings.save):
        steps = read_run_config(settings.save).get("settings", {}).get("lr_warmup_iters", steps)
    return replace(settings, lr_warmup_iters=steps)


def _follow_replay(settings: Settings, replay: ReplayEngine) -> Settings:
    """Saved rollouts decide the sizes; a flag that gives one is a limit that they must keep."""
    assert settings.replay_rollouts
    if settings.replay_rollouts.resolve().is_relative_to((settings.save / "rollouts").resolve()) or (
        settings.replay_rollouts.resolve() == settings.save.resolve()
    ):
        raise UserError(
            "--replay-rollouts names the rollouts that this run would overwrite. Choose another --save."
        )
    sizes = {"global_batch_size": replay.most_rows, "rollouts_per_prompt": replay.most_responses}
    for name, size in (sizes | {"max_response_length": replay.longest}).items():
        if name in settings.given and size > getattr(settings, name):
            raise UserError(
                f"{dashed(name)} is {getattr(settings, name)}, but the saved rollouts need {size}; remove it."
            )
    return settings if "train_iters" in settings.given else replace(settings, train_iters=replay.steps[-1])
