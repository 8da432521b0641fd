"""Scores the student on the held-out rows and on the probe, and knows its best step and any decline."""

from megatron_opdv.checkpoint import folders
from megatron_opdv.distributed.world import World
from megatron_opdv.run import decline
from megatron_opdv.run.decline import HELD_OUT, PROBE, Change, check_path, checked_steps
from megatron_opdv.run.reader import accuracy
from megatron_opdv.run.stale_scores import add_to_metrics
from megatron_opdv.storage import Record, read_records
from megatron_opdv.training.batches import probe
from megatron_opdv.training.batches.validation import Answerer
from megatron_opdv.training.planning.plan import Plan
from megatron_opdv.training.recording import Recording


class Checks:
    """Every rank makes every call, and gets the same answers. Only the first reads the run folder.

    Args:
        answerer: None where the run has no sampler, and so nothing is checked.
    """

    def __init__(self, plan: Plan, world: World, recording: Recording, answerer: Answerer | None) -> None:
        self._plan = plan
        self._run = plan.settings.save
        self._world = world
        self._recording = recording
        self._answerer = answerer
        self.decline: Change | None = None  # set once the evidence is enough to stop the run

        with world.failing_together():
            stored = self._read_folder() if world.rank == 0 else ({}, {}, set())
        self._accuracies, self._references, self._saved_steps = world.all_gather(stored)[0]
        self._rows_are_new = not self._accuracies
        self._probe_rows: list[int] = []
        if plan.needs_sampler and plan.done < plan.settings.train_iters:
            self._probe_rows = probe.probe_rows(plan.data, plan.settings.train_iters)
        if not plan.resumes:  # an earlier start that saved nothing may have had other flags
            self._accuracies.clear()
            self._references.clear()

    @property
    def best_step(self) -> int | None:
        """Under --keep-best-checkpoint, the first with the highest held-out accuracy."""
        if not self._plan.settings.keep_best_checkpoint:
            return None
        candidates = (
            step for step in self._accuracies if step > self._plan.done or step in self._saved_steps
        )
        return max(sorted(candidates), key=self._accuracies.__getitem__, default=None)

    def lacks_step_zero(self) -> bool:
        """Whether the starting model must be scored again, as after the held-out rows have changed."""
        return self._lacks_probe() or self._lacks_validation(0) or self.lacks_checkpoint(0)

    def lacks_checkpoint(self, step: int) -> bool:
        """Whether --keep-best-checkpoint needs a save of the step that the run began with."""
        return self._plan.settings.keep_best_checkpoint and step not in self._saved_steps

    def score_start(self, step: int) -> None:
        """Score the model that the run begins with, which the caller then saves if `lacks_checkpoint`."""
        if self._lacks_validation(step):
            self._validate(step)
        if self._answerer and self._lacks_probe():
            records = probe.first_probe(
                self._plan.data, self._plan.method, self._answerer.training_rows, self._probe_rows
            )
            self._references = {record["row"]: record["reference"] for record in records}
            self._write_probe(step, records)

    def score_resumed(self, step: int) -> None:
        """Score the checkpoint that a run resumes from, if that is due and was not done."""
        is_due = self._validates_at(step) or self._rows_are_new
        if is_due and self._lacks_validation(step):
            scores = self._validate(step)
            self._recording.write(lambda _: add_to_metrics(self._run, step, scores))

    def after_step(self, step: int) -> Record:
        """Make the checks that are due. Return their metrics."""
        metrics = {}
        validates = bool(self._plan.data.held_out) and self._validates_at(step)
        probes = bool(self._references) and probe.is_due(self._plan.settings, step)
        if validates:
            metrics = self._validate(step)
        if probes and self._answerer:
            records = probe.probe(self._plan.data, self._answerer.training_rows, self._references)
            self._write_probe(step, records)
        if validates or probes:
            with self._world.failing_together():
                found = decline.find_lasting_decline(self._run, step) if self._world.rank == 0 else None
            self.decline = self._world.all_gather(found)[0]
        return metrics

    def note_saved(self, step: int) -> None:
        self._saved_steps.add(step)

    def _lacks_validation(self, step: int) -> bool:
        return bool(self._plan.data.held_out) and step not in self._accuracies

    def _lacks_probe(self) -> bool:
        return bool(self._probe_rows) and not self._references

    def _validates_at(self, step: int) -> bool:
        settings = self._plan.settings
        return step >= settings.train_iters or bool(
            settings.eval_interval and step % settings.eval_interval == 0
        )

    def _validate(self, step: int) -> Record:
        assert self._answerer
        records, faults = self._answerer.held_out_rows()
        self._recording.write(lambda recorder: recorder.write_validation(step, records, faults))
        self._accuracies[step] = accuracy(records) or 0
        return {"eval/accuracy": accuracy(records), "eval/rows": len(records)}

    def _write_probe(self, step: int, records: list[Record]) -> None:
        if records:
            self._recording.write(lambda recorder: recorder.write_probe(step, records))

    def _read_folder(self) -> tuple[dict[int, float], dict[int, str | None], set[int]]:
        """The held-out accuracy by step, the probe's references by row, and the steps with a checkpoint."""
        accuracies = {
            step: accuracy(read_records(check_path(self._run, HELD_OUT, step))) or 0
            for step in checked_steps(self._run, HELD_OUT)
        }
        references = {}
        for step in checked_steps(self._run, PROBE)[:1]:
            records = read_records(check_path(self._run, PROBE, step))
            references = {record["row"]: record["reference"] for record in records}
        return accuracies, references, set(folders.saved_steps(self._run))
