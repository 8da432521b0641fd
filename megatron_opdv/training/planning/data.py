"""Opens and checks a run's rows, and its saved rollouts.

A prompt's "shape" is what decides its length without any pixels: its text's tokens and its images' sizes. A
"sharp" view shows the teacher the whole image at a higher resolution than the student's. A "dialect" is how
an earlier release read rows, which a run that it began must keep.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from megatron_opdv.checkpoint import folders
from megatron_opdv.checkpoint.folders import Checkpoint
from megatron_opdv.config.flags import dashed
from megatron_opdv.config.settings import Settings
from megatron_opdv.data.check import RowCheck, scale_to_fit
from megatron_opdv.data.collection.row_set import RowSet, open_set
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
from megatron_opdv.run.start import row_dialect, with_stored_view
from megatron_opdv.training.batches.schedule import CheckedRows, Schedule
from megatron_opdv.training.planning.held_out import Split, choose_split


@dataclass(frozen=True)
class TrainingData:
    """A run's rows, and what turns them into prompts.

    Attributes:
        prompts: Builds the student's prompts.
        teacher_prompts: Builds the teacher's. It is `prompts`, unless it has its own model or limits.
        schedule: The checked training rows, and which of them each step gets.
        held_out: The checked rows that the run is scored on, if there are any.
        replay: With --replay-rollouts, the saved responses.
        dialect: How the rows are read.
        scaling_is_settled: Whether the run resumes, and must scale images as its checkpoint's run did.
    """

    prompts: PromptBuilder
    teacher_prompts: PromptBuilder
    schedule: Schedule
    held_out: CheckedRows | None
    replay: ReplayEngine | None
    dialect: Dialect
    scaling_is_settled: bool = False

    @property
    def checked_sets(self) -> list[CheckedRows]:
        """The training rows, and the held-out ones if there are any."""
        return [rows for rows in (self.schedule.checked, self.held_out) if rows]

    @property
    def longest_prompt(self) -> int:
        """The tokens of the longest prompt, of the training rows and the held-out ones."""
        return max(max(rows.lengths.values()) for rows in self.checked_sets)

    @property
    def longest_training_prompt(self) -> int:
        """The tokens of the longest prompt of the training rows."""
        return max(self.schedule.checked.lengths.values())

    @property
    def longest_sharp_prompt(self) -> int:
        """The tokens of the teacher's longest prompt in the rows whose view is `sharp`; 0 without any."""
        shapes = {row.teacher_shape for row in self.schedule.checked.good.values()}
        lengths = [self.teacher_prompts.scaled_length(shape) for shape in shapes if shape and shape.sharp]
        return max(lengths, default=0)

    def shapes(self) -> set[PromptShape]:
        """Return the distinct shapes of the student's prompts, in the rows that have been checked."""
        shapes: set[PromptShape] = set()
        for rows in self.checked_sets:
            shapes.update(row.shape for row in rows.good.values() if row.shape)
        return shapes

    def scale_to(self, target_length: int | None) -> None:
        """Scale images to fit prompts of `target_length` tokens from now on, and update the rows' lengths."""
        self.prompts.scale_to(target_length)
        # A teacher with a pixel limit of its own has no target length, and keeps that limit.
        if self.teacher_prompts.target_length is not None:
            self.teacher_prompts.scale_to(target_length)
        for rows in self.checked_sets:
            for index, row in rows.good.items():
                assert row.shape
                rows.lengths[index] = self.prompts.scaled_length(row.shape)

    def start_after(self, start: Checkpoint | None, last_step: int) -> None:
        """Keep the order of rows that the run of `start` had.

        `start` is the checkpoint that this run starts from, if any. It lists the rows that its run skipped.

        Raises:
            UserError: If the saved rollouts lack one of the steps up to `last_step` that are still to do.
        """
        if start and start.left_out is not None:
            self.schedule.keep_order(start.left_out)
        if not self.replay:
            return
        first_step = start.step + 1 if start else 1
        missing = set(range(first_step, last_step + 1)).difference(self.replay.steps)
        if missing:
            raise UserError(
                f"--replay-rollouts has nothing for step {min(missing)}. Add it, or lower --train-iters."
            )


