"""Writes a run's settings, metrics, rollouts and bad rows into its folder.

A rollout is one response sampled from the student. The "probe" is a few training rows that are answered now
and then, to notice a model that gets worse. A "glance" is the teacher's own greedy answer on its view of a
row, which some methods compare with the rollouts. The "identity" is the flags and hashes that a resume must
not change. "Spared" checkpoints are those that --keep-checkpoints must never delete. A row's "sharpest view"
is its crop, or else its image at a higher resolution.
"""

import logging
import re
import shutil
import uuid
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from megatron_opdv import __version__
from megatron_opdv.config.files import as_yaml
from megatron_opdv.config.flags import dashed
from megatron_opdv.config.settings import Settings
from megatron_opdv.migrations.run_folder import read_run_config
from megatron_opdv.run.decline import HELD_OUT, PROBE, advice, check_path, find_decline
from megatron_opdv.run.progress import StepLog
from megatron_opdv.run.reader import field_accuracies, read_runs, validation_metrics
from megatron_opdv.run.stale_scores import BAD_HELD_OUT_ROWS
from megatron_opdv.run.trackers import Trackers
from megatron_opdv.run.warnings import WINDOW, find_warnings, got_worse, learnt_nothing
from megatron_opdv.storage import (
    RUN_FOLDER,
    Record,
    flush,
    json_line,
    read_records,
    write_records,
    write_whole,
)

log = logging.getLogger(__name__)

_PACKAGES = ("torch", "megatron-core", "transformers", "transformer-engine", "flash-linear-attention")
GLANCES = "glances"  # the folder of the teacher's first glances
_VERDICTS = {"correct": "right", "agrees": "agree with the starting model's sharpest view"}
_FOLDERS_BY_STEP = ("rollouts", "samples", GLANCES, HELD_OUT, PROBE)


class Recorder:
    """Writes a run's records, and logs what the user should know of them. Only rank 0 has one."""

    def __init__(self, settings: Settings, identity: Record, spared: Sequence[int], done: int) -> None:
        """Write config.json and settings.yaml, and delete the records of the steps after `done`.

        Args:
            settings: The run's settings. `save` is its folder.
            identity: What a resume must share; see run/identity.py.
            spared: The steps whose checkpoints are never deleted.
            done: The step of the checkpoint that the run goes on from; 0 for a new run.
        """
        self._folder = settings.save
        self._metrics_path = settings.save / "metrics.jsonl"
        run_id = _write_config(settings, identity, spared)
        self._history = self._forget_after(done)  # later only the first and last steps, for the warnings
        self._warnings_shown: set[str] = set()  # the kinds of warning that were logged
        self._bad_rows_listed = 0  # how many bad rows this process has written to bad_rows.jsonl
        self._last_step = max(done, settings.train_iters)
        self._step_log = StepLog(settings.train_iters)
        self._trackers = Trackers(settings, run_id, done)

    def write_rollouts(self, step: int, records: list[Record]) -> None:
        """Store a step's rollouts, a record for each response."""
        write_records(self._folder / f"rollouts/step_{step:06d}.jsonl", records)

    def write_validation(self, step: int, records: list[Record], faults: dict[int, str]) -> None:
        """Store the answers to the held-out rows after `step`, and log their score.

        Args:
            step: 0 before training.
            records: One for each scored row, with its `row` and whether it is `correct` or `agrees`.
            faults: By row, why each of the others is not scored.
        """
        if faults:
            path = self._folder / BAD_HELD_OUT_ROWS
            _add_bad_rows(path, faults)
            log.warning("%d held-out row(s) are not scored, and are listed in %s", len(faults), path)
        self._write_check(HELD_OUT, step, records)
        for criterion, meaning in _VERDICTS.items():
            verdicts = [record[criterion] for record in records if criterion in record]
            if verdicts:
                log.info(
                    "held-out rows after step %d: %d of %d %s", step, sum(verdicts), len(verdicts), meaning
                )
        by_field = [f"{name!r} {share:.0%}" for name, share in field_accuracies(records).items()]
        if by_field:
            log.info("  by field: %s", ", ".join(by_field))
        if step == 0:  # later ones come with their step's metrics
            self._trackers.add({"step": 0, **validation_metrics(records)})

    def write_probe(self, step: int, records: list[Record]) -> None:
        """Store the answers after `step` to the probe: a few training rows that reveal a decline."""
        self._write_check(PROBE, step, records)

    def write_glances(self, step: int, records: list[Record]) -> None:
        """Store the teacher's own greedy answers (its "first glances") to the rows that are new in `step`."""
        self._write_check(GLANCES, step, records)

    def write_faults(self, faults: dict[int, str]) -> None:
        """List the bad training rows, and warn, if there are new ones. `faults` has all so far, by row."""
        if len(faults) <= self._bad_rows_listed:
            return
        path = self._folder / "bad_rows.jsonl"
        _add_bad_rows(path, faults)
        latest = list(faults.values())[-1]
        log.warning("skipping %d bad row(s), listed in %s; the latest: %s", len(faults), path, latest)
        self._bad_rows_listed = len(faults)

    def write_metrics(self, metrics: Record) -> None:
        """Store and show one step's metrics. Each sign that the run is going wrong is warned of once."""
        with self._metrics_path.open("a") as file:
            file.write(json_line(metrics))
        self._trackers.add(metrics)
        self._step_log.show(metrics)

        self._history.append(metrics)
        # `find_warnings` reads only the first and the last WINDOW steps.
        del self._history[WINDOW:-WINDOW]
        for kind, message in find_warnings(self._history).items():
            if kind not in self._warnings_shown:
                self._warnings_shown.add(kind)
                log.warning("%s", message)

    def flush(self) -> None:
        """Wait until the metrics are on the disk. A checkpoint must never be ahead of them."""
        flush(self._metrics_path)
        self._trackers.flush()

    def finish(self) -> None:
        """Mark the run as finished. Warn if its last checkpoint is no good, or else say how to export it."""
        (self._folder / "finished").touch()
        (run,) = read_runs([self._folder])
        if warning := learnt_nothing(run.metrics):
            log.warning("%s", warning)
        elif decline := find_decline(self._folder, self._last_step):
            log.warning(
                "The last checkpoint is clearly worse than the starting model, and is exported only if you "
                "name it: %s. %s",
                decline,
                advice(self._folder, self._last_step),
            )
        elif warning := got_worse(run.series("eval/accuracy"), self._folder):
            log.warning("%s", warning)
        else:
            log.info("Done. Export with: opdv export --load %s --output DIR", self._folder)

    def close(self) -> None:
        """Close TensorBoard's files and the Weights & Biases run."""
        with suppress(OSError):  # a full disk must not hide the reason why the run stopped
            self._trackers.close()

    def _write_check(self, kind: str, step: int, records: list[Record]) -> None:
        """Write one step's answers to `KIND/step_N.jsonl`. `kind` is HELD_OUT, PROBE or GLANCES."""
        lines = [RUN_FOLDER.stamp({"step": step, **record}) for record in records]
        write_records(check_path(self._folder, kind, step), lines)

    def _forget_after(self, done: int) -> list[Record]:
        """Delete the records of the steps after `done`, which are taken again. Return the metrics left.

        It also removes the files `finished` and `stop`, so that an old request does not stop this launch.
        """
        kept = [metrics for metrics in read_records(self._metrics_path) if metrics["step"] <= done]
        write_records(self._metrics_path, kept)
        for name in _FOLDERS_BY_STEP:
            _remove_steps_after(self._folder / name, done)
        for name in ("finished", "stop"):
            (self._folder / name).unlink(missing_ok=True)
        return kept


