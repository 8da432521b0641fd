"""The training loop."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing

from megatron_opdv.checkpoint import folders
from megatron_opdv.config.settings import Settings
from megatron_opdv.distributed.world import World
from megatron_opdv.errors import OpdvError, RunError
from megatron_opdv.loss import describe_path
from megatron_opdv.models.self_check import check_kernels
from megatron_opdv.run import decline
from megatron_opdv.run.outcome import Outcome
from megatron_opdv.run.progress import progress_bar
from megatron_opdv.run.reader import validation_path
from megatron_opdv.run.recorder import Recorder, changed_settings
from megatron_opdv.run.stale_scores import scores_are_current
from megatron_opdv.training.batches.generation import Generation
from megatron_opdv.training.batches.validation import Answerer
from megatron_opdv.training.checkpointer import Checkpointer
from megatron_opdv.training.checks import Checks
from megatron_opdv.training.meter import Meter
from megatron_opdv.training.planning.footprint import describe
from megatron_opdv.training.planning.forecast import forecast
from megatron_opdv.training.planning.plan import Plan, plan_run
from megatron_opdv.training.planning.room import fit
from megatron_opdv.training.planning.scaling import fit_images
from megatron_opdv.training.recording import Recording
from megatron_opdv.training.rollout_setup import connect_servers, embed_engine, open_loader
from megatron_opdv.training.student import Student
from megatron_opdv.training.targets import make_targets
from megatron_opdv.training.teacher import EmaTeacher, FrozenTeacher, NoTeacher, Teacher
from megatron_opdv.training.vision import FeatureCache, Vision

log = logging.getLogger(__name__)


def train(
    settings: Settings, cache: FeatureCache | None = None, report: Callable[[], None] | None = None
) -> None:
    """Runs of one model in one process may share a `cache`. The first rank calls `report` however it ends."""
    with ExitStack() as stack:
        plan, world = plan_run(settings, stack)
        plan = fit_images(plan, world)
        log.info("%s", describe(plan))
        if world.all_gather(_is_complete(plan))[0]:
            _report_complete(plan)
            return
        with world.failing_together():
            if world.rank == 0:
                forecast(plan)
        if report and world.rank == 0:
            stack.callback(report)
        outcome = Outcome(plan.settings, world)
        stack.enter_context(outcome.catching_signals())
        Trainer(plan, world, stack, outcome, cache).run()


class Trainer:
    def __init__(
        self,
        plan: Plan,
        world: World,
        stack: ExitStack,
        outcome: Outcome | None = None,
        cache: FeatureCache | None = None,
    ) -> None:
        settings, meter = plan.settings, Meter(world.device)
        self.plan, self.settings, self.world, self.meter = plan, settings, world, meter
        self.outcome = outcome or Outcome(settings, world)
        self.recompute, sampler_room = fit(plan, world)
        with world.failing_together():
            check_kernels(
                [each.family for each in (plan, plan.teacher) if each], settings.layout, world.device
            )
        engine = connect_servers(plan, world, meter, sampler_room, stack)
        self.recording = stack.enter_context(closing(Recording(plan, world, meter, self.outcome)))
        log.info("Loss on %s: %s", world.device.type, describe_path(world.device))
        room = settings.feature_cache_mb
        cache = (cache or FeatureCache(room)) if room else None
        self.vision = Vision(cache, meter)
        self.student = Student(plan, world, self.vision, meter, self.recompute)
        self.teacher: Teacher = NoTeacher(world.dims.last_stage)
        if plan.teacher:
            vision = Vision(cache, meter, plan.identity["teacher_hf_model"].encode())
            self.teacher = FrozenTeacher(plan.of_teacher(), world, vision, meter)
        elif plan.method.has_teacher:
            self.teacher = EmaTeacher(settings, self.student, self.vision, meter)
        self.checkpointer = Checkpointer(plan, world, self.student.optimizer, self.teacher)
        stack.callback(self.checkpointer.wait)  # however the run ends, and before its folder is let go
        if not engine and plan.needs_sampler:
            engine = embed_engine(plan, self.student, self.vision, sampler_room)
        self.loader = open_loader(plan, world, stack)
        self.rollouts = Generation(
            settings,
            plan.data,
            plan.method,
            world,
            loader=self.loader,
            engine=engine,
            meter=meter,
            outcome=self.outcome,
            as_teacher=self._as_teacher,
        )
        answerer = Answerer(settings, plan.data, self.loader, engine, world) if engine else None
        self.checks = Checks(plan, world, self.recording, answerer)

        # Until its checkpoint is loaded, the student is the model that the run began with.
        if plan.resumes and not settings.load and self.checks.lacks_step_zero():
            if engine:
                engine.sync_weights(self.student)
            self._score_start(0)
        if plan.start:
            self.checkpointer.load(plan.start)
        if engine:
            engine.sync_weights(self.student)

    def step(self, step: int) -> None:
        self.meter.restart()
        batch = self.rollouts.generate(step)
        targets = make_targets(self.plan.method, self.teacher, batch)
        stats = self.student.train_step(batch, targets)
        self.teacher.follow()
        self.rollouts.update_weights(self.student)
        metrics = self.recording.record(batch, targets, stats) | {"bad_rows": len(self.loader.faults)}
        if not self.outcome.failed:
            with self.outcome.deferring_failure():
                metrics |= self.checks.after_step(step)
        self.recording.write(lambda recorder: recorder.write_faults(self.loader.faults))
        self.recording.write(lambda recorder: recorder.write_metrics(metrics))

    def run(self) -> None:
        saved = self.plan.done
        last = self.settings.train_iters
        optimizer = self.student.optimizer
        if self.plan.resumes:
            self.checks.score_resumed(saved)
        else:
            self._score_start(saved)
        if (best := self.checks.best_step) is not None:
            self.recording.write(lambda _: folders.point_at_best(self.settings.save, best))
        for step in progress_bar(range(saved + 1, last + 1), "training", self.world.rank):
            updates = optimizer.updates
            try:
                self.step(step)
            except OpdvError as error:
                # Unless this step has changed the weights, they are still those of the one before.
                if error.on_all_ranks and optimizer.updates == updates and saved < step - 1:
                    self.save(step - 1)
                raise
            self.checkpointer.check()
            saves, reason = self.outcome.after(step)
            gives_up = self.checks.decline and self.settings.on_worse == "stop" and step < last
            if saves or gives_up or self.checks.best_step == step:
                self.save(saved := step)
            if reason or gives_up or step == last:
                self.checkpointer.wait()
            if gives_up:
                self._give_up(step)
            if reason and step < last:
                log.info("Stopped by %s after step %d. The same command resumes.", reason, step)
                return
            self.outcome.raise_failure(step)
        with self.world.failing_together():
            _require_an_update(optimizer.updates, self.settings)
        self.recording.write(Recorder.finish)

    def save(self, step: int) -> None:
        self.recording.write(Recorder.flush)
        self.checks.note_saved(step)
        self.checkpointer.save(step, self.checks.best_step)

    def _as_teacher(self) -> AbstractContextManager[None]:
        assert isinstance(self.teacher, EmaTeacher)
        self.student.gathered()  # no weight may still be on its way when the teacher's take its place
        return self.teacher.in_model()

    def _score_start(self, step: int) -> None:
        self.checks.score_start(step)
        if self.checks.lacks_checkpoint(step):
            self.save(step)

    def _give_up(self, step: int) -> None:
        with self.world.failing_together():
            raise RunError(
                f"the run has stopped, as the model is clearly getting worse: {self.checks.decline}. "
                f"{decline.advice(self.settings.save, step)} To go on all the same, pass --on-worse continue."
            )


def _is_complete(plan: Plan) -> bool:
    """Whether the run has all its steps, and its last one's score on the present held-out rows."""
    if not plan.start or plan.done < plan.settings.train_iters:
        return False
    if not plan.separation or not plan.separation.scored:
        return True
    run = plan.settings.save
    return validation_path(run, plan.done).exists() and scores_are_current(run, plan.separation.scored)


def _report_complete(plan: Plan) -> None:
    assert plan.start
    _require_an_update(plan.start.updates, plan.settings)
    log.info("Nothing to do: %s has all %d steps.", plan.start.path, plan.settings.train_iters)
    if changes := changed_settings(plan.settings):
        log.warning(
            "These changes have no effect on it: %s. To train with them, choose another --save, or raise "
            "--train-iters.",
            "; ".join(changes),
        )
    (plan.settings.save / "finished").touch()


def _require_an_update(updates: int, settings: Settings) -> None:
    if not updates:
        raise RunError(
            f"no step of the run in {settings.save} was applied: each had only bad rows, "
            "or a gradient that was "
            "not finite. Its log and bad_rows.jsonl say which. Cure that, and choose another --save."
        )
