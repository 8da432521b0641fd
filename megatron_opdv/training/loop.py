"""The training loop."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict

from torch import Tensor

from megatron_opdv.checkpoint import store
from megatron_opdv.checkpoint.folders import Checkpoint
from megatron_opdv.config.settings import Settings
from megatron_opdv.distributed.world import World
from megatron_opdv.errors import RunError, UserError
from megatron_opdv.loss import describe_path
from megatron_opdv.models.flops import Flops, peak_flops
from megatron_opdv.models.self_check import check_kernels
from megatron_opdv.run.outcome import Stops
from megatron_opdv.run.progress import progress_bar
from megatron_opdv.run.recorder import Recorder
from megatron_opdv.storage import Record
from megatron_opdv.training.batches.generation import Generation
from megatron_opdv.training.batches.loader import Loader
from megatron_opdv.training.batches.sampler import Sampler
from megatron_opdv.training.clock import Clock
from megatron_opdv.training.metrics import speeds, summarize
from megatron_opdv.training.passes import Passes
from megatron_opdv.training.planning.footprint import describe, fit
from megatron_opdv.training.planning.forecast import forecast
from megatron_opdv.training.planning.plan import Plan, plan_run
from megatron_opdv.training.student import Student
from megatron_opdv.training.teacher import Teacher
from megatron_opdv.training.validation import validate
from megatron_opdv.training.vision import FeatureCache, Vision

log = logging.getLogger(__name__)

MOST_SKIPPED_IN_A_ROW = 3


def train(settings: Settings, cache: FeatureCache | None = None) -> None:
    """Runs of one model in one process may share a `cache`."""
    with ExitStack() as stack:
        plan, world = plan_run(settings, stack)
        log.info("%s", describe(plan))
        if plan.start and plan.start.step >= plan.settings.train_iters and not _lacks_last_validation(plan):
            _require_an_update(plan.start.updates, plan.settings)
            log.info("Nothing to do: %s has all %d steps.", plan.start.path, plan.settings.train_iters)
            (settings.save / "finished").touch()
            return
        with world.failing_together():
            if world.rank == 0:
                forecast(plan)
        stops = Stops(plan.settings, world)
        stack.enter_context(stops.catching_signals())
        Trainer(plan, world, stack, cache).run(stops)


def _lacks_last_validation(plan: Plan) -> bool:
    assert plan.start
    return (
        bool(plan.held_out)
        and not (plan.settings.save / f"validation/step_{plan.start.step:06d}.jsonl").exists()
    )


def _require_an_update(updates: int, settings: Settings) -> None:
    if not updates:
        raise RunError(
            f"no step of the run in {settings.save} was applied: each had only bad rows, "
            "or a gradient that was "
            "not finite. Its log and bad_rows.jsonl say which. Cure that, and choose another --save."
        )


class Trainer:
    def __init__(self, plan: Plan, world: World, stack: ExitStack, cache: FeatureCache | None = None) -> None:
        self.plan, self.settings, self.world = plan, plan.settings, world
        self.done = plan.start.step if plan.start else 0
        self._unsaved = False  # whether the weights are those of step `done`, and no checkpoint has them
        self._skipped_in_a_row = 0
        self._undone: UserError | None = None  # why the latest steps or validation did not happen
        self.recompute = fit(plan, world)
        with world.failing_together():
            self._recorder = (
                stack.enter_context(closing(Recorder(plan, self.done))) if world.rank == 0 else None
            )
            self._peak = peak_flops(world.device, self.settings.layout.bf16)
            check_kernels(plan.family, self.settings.layout, world.device)
        log.info("Loss on %s: %s", world.device.type, describe_path(world.device))
        self.clock = Clock(world.device)
        room = self.settings.feature_cache_mb
        self.vision = Vision((cache or FeatureCache(room)) if room else None, self.clock, Flops(plan.family))
        self.student = Student(self.settings, plan.source, plan.family, world)
        self.teacher = Teacher(self.settings, self.student) if plan.method.has_teacher else None
        self.passes = Passes(plan.method, self.student, self.teacher, self.vision, world, self.recompute)
        self.loader = stack.enter_context(closing(Loader(plan, world)))
        if plan.start:
            self._load(plan.start)
        self.sampler = None
        if plan.needs_sampler:
            self.sampler = stack.enter_context(closing(Sampler(plan, self.student, self.vision, world)))
            if plan.start or self.settings.servers:
                self.sampler.update_weights()
        self.rollouts = Generation(plan, self.loader, self.sampler, self.clock, world)

    def run(self, stops: Stops) -> None:
        last = self.settings.train_iters
        try:
            if self.plan.held_out and not 0 < self.done < last:
                self._validate(self.done)
            for step in progress_bar(range(self.done + 1, last + 1), "training", self.world.rank):
                self.step(step)
                reason = stops.reason(step)
                if reason or step == last or step % self.settings.save_interval == 0:
                    self.save()
                if reason and step < last:
                    log.info("Stopped by %s after step %d. The same command resumes.", reason, step)
                    return
        except UserError as error:
            if error.agreed and self._unsaved:
                self.save()
            raise
        with self.world.failing_together():
            if self._undone:
                raise self._undone
            _require_an_update(self.student.updates, self.settings)
        if self.rollouts.failure:
            log.warning("after the last step: %s", self.rollouts.failure)
        self._write(Recorder.finish)

    def step(self, step: int) -> None:
        self.clock.restart()
        self.vision.flops = 0
        batch = self.rollouts.generate(step)
        with self.clock("teacher"):
            targets = self.passes.targets(batch)
        with self.clock("student"):
            self.passes.gradient(batch, targets)
        records, metrics = summarize(batch, targets, self.passes.sums, self.world)
        self._write(lambda recorder: recorder.write_rollouts(batch, records))
        self._refuse_drift(metrics)
        self._unsaved = False
        with self.clock("optimizer"):
            lr, norm = self.student.lr, self.student.update() if batch.responses else 0.0
            updated = batch.responses > 0 and math.isfinite(norm)
            if updated and self.teacher:
                self.teacher.follow()
        self._count_skipped(step, updated, empty=not batch.responses)
        self.rollouts.update_weights(updated)
        self._record(metrics | {"grad_norm": norm, "lr": lr, "skipped": not updated})

    def save(self) -> None:
        self._unsaved = False  # a save that fails is not tried again
        self._settle()
        self._write(Recorder.flush)
        state = self._state()
        writes = self.student.sharded_over is not None or self.world.replica == 0
        blocks = store.state_blocks(self.student.shards, state if writes else {}, self.world)
        manifest = {
            "step": self.done,
            "updates": self.student.updates,
            "kinds": [*state],
            "identity": self.plan.identity,
            "left_out": self.plan.schedule.left_out,
            "image_limits": asdict(self.settings.image_limits),
        }
        store.save(
            self.settings.save, blocks, manifest, self.settings.keep_checkpoints, self.world, self.plan.spared
        )
        log.info("Saved step %d.", self.done)

    def _settle(self) -> None:
        """In float32, what a checkpoint holds lies in the buffers that are being gathered."""
        self.student.gathered()
        if self.teacher:
            self.teacher.gathered()

    def _state(self) -> dict[str, list[Tensor]]:
        return self.student.state() | ({"teacher": self.teacher.average} if self.teacher else {})

    def _load(self, checkpoint: Checkpoint) -> None:
        log.info("%s from %s.", "Resuming" if checkpoint.step else "Starting", checkpoint.path)
        self._settle()
        state = {kind: tensors for kind, tensors in self._state().items() if kind in checkpoint.kinds}
        store.load(checkpoint.path, store.state_blocks(self.student.shards, state))
        self.student.publish()
        self.student.set_updates(checkpoint.updates)
        if self.teacher:
            self.teacher.publish() if "teacher" in state else self.teacher.copy_student()

    def _refuse_drift(self, metrics: Record) -> None:
        gap = metrics["rollout_logprob_gap"]
        with self.world.failing_together():
            if not self.plan.replay and gap is not None and gap > self.settings.max_logprob_gap:
                raise RunError(
                    f"the sampler has drifted from the student: at step {metrics['step']}, "
                    f"rollout_logprob_gap is {gap:.3g}, above --max-logprob-gap "
                    f"{self.settings.max_logprob_gap}. That step was not applied. "
                    "Check that the servers get each push, and run in the trainer's precision."
                    + " With --overlap-rollouts a large step shows here too: lower --lr, or raise the limit."
                    * self.settings.overlap_rollouts
                )

    def _count_skipped(self, step: int, updated: bool, empty: bool) -> None:
        self._skipped_in_a_row = 0 if updated else self._skipped_in_a_row + 1
        if not updated:
            log.warning(
                "step %d is skipped: %s",
                step,
                "all its rows are bad" if empty else "its gradient is not finite",
            )
        if self._skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW:
            when = f"in {MOST_SKIPPED_IN_A_ROW} steps in a row, up to step {step}"
            self.rollouts.failure = (
                UserError(f"every row was bad {when}. See bad_rows.jsonl, mend them, and run again.")
                if empty
                else RunError(
                    f"the gradient was not finite {when}. "
                    "Lower --lr, and go back to an earlier checkpoint if there is one."
                )
            )
            self.rollouts.failure.agreed = True
            self._undone = self.rollouts.failure

    def _record(self, metrics: Record) -> None:
        step, settings = metrics["step"], self.settings
        (flops,) = self.world.all_reduce([self.passes.sums["flops"]])
        metrics |= speeds(metrics, flops, self.clock.read(), self._peak and self._peak * self.world.size)
        metrics["bad_rows"] = len(self.loader.faults)
        due = step == settings.train_iters or (settings.eval_interval and step % settings.eval_interval == 0)
        if self.plan.held_out and due:
            if not self.rollouts.failure:
                self.rollouts.keeping_failure(lambda: metrics.update(self._validate(step)))
            self._undone = self.rollouts.failure
        self._write(lambda recorder: recorder.write_faults(self.loader.faults))
        self._write(lambda recorder: recorder.write_metrics(metrics))
        self.done, self._unsaved = step, True

    def _validate(self, step: int) -> Record:
        assert self.sampler
        records, faults = validate(self.plan, self.loader, self.sampler, self.world)
        self._write(lambda recorder: recorder.write_validation(step, records, faults))
        accuracy = sum(record["correct"] for record in records) / len(records) if records else None
        return {"eval/accuracy": accuracy, "eval/rows": len(records)}

    def _write(self, write: Callable[[Recorder], None]) -> None:
        with self.world.failing_together():
            if self._recorder:
                write(self._recorder)