def changed_settings(settings: Settings) -> list[str]:
    """Return a phrase for the user about each flag that differs from the last start in this run folder."""
    stored = read_run_config(settings.save).get("settings", {})
    current = settings.as_json()
    changes = []
    for name, value in stored.items():
        if name in current and current[name] != value:
            changes.append(f"{dashed(name)} was {value}, and is now {current[name]}")
    return changes


def _write_config(settings: Settings, identity: Record, spared: Sequence[int]) -> str:
    """Write config.json and settings.yaml, and log what has changed. Return the run's id, which stays."""
    for change in changed_settings(settings):
        log.info("%s", change)
    if spared:
        log.info("An earlier start kept the checkpoints of steps %s; they stay.", list(spared))
    run_id = read_run_config(settings.save).get("run_id") or uuid.uuid4().hex
    config = {
        "run_id": run_id,
        "settings": settings.as_json(),
        "identity": identity,
        "versions": _installed_versions(),
        "spared_steps": spared,
    }
    RUN_FOLDER.write(settings.save / "config.json", config)
    write_whole(settings.save / "settings.yaml", as_yaml(settings.given))
    return run_id


def _installed_versions() -> dict[str, str]:
    """Return the versions of this package and of those main libraries that are installed, by name."""
    versions = {"megatron-opdv": __version__}
    for name in _PACKAGES:
        for distribution in metadata.distributions(name=name):
            versions[name] = distribution.version
    return versions


def _add_bad_rows(path: Path, faults: dict[int, str]) -> None:
    """Add rows, each with its message, to a file that may list some from an earlier start."""
    messages = {record["row"]: record["message"] for record in read_records(path)}
    messages.update(faults)
    records = [{"row": row, "message": messages[row]} for row in sorted(messages)]
    write_records(path, records)


def _remove_steps_after(folder: Path, last_kept: int) -> None:
    """Delete each file or folder named `step_N` in `folder` whose N is above `last_kept`."""
    for path in folder.glob("step_*"):
        match = re.match(r"step_(\d+)", path.name)
        if not match or int(match[1]) <= last_kept:
            continue
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
