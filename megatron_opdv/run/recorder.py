"""Writes a run's settings, metrics, rollouts and bad rows into its folder. Only the first rank has one."""

import logging
import re
import shutil
import uuid
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata

from megatron_opdv import __version__
from megatron_opdv.config.files import as_yaml
from megatron_opdv.config.flags import dashed
from megatron_opdv.config.settings import Settings
from megatron_opdv.migrations.run_folder import read_run_config
from megatron_opdv.run.decline import PROBE, advice, check_path, find_decline
from megatron_opdv.run.progress import StepLog
from megatron_opdv.run.reader import accuracy, read_runs, validation_path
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

_PACKAGES = "torch", "megatron-core", "transformers", "transformer-engine", "flash-linear-attention"


class Recorder:
    def __init__(self, settings: Settings, identity: Record, spared: Sequence[int], done: int) -> None:
        self._folder, self._metrics = settings.save, settings.save / "metrics.jsonl"
        run_id = _write_config(settings, identity, spared)
        self._history = self._forget_after(done)
        self._warned: set[str] = set()
        self._faults = 0
        self._last_step = max(done, settings.train_iters)
        self._log, self._trackers = StepLog(settings.train_iters), Trackers(settings, run_id, done)

    def write_rollouts(self, step: int, records: list[Record]) -> None:
        write_records(self._folder / f"rollouts/step_{step:06d}.jsonl", records)

    def write_validation(self, step: int, records: list[Record], faults: dict[int, str]) -> None:
        if faults:
            path = self._list("bad_held_out_rows.jsonl", faults)
            log.warning("%d held-out row(s) are not scored, and are listed in %s", len(faults), path)
        lines = (RUN_FOLDER.stamp({"step": step, **record}) for record in records)
        write_records(validation_path(self._folder, step), lines)
        right = sum(each["correct"] for each in records)
        log.info("held-out rows after step %d: %d of %d right", step, right, len(records))
        if step == 0:  # later ones come with their step's metrics
            self._trackers.add({"step": 0, "eval/accuracy": accuracy(records)})

    def write_probe(self, step: int, records: list[Record]) -> None:
        lines = (RUN_FOLDER.stamp({"step": step, **record}) for record in records)
        write_records(check_path(self._folder, PROBE, step), lines)

    def write_faults(self, faults: dict[int, str]) -> None:
        if len(faults) > self._faults:
            path, latest = self._list("bad_rows.jsonl", faults), [*faults.values()][-1]
            log.warning("skipping %d bad row(s), listed in %s; the latest: %s", len(faults), path, latest)
            self._faults = len(faults)

    def write_metrics(self, metrics: Record) -> None:
        with self._metrics.open("a") as file:
            file.write(json_line(metrics))
        self._trackers.add(metrics)
        self._log.show(metrics)
        self._history = [*self._history[:WINDOW], *self._history[WINDOW:][-WINDOW:], metrics]
        for kind, message in find_warnings(self._history).items():
            if kind not in self._warned:
                self._warned.add(kind)
                log.warning("%s", message)

    def flush(self) -> None:
        """A checkpoint must never be ahead of the metrics on the disk."""
        flush(self._metrics)
        self._trackers.flush()

    def finish(self) -> None:
        """Mark the run as finished, and say what its last checkpoint is worth."""
        (self._folder / "finished").touch()
        (run,) = read_runs([self._folder])
        if nothing := learnt_nothing(run.metrics):
            log.warning("%s", nothing)
        elif decline := find_decline(self._folder, self._last_step):
            log.warning(
                "The last checkpoint is clearly worse than the starting model, and is exported only if you "
                "name it: %s. %s",
                decline,
                advice(self._folder, self._last_step),
            )
        elif worse := got_worse(run.series("eval/accuracy"), self._folder):
            log.warning("%s", worse)
        else:
            log.info("Done. Export with: opdv export --load %s --output DIR", self._folder)

    def close(self) -> None:
        with suppress(OSError):  # a full disk must not hide the reason why the run stopped
            self._trackers.close()

    def _list(self, name: str, faults: dict[int, str]) -> str:
        path = self._folder / name
        known = {each["row"]: each["message"] for each in read_records(path)} | faults
        write_records(path, ({"row": row, "message": known[row]} for row in sorted(known)))
        return str(path)

    def _forget_after(self, done: int) -> list[Record]:
        """Steps after the checkpoint will be taken again."""
        kept = [each for each in read_records(self._metrics) if each["step"] <= done]
        write_records(self._metrics, kept)
        for name in ("rollouts", "samples", "validation", PROBE):
            for path in self._folder.glob(f"{name}/step_*"):
                if (step := re.match(r"step_(\d+)", path.name)) and int(step[1]) > done:
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
        for name in ("finished", "stop"):
            (self._folder / name).unlink(missing_ok=True)
        return kept


def changed_settings(settings: Settings) -> list[str]:
    """Describe each flag that differs from the last start in this run folder."""
    before = read_run_config(settings.save).get("settings", {})
    now = settings.as_json()
    return [
        f"{dashed(name)} was {value}, and is now {now[name]}"
        for name, value in before.items()
        if now.get(name, value) != value
    ]


def _write_config(settings: Settings, identity: Record, spared: Sequence[int]) -> str:
    """Return the run's id."""
    before, now = read_run_config(settings.save), settings.as_json()
    for change in changed_settings(settings):
        log.info("%s", change)
    if spared:
        log.info("An earlier start kept the checkpoints of steps %s; they stay.", list(spared))
    versions = {"megatron-opdv": __version__}
    versions |= {name: each.version for name in _PACKAGES for each in metadata.distributions(name=name)}
    run_id = before.get("run_id") or uuid.uuid4().hex
    config = {"run_id": run_id, "settings": now, "identity": identity, "versions": versions}
    RUN_FOLDER.write(settings.save / "config.json", config | {"spared_steps": spared})
    write_whole(settings.save / "settings.yaml", as_yaml(settings.given))
    return run_id
