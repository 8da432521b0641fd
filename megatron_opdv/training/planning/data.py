"""Opens and checks a run's rows, and its saved rollouts."""

from dataclasses import dataclass, replace

from megatron_opdv.checkpoint.folders import Checkpoint
from megatron_opdv.config.flags import dashed
from megatron_opdv.config.settings import Settings
from megatron_opdv.data.check import RowCheck
from megatron_opdv.data.prompts import PromptBuilder
from megatron_opdv.data.readers import open_rows
from megatron_opdv.distributed.world import World
from megatron_opdv.errors import UserError
from megatron_opdv.methods.base import METHODS, Method
from megatron_opdv.models.hub import HfModel
from megatron_opdv.rollout.replay import ReplayEngine
from megatron_opdv.training.batches.schedule import CheckedRows, Schedule


@dataclass(frozen=True)
class TrainingData:
    prompts: PromptBuilder
    teacher_prompts: PromptBuilder
    schedule: Schedule
    held_out: CheckedRows | None
    replay: ReplayEngine | None

    @property
    def longest_prompt(self) -> int:
        return max(max(each.lengths.values()) for each in (self.schedule.checked, self.held_out) if each)

    def start_after(self, start: Checkpoint | None, last_step: int) -> None:
        if start and start.left_out is not None:
            self.schedule.keep_order(start.left_out)
        steps = range(start.step + 1 if start else 1, last_step + 1)
        if self.replay and (missing := next((step for step in steps if step not in self.replay.steps), None)):
            raise UserError(
                f"--replay-rollouts has nothing for step {missing}. Add it, or lower --train-iters."
            )


def open_data(settings: Settings, source: HfModel, world: World | None) -> tuple[Method, TrainingData]:
    """The method comes with the final settings, as the data may decide the number of steps."""
    rows = open_rows(settings.data_path, settings.box_format, settings.column)
    prompts = teacher_prompts = PromptBuilder(source.folder, settings.image_limits)
    if settings.teacher_max_pixels:
        teacher_prompts = PromptBuilder(source.folder, settings.teacher_image_limits)
    replay = None
    if settings.replay_rollouts:
        replay = ReplayEngine(
            settings.replay_rollouts, len(rows), source.vocab_size, source.end_ids, rows.fingerprint
        )
        settings = _follow_replay(settings, replay)
    method = METHODS[settings.method](settings)
    schedule = Schedule(
        CheckedRows(rows, method.row_check(prompts, teacher_prompts), settings, world), settings, replay
    )
    held_out = None
    if settings.valid_data_path:
        check = RowCheck(needs_answer=True, prompts=prompts, max_prompt_length=settings.max_prompt_length)
        held_out = CheckedRows(
            open_rows(settings.valid_data_path, settings.box_format, settings.column), check, settings, world
        )
        held_out.check(list(range(len(held_out.rows))))
        held_out.require_a_good_row()
    return method, TrainingData(prompts, teacher_prompts, schedule, held_out, replay)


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
