"""The training loop. Start reading at `Trainer.step`.

The "sampler" or "engine" draws responses: vLLM servers, or the embedded engine, which decodes in this process
with the student's own modules. The teacher's "glances" are its own greedy answers, which BlinkOPD compares
with the student's. A pack is a packed micro-batch.
"""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch

from megatron_opdv.checkpoint import folders
from megatron_opdv.config.settings import Settings
from megatron_opdv.distributed.world import World
from megatron_opdv.errors import OpdvError
from megatron_opdv.loss import describe_path
from megatron_opdv.models.self_check import check_kernels
from megatron_opdv.rollout.protocol import Engine
from megatron_opdv.run.outcome import Outcome
from megatron_opdv.run.progress import progress_bar
from megatron_opdv.run.reader import validation_path
from megatron_opdv.run.recorder import Recorder, changed_settings
from megatron_opdv.run.stale_scores import scores_are_current
from megatron_opdv.training.batches.engine import TrainingEngine
from megatron_opdv.training.batches.generation import Generation
from megatron_opdv.training.batches.glances import FirstGlances
from megatron_opdv.training.batches.validation import Answerer
from megatron_opdv.training.checkpointer import Checkpointer, manifest_of
from megatron_opdv.training.checks import AccuracyChecks
from megatron_opdv.training.ema_teacher import EmaTeacher
from megatron_opdv.training.meter import Meter
from megatron_opdv.training.planning.budget import budget_memory
from megatron_opdv.training.planning.forecast import forecast
from megatron_opdv.training.planning.plan import Plan, plan_run
from megatron_opdv.training.planning.summary import describe
from megatron_opdv.training.recording import Recording, open_run_folder
from megatron_opdv.training.rollout_setup import (
    as_teacher_answers,
    connect_servers,
    embed_engine,
    embed_teacher_engine,
    open_loader,
)
from megatron_opdv.training.search.stage import search_crops
from megatron_opdv.training.student import Student
from megatron_opdv.training.targets import make_targets
from megatron_opdv.training.teacher import FrozenTeacher, NoTeacher, Teacher
from megatron_opdv.training.vision import FeatureCache, Vision

log = logging.getLogger(__name__)


def train(
    settings: Settings, cache: FeatureCache | None = None, report: Callable[[], None] | None = None
) -> None:
    """Plan a run, and train it from its latest checkpoint until it ends or is asked to stop.

    Every rank calls this. A process may call it again, with any model and layout, and from any thread; but
    only one run at a time, as Megatron's process groups are global. Signal handlers are left as they were.

    A run that already has all its steps only says so. Under --positive-view search, each row's crop is found
    first (`search_crops`).

    Args:
        cache: The frozen encoder's features, for runs of one model in one process to share.
        report: Called on rank 0 however the training ends, while the run folder is still locked.

    Raises:
        UserError: If the settings, the model or the data are wrong.
        RunError: If the run cannot go on.
    """
    with ExitStack() as stack:
        plan, world = plan_run(settings, stack)
        log.info("%s", describe(plan))
        outcome = Outcome(plan.settings, world)
        if world.from_first_rank(partial(_is_complete, plan)):
            _report_complete(plan, outcome)
            return
        world.from_first_rank(partial(forecast, plan))
        if report and world.rank == 0:
            stack.callback(report)
        if world.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()  # an earlier run's peak must not show in this one's metrics
        stack.enter_context(outcome.catching_signals())
        if search_crops(plan, world, outcome.stops_before_training):
            Trainer(plan, world, stack, outcome, cache).run()


