"""Scores the student on the held-out rows and on the probe, and knows its best step and any decline.

The probe is a few training rows, answered again at intervals, to show a model that is getting worse.

A row that has no answer is scored by agreement with its reference: what the starting model said when it was
shown more detail, such as a crop. A "start" is one launch of the run, which may have been resumed.
"""

from functools import partial

from megatron_opdv.checkpoint import folders
from megatron_opdv.config.settings import Settings
from megatron_opdv.distributed.world import World
from megatron_opdv.methods.base import Method
from megatron_opdv.run import decline
from megatron_opdv.run.decline import HELD_OUT, PROBE, Change, check_path, checked_steps
from megatron_opdv.run.reader import accuracy, agreement, validation_metrics
from megatron_opdv.run.stale_scores import add_to_metrics
from megatron_opdv.storage import Record, read_records
from megatron_opdv.training.batches import probe
from megatron_opdv.training.batches.validation import Answerer
from megatron_opdv.training.planning.data import TrainingData
from megatron_opdv.training.recording import Recording

type _References = dict[int, str | None]  # what each probe row's answer is compared with, by row index


class AccuracyChecks:
    """Scores the student on the held-out rows and on the probe, a few training rows answered at intervals.

    Every rank makes every call, and gets the same answers. Only rank 0 reads the run folder.

    Args:
        answerer: None where the run draws no responses, and so nothing is checked.
        start_step: The number of steps that are already done.
        resumes: Whether those are this run folder's own, so that its stored scores count.

    Attributes:
        decline: A fall in accuracy, once the evidence for it is enough to stop the run.
    """

    def __init__(
        self,
        settings: Settings,
        data: TrainingData,
        method: Method,
        world: World,
        *,
        recording: Recording,
        answerer: Answerer | None,
        start_step: int,
        resumes: bool,
    ) -> None:
        self._settings = settings
        self._run_folder = settings.save
        self._data = data
        self._method = method
        self._world = world
        self._recording = recording
        self._answerer = answerer
        self._start_step = start_step
        self.decline: Change | None = None  # a lasting fall in accuracy, once one is found
        # What earlier starts left in the run folder: the held-out score by step, the text that each probe
        # row's response is compared with, and the steps that have a checkpoint.
        self._scores, self._probe_references, self._saved_steps = world.from_first_rank(self._read_folder)
        self._held_out_references = world.from_first_rank(self._read_held_out_references)
        self._held_out_never_scored = not self._scores  # as after the held-out rows have changed
        self._probe_rows: list[int] = []
        if answerer and start_step < settings.train_iters:
            self._probe_rows = probe.probe_rows(data, settings.train_iters)
        if not resumes:
            # Any stored scores come from a start that saved no checkpoint. Its flags may have differed.
            self._scores.clear()
            self._probe_references.clear()

    @property
    def best_step(self) -> int | None:
        """With --keep-best-checkpoint, the first step with the best held-out score; else None."""
        if not self._settings.keep_best_checkpoint:
            return None
        # A step from before the start can be the best only if its checkpoint is still there.
        candidates = [step for step in self._scores if step > self._start_step or step in self._saved_steps]
        return max(sorted(candidates), key=lambda step: self._scores[step], default=None)

    def lacks_step_zero(self) -> bool:
        """Whether the starting model must be scored again, as after the held-out rows have changed.

        That is so if the probe's first answers, step 0's held-out score, or the checkpoint of step 0 that
        --keep-best-checkpoint needs is missing.
        """
        return self._lacks_probe() or self._lacks_validation(0) or self.lacks_checkpoint(0)

    def lacks_checkpoint(self, step: int) -> bool:
        """Whether --keep-best-checkpoint needs a save of `step`, which the run began with."""
        return self._settings.keep_best_checkpoint and step not in self._saved_steps

    def score_start(self, step: int) -> None:
        """Score the model that the run begins with, on the held-out rows and on the probe's training rows.

        Scores that the run folder already has are not computed again.
        """
        if self._lacks_validation(step):
            self._validate(step)
        if self._answerer and self._lacks_probe():
            records = probe.first_probe(self._data, self._method, self._answerer, self._probe_rows)
            self._probe_references = _references_of(records)
            self._write_probe(step, records)

    def score_resumed(self, step: int) -> None:
        """Score the checkpoint that a run resumes from, if that is due and was not done.

        It is due at a validation step, or if the present held-out rows have no score at all. The scores are
        added to that step's metrics. The probe is not run.
        """
        is_due = self._validates_at(step) or self._held_out_never_scored
        if is_due and self._lacks_validation(step):
            scores = self._validate(step)
            self._recording.write(lambda _: add_to_metrics(self._run_folder, step, scores))

    def after_step(self, step: int) -> Record:
        """Score the held-out rows and the probe's training rows, if due after `step`. Return the metrics.

        It also looks for a lasting fall in accuracy, and stores any in `decline`.
        """
        metrics = {}
        validates = bool(self._data.held_out) and self._validates_at(step)
        probes = bool(self._probe_references) and probe.is_due(self._settings, step)
        if validates:
            metrics = self._validate(step)
        if probes and self._answerer:
            records = probe.probe(self._data, self._answerer.training_rows, self._probe_references)
            self._write_probe(step, records)
        if validates or probes:
            self.decline = self._world.from_first_rank(
                partial(decline.find_lasting_decline, self._run_folder, step)
            )
        return metrics

    def note_saved(self, step: int) -> None:
        """Record that `step` has a checkpoint."""
        self._saved_steps.add(step)

    def _lacks_validation(self, step: int) -> bool:
        """Return whether there are held-out rows, and the model of `step` has not been scored on them."""
        return bool(self._data.held_out) and step not in self._scores

    def _lacks_probe(self) -> bool:
        """Return whether there are probe rows, and the starting model has not answered them yet."""
        return bool(self._probe_rows) and not self._probe_references

    def _validates_at(self, step: int) -> bool:
        """Return whether the held-out rows are scored after `step`: at --eval-interval, and at the end."""
        if step >= self._settings.train_iters:
            return True
        interval = self._settings.eval_interval
        return bool(interval and step % interval == 0)

    def _validate(self, step: int) -> Record:
        """Answer and score the held-out rows, write their records, and return the metrics.

        The first validation also makes the references of the rows that have no answer.
        """
        assert self._answerer
        if not self._scores:
            self._held_out_references = self._answerer.held_out_references()
        records, faults = self._answerer.held_out_rows(self._held_out_references)
        self._recording.write(lambda recorder: recorder.write_validation(step, records, faults))
        self._scores[step] = _ranking_score(records)
        return validation_metrics(records)

    def _write_probe(self, step: int, records: list[Record]) -> None:
        """Write the scored responses to the probe's training rows to the run folder, if there are any."""
        if records:
            self._recording.write(lambda recorder: recorder.write_probe(step, records))

    def _read_folder(self) -> tuple[dict[int, float], _References, set[int]]:
        """Read the earlier scores from the run folder.

        Returns:
            The held-out score by step; by row, the text that the probe's responses are compared with;
            and the steps that have a checkpoint.
        """
        scores = {}
        for step in checked_steps(self._run_folder, HELD_OUT):
            records = read_records(check_path(self._run_folder, HELD_OUT, step))
            scores[step] = _ranking_score(records)
        references = {}
        probed_steps = checked_steps(self._run_folder, PROBE)
        if probed_steps:
            references = _references_of(read_records(check_path(self._run_folder, PROBE, probed_steps[0])))
        return scores, references, set(folders.saved_steps(self._run_folder))

    def _read_held_out_references(self) -> dict[int, str]:
        """What the first validation compared each row that has no answer with, by row index."""
        steps = checked_steps(self._run_folder, HELD_OUT)
        if not steps:
            return {}
        records = read_records(check_path(self._run_folder, HELD_OUT, steps[0]))
        return {record["row"]: record["reference"] for record in records if "reference" in record}


def _ranking_score(validation: list[Record]) -> float:
    """What makes a step the best: its held-out accuracy, or its agreement if no row has an answer."""
    score = accuracy(validation)
    if score is None:
        score = agreement(validation)
    return score or 0


def _references_of(probe_records: list[Record]) -> _References:
    """Return, by row index, the text that a probe row's responses are compared with, or None."""
    return {record["row"]: record["reference"] for record in probe_records}