def open_data(
    settings: Settings, source: HfModel, world: World | None, teacher_prompts: PromptBuilder | None
) -> tuple[Method, TrainingData, Split]:
    """Open, split and check the run's rows. Every rank calls this; a dry run has no `world`.

    Args:
        teacher_prompts: The prompt builder of a frozen teacher, if there is one.

    Returns:
        The method, the data, and the split of --data-path. The method holds the final settings, as the data
        may decide the number of steps.
    """
    reading = (settings.box_format, settings.column, settings.box_padding)
    rows = open_set(settings.data_path, *reading)
    # A continued run keeps its way of reading rows, its teacher's view, and its scaling of images.
    dialect = row_dialect(settings, rows.fingerprint)
    if dialect != STANDARD:
        rows = open_set(settings.data_path, *reading, dialect=dialect)
    settings = with_stored_view(settings, rows.fingerprint)

    prompts = load_prompt_builder(source.folder, settings.image_limits, settings.chat)
    if settings.teacher_max_pixels and not teacher_prompts:
        teacher_prompts = load_prompt_builder(source.folder, settings.teacher_image_limits, settings.chat)
    teacher_prompts = teacher_prompts or prompts
    length, scaling_is_settled = target_length(settings, rows.fingerprint)
    scale_to_fit(settings, prompts, teacher_prompts, length)
    # The student answers sharp views too, to score rows that have no answer. So it needs their resolution.
    if teacher_prompts is not prompts:
        prompts.sharpen(prompts, settings.teacher_max_pixels, settings.max_prompt_length)

    split = choose_split(settings, rows, world)
    settings = _with_epochs(settings, len(split.sides.training))
    replay = None
    if settings.replay_rollouts:
        replay = ReplayEngine(
            settings.replay_rollouts, len(rows), source.vocab_size, source.end_ids, rows.fingerprint
        )
        _refuse_own_rollouts(settings.replay_rollouts, settings.save)
        settings = _follow_replay(settings, replay)
    settings = _with_warm_up(settings)

    method = METHODS[settings.method](settings)
    checked = CheckedRows(rows, method.row_check(prompts, teacher_prompts), settings, world)
    schedule = Schedule(checked, split.sides.training, settings, replay)
    if settings.valid_data_path:
        valid_rows = open_set(settings.valid_data_path, *reading, splits=HELD_OUT, dialect=dialect)
        held_out = _check_held_out(valid_rows, list(range(len(valid_rows))), prompts, settings, world)
    else:
        held_out = _check_held_out(rows, split.sides.held_out.tolist(), prompts, settings, world)
    data = TrainingData(prompts, teacher_prompts, schedule, held_out, replay, dialect, scaling_is_settled)
    return method, data, split


def _check_held_out(
    rows: RowSet, indices: list[int], prompts: PromptBuilder, settings: Settings, world: World | None
) -> CheckedRows | None:
    """Check that the rows at `indices` can be scored. Return None if there are no indices.

    Raises UserError if none is good, or under --on-bad-row error if any is bad.
    """
    if not indices:
        return None
    check = RowCheck(prompts=prompts, max_prompt_length=settings.max_prompt_length)
    held_out = CheckedRows(rows, check, settings, world)
    held_out.check(indices)
    held_out.require_a_good_row()
    return held_out


def _with_epochs(settings: Settings, training_rows: int) -> Settings:
    """The settings with --epochs turned into a number of steps."""
    if not settings.epochs:
        return settings
    # Rounding first keeps a float's last digit from adding a step.
    steps = round(settings.epochs * training_rows / settings.global_batch_size, 9)
    return replace(settings, train_iters=max(1, math.ceil(steps)))


def _with_warm_up(settings: Settings) -> Settings:
    """The settings with the default warm-up: at most a sixth of the steps. A resumed run keeps its own."""
    if "lr_warmup_iters" in settings.given or "lr_warmup_fraction" in settings.given:
        return settings
    steps = min(settings.lr_warmup_iters, settings.train_iters // 6)
    if folders.latest(settings.save):
        stored = read_run_config(settings.save).get("settings", {})
        steps = stored.get("lr_warmup_iters", steps)
    return replace(settings, lr_warmup_iters=steps)


def _refuse_own_rollouts(replayed: Path, run: Path) -> None:
    """Raise UserError if the rollouts to replay are those that the run in the folder `run` will write."""
    replayed = replayed.resolve()
    if replayed == run.resolve() or replayed.is_relative_to((run / "rollouts").resolve()):
        raise UserError(
            "--replay-rollouts names the rollouts that this run would overwrite. Choose another --save."
        )


def _follow_replay(settings: Settings, replay: ReplayEngine) -> Settings:
    """Return the settings with as many steps as the saved rollouts have, unless --train-iters is given.

    Raises UserError if the rollouts exceed a batch size, response count or length that the user gave.
    """
    needed = {
        "global_batch_size": replay.most_rows,
        "rollouts_per_prompt": replay.most_responses,
        "max_response_length": replay.longest,
    }
    for name, size in needed.items():
        limit = getattr(settings, name)
        if name in settings.given and size > limit:
            raise UserError(f"{dashed(name)} is {limit}, but the saved rollouts need {size}; remove it.")
    if "train_iters" in settings.given:
        return settings
    return replace(settings, train_iters=replay.steps[-1])