class Trainer:
    """Builds the parts of a run from its plan, loads its checkpoint, and takes its steps.

    Every rank makes every call.

    Args:
        stack: Closes what the trainer opens: files, threads and servers.
        outcome: Decides when to save and stop. The default one catches no signals.
        cache: A feature cache to use in place of a new one.
    """

    def __init__(
        self,
        plan: Plan,
        world: World,
        stack: ExitStack,
        outcome: Outcome | None = None,
        cache: FeatureCache | None = None,
    ) -> None:
        settings = plan.settings
        self.plan = plan
        self.settings = settings
        self.world = world
        self.meter = Meter(world.device)
        self.outcome = outcome or Outcome(settings, world)

        # Whatever can refuse the run comes before the weights load.
        self.recompute, sampler_bytes, teacher_sampler_bytes = budget_memory(plan.workload, plan.data, world)
        self._check_kernels()
        engine = connect_servers(plan, world, self.meter, sampler_bytes, stack)
        self.recording = self._open_recording(stack)
        log.info("Loss on %s: %s", world.device.type, describe_path(world.device))

        cache = (cache or FeatureCache(settings.feature_cache_mb)) if settings.feature_cache_mb else None
        self.vision = Vision(None if plan.trainable.encoder else cache, self.meter)
        self.student = self._load_student()
        self.teacher = self._load_teacher(cache)
        self.checkpointer = self._open_checkpointer(stack)

        if not engine and plan.needs_sampler:
            engine = embed_engine(plan, self.student, self.vision, sampler_bytes)
        teacher_engine = embed_teacher_engine(plan, self.teacher, teacher_sampler_bytes)
        self.loader = open_loader(plan, world, stack)
        self.rollouts = self._make_generation(engine, teacher_engine)
        self.checks = self._make_checks(engine)
        self._load_start(engine)

    def step(self, step: int) -> None:
        """Draw responses, have the teacher score them, update the student, and record the step.

        After the update, a moving-average teacher follows the student, and the engine gets the new weights.
        The held-out rows and a few training rows are scored if that is due. It raises RunError if the
        engine's log-probabilities were further from the student's than --max-logprob-gap.
        """
        self.meter.restart()
        batch = self.rollouts.generate(step)
        scorer = self.teacher if self.plan.method.teacher_scores else NoTeacher(self.world.dims.last_stage)
        targets = make_targets(self.plan.method, scorer, batch)
        stats = self.student.train_step(batch, targets)
        self.teacher.follow()
        self.rollouts.update_weights(self.student)

        metrics = self.recording.record(batch, targets, stats)
        metrics["bad_rows"] = len(self.loader.faults)
        # The sampler's log-probabilities differ too much from the student's. The run stops only after the
        # rollouts are recorded, as they may show why.
        if stats.drifted:
            assert stats.gap is not None
            self.outcome.refuse_drift(step, stats.gap)
        self.outcome.count_step(step, stats.updated, empty=not batch.responses)
        if not self.outcome.failed:
            with self.outcome.deferring_failure():
                metrics |= self.checks.after_step(step)
        self.recording.write(lambda recorder: recorder.write_faults(self.loader.faults))
        self.recording.write(lambda recorder: recorder.write_metrics(metrics))

    def run(self) -> None:
        """Take the steps that are left, saving and stopping as the outcome decides.

        A run that reaches its last step is marked as finished, unless no step ever updated the weights, which
        raises.
        """
        last_step = self.settings.train_iters
        self._score_before_training()
        steps = range(self.plan.start_step + 1, last_step + 1)
        for step in progress_bar(steps, "training", self.world.rank):
            self._step_or_save_previous(step)
            self.checkpointer.check()
            decision = self.outcome.after(step, self.checks.decline, is_best=self.checks.best_step == step)
            if decision.save:
                self.save(step)
            if decision.stop:
                self.checkpointer.wait()
                self.outcome.end(decision)
                if step < last_step:
                    return
        self.outcome.require_an_update(self.student.optimizer.updates)
        self.recording.write(Recorder.finish)

    def save(self, step: int) -> None:
        """Flush the run's records, and save the present state as the checkpoint of `step`."""
        self.recording.write(Recorder.flush)
        self.checks.note_saved(step)
        self.checkpointer.save(step, self.checks.best_step)

    def _step_or_save_previous(self, step: int) -> None:
        """Take a step. If it fails, save the one before where that is still possible, and re-raise.

        `Outcome.saves_previous_step` decides, from the error and from whether this step has already changed
        the weights.
        """
        updates = self.student.optimizer.updates
        try:
            self.step(step)
        except OpdvError as error:
            weights_changed = self.student.optimizer.updates != updates
            if self.outcome.saves_previous_step(error, weights_changed):
                self.save(step - 1)
            raise

    def _score_before_training(self) -> None:
        """Measure the accuracy of the weights that the run starts from, and link the best checkpoint so far.

        A new run always measures it, and may save those weights as a checkpoint. A resumed run measures it
        only if that step's validation is due and missing.
        """
        if self.plan.resumes:
            self.checks.score_resumed(self.plan.start_step)
        else:
            self._score_start(self.plan.start_step)
        best = self.checks.best_step
        if best is not None:
            # `write` runs this on rank 0 alone, and makes all ranks fail if it does.
            self.recording.write(lambda _: folders.point_at_best(self.settings.save, best))

    def _score_start(self, step: int) -> None:
        """Score the model that the run began with, and save it if it may turn out to be the best."""
        self.checks.score_start(step)
        if self.checks.lacks_checkpoint(step):
            self.save(step)

    def _check_kernels(self) -> None:
        """Check the kernels that the student and any frozen teacher will use, before weights load."""
        families = [self.plan.family]
        if self.plan.teacher:
            families.append(self.plan.teacher.family)
        with self.world.failing_together():
            check_kernels(families, self.settings.layout, self.world.device)

    def _open_recording(self, stack: ExitStack) -> Recording:
        """Open the run folder's records of rollouts and metrics, which `stack` closes."""
        return Recording(
            self.settings,
            self.world,
            self.meter,
            tokenizer=self.plan.data.prompts.tokenizer,
            data_fingerprint=self.plan.identity["data_path"],
            open_folder=partial(open_run_folder, self.plan, stack),
        )

    def _load_student(self) -> Student:
        """Build this rank's part of the student and its optimizer, with the Hugging Face model's weights."""
        return Student(
            self.settings,
            self.plan.method,
            self.world,
            source=self.plan.source,
            trainable=self.plan.trainable,
            vision=self.vision,
            meter=self.meter,
            recompute=self.recompute,
        )

    def _load_teacher(self, cache: FeatureCache | None) -> Teacher:
        """Build the teacher: the model of --teacher-hf-model, the student's moving average, or none."""
        plan = self.plan
        if plan.teacher:
            vision = Vision(cache, self.meter, owner=plan.identity["teacher_hf_model"].encode())
            return FrozenTeacher(plan.teacher, self.settings, self.world, vision, self.meter)
        if not plan.method.has_teacher:
            return NoTeacher(self.world.dims.last_stage)
        vision = self.vision
        if plan.trainable.encoder and self.settings.has_frozen_teacher:
            # The teacher's encoder stays as it began, so its outputs can be reused. The student's cannot.
            vision = Vision(cache, self.meter, owner=b"teacher")
        return EmaTeacher(self.settings, self.student, vision, self.meter)

    def _open_checkpointer(self, stack: ExitStack) -> Checkpointer:
        """Build the checkpointer. Closing `stack` waits for any save that runs in the background."""
        checkpointer = Checkpointer(
            self.settings,
            self.world,
            self.student.optimizer,
            self.teacher,
            manifest=manifest_of(self.plan),
            spared_steps=self.plan.spared_steps,
        )
        stack.callback(checkpointer.wait)  # however the run ends, and before its folder is unlocked
        return checkpointer

    def _make_generation(self, engine: TrainingEngine | None, teacher_engine: Engine | None) -> Generation:
        """Build the source of each step's batch: prompts from the loader, and responses from `engine`."""
        glances = None
        if teacher_engine and self.plan.method.teacher_glances:
            prompts = self.plan.data.prompts
            glances = FirstGlances(self.settings, prompts, teacher_engine, self.world, self.recording)
        return Generation(
            self.settings,
            self.plan.data,
            self.plan.method,
            self.world,
            loader=self.loader,
            engine=engine,
            meter=self.meter,
            outcome=self.outcome,
            teacher_engine=teacher_engine,
            glances=glances,
        )

    def _make_checks(self, engine: TrainingEngine | None) -> AccuracyChecks:
        """Build what scores the student during the run. It needs `engine` to draw the answers."""
        plan = self.plan
        answerer = None
        if engine:
            reference_engine = as_teacher_answers(plan, engine)
            answerer = Answerer(self.settings, plan.data, self.loader, engine, reference_engine, self.world)
        return AccuracyChecks(
            self.settings,
            plan.data,
            plan.method,
            self.world,
            recording=self.recording,
            answerer=answerer if plan.needs_sampler else None,
            start_step=plan.start_step,
            resumes=plan.resumes,
        )

    def _load_start(self, engine: TrainingEngine | None) -> None:
        """Load the checkpoint that the run starts from, if any, and give the engine the student's weights.

        A resumed run may lack the scores of step 0, as after its held-out rows have changed. They are made
        first, while the student still has the starting weights. With --load it never has those, so they are
        not made.
        """
        # Until its checkpoint is loaded, the student is the model that the run began with.
        if self.plan.resumes and not self.settings.load and self.checks.lacks_step_zero():
            if engine:
                engine.sync_weights(self.student)
            self._score_start(step=0)
        if self.plan.start:
            self.checkpointer.load(self.plan.start)
        if engine:
            engine.sync_weights(self.student)


def _is_complete(plan: Plan) -> bool:
    """Whether the run has all its steps, and its last one's score on the present held-out rows."""
    if not plan.start or plan.start_step < plan.settings.train_iters:
        return False
    scored = plan.separation.scored
    if not scored:
        return True
    run = plan.settings.save
    return validation_path(run, plan.start_step).exists() and scores_are_current(run, scored)


def _report_complete(plan: Plan, outcome: Outcome) -> None:
    """Say that a run which has all its steps is not trained again, and mark it as finished.

    It raises instead if none of those steps updated the weights, and warns of flags that have changed since.
    """
    assert plan.start
    outcome.require_an_update(plan.start.updates)
    log.info("Nothing to do: %s has all %d steps.", plan.start.path, plan.settings.train_iters)
    changes = changed_settings(plan.settings)
    if changes:
        log.warning(
            "These changes have no effect on it: %s. To train with them, choose another --save, or raise "
            "--train-iters.",
            "; ".join(changes),
        )
    (plan.settings.save / "finished").touch()
