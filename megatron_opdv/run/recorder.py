"""Writes a run's settings, metrics, rollouts and samples into its folder. Only the first rank has one."""

from __future__ import annotations

import logging
import re
import shutil
import uuid
from importlib import metadata
from pathlib import Path
from typing import Any

from PIL import ImageOps
from torch.utils.tensorboard import SummaryWriter

from megatron_opdv import __version__
from megatron_opdv.checkpoint import model_copy
from megatron_opdv.config.flags import dashed
from megatron_opdv.errors import UserError
from megatron_opdv.report import write_report
from megatron_opdv.rollout.replay import DATA_MARK
from megatron_opdv.run.progress import StepLog
from megatron_opdv.run.reader import read_runs
from megatron_opdv.run.warnings import WINDOW, find_warnings, got_worse, learnt_nothing
from megatron_opdv.storage import RUN_FOLDER, Record, flush, json_line, parse_object, write_whole
from megatron_opdv.training.batches.batch import Batch
from megatron_opdv.training.planning.plan import Plan

log = logging.getLogger(__name__)

_PACKAGES = "torch", "megatron-core", "transformers", "transformer-engine", "flash-linear-attention"
_SAMPLED_STEPS, _SAMPLED_ROWS, _THUMBNAIL = 8, 2, (512, 512)


class Recorder:
    def __init__(self, plan: Plan, done: int) -> None:
        self._plan, self._folder = plan, plan.settings.save
        self._metrics = self._folder / "metrics.jsonl"
        run_id = self._write_config()
        model_copy.keep_source(self._folder, plan.source, plan.family.always_trained())
        self._history = self._forget_after(done)
        self._warned: set[str] = set()
        self._faults = 0
        self._log = StepLog(plan.settings.train_iters)
        self._board = SummaryWriter(
            plan.settings.tensorboard_dir or self._folder / "tensorboard", purge_step=done + 1
        )
        self._wandb = self._start_wandb(run_id) if plan.settings.wandb_project else None

    def write_rollouts(self, batch: Batch, records: list[Record]) -> None:
        mark = {"data": self._plan.identity["data_path"][:DATA_MARK]}
        write_whole(
            self._folder / f"rollouts/step_{batch.step:06d}.jsonl",
            "".join(json_line(record | mark) for record in records),
        )
        last = self._plan.settings.train_iters
        if batch.step in (1, last) or batch.step % max(1, last // _SAMPLED_STEPS) == 0:
            self._write_samples(batch, records)

    def write_validation(self, step: int, records: list[Record], faults: dict[int, str]) -> None:
        if faults:
            path = self._folder / "bad_held_out_rows.jsonl"
            self._list(path, faults)
            log.warning("%d held-out row(s) are not scored, and are listed in %s", len(faults), path)
        lines = (
            json_line({"format_version": RUN_FOLDER.version, "step": step, **record}) for record in records
        )
        write_whole(self._folder / f"validation/step_{step:06d}.jsonl", "".join(lines))
        right = sum(each["correct"] for each in records)
        log.info("held-out rows after step %d: %d of %d right", step, right, len(records))
        if step == 0 and records:  # later ones come with their step's metrics
            self._chart({"step": 0, "eval/accuracy": right / len(records)})

    def write_faults(self, faults: dict[int, str]) -> None:
        if len(faults) > self._faults:
            path = self._folder / "bad_rows.jsonl"
            self._list(path, faults)
            log.warning(
                "skipping %d bad row(s), listed in %s; the latest: %s",
                len(faults),
                path,
                [*faults.values()][-1],
            )
            self._faults = len(faults)

    def _list(self, path: Path, faults: dict[int, str]) -> None:
        known = {each["row"]: each["message"] for each in _read_lines(path)} | faults
        write_whole(path, "".join(json_line({"row": row, "message": known[row]}) for row in sorted(known)))

    def finish(self) -> None:
        """Mark the run as finished, and say what its last checkpoint is worth."""
        (self._folder / "finished").touch()
        (run,) = read_runs([self._folder])
        if nothing := learnt_nothing(run.metrics):
            log.warning("%s", nothing)
        elif worse := got_worse(run.series("eval/accuracy"), self._folder):
            log.warning("%s", worse)
        else:
            log.info("Done. Export with: opdv export --load %s --output DIR", self._folder)

    def write_metrics(self, metrics: Record) -> None:
        with self._metrics.open("a") as file:
            file.write(json_line(metrics))
        self._chart(metrics)
        self._log.show(metrics)
        self._history = [*self._history[:WINDOW], *self._history[WINDOW:][-WINDOW:], metrics]
        for kind, message in find_warnings(self._history).items():
            if kind not in self._warned:
                self._warned.add(kind)
                log.warning("%s", message)

    def flush(self) -> None:
        """A checkpoint must never be ahead of the metrics on the disk."""
        flush(self._metrics)
        self._board.flush()

    def close(self) -> None:
        if self._wandb:
            self._wandb.finish()
        try:
            self._board.close()
            if self._history:
                write_report([self._folder], self._folder / "report.html")
        except (OSError, UserError) as error:  # must not hide the reason why the run stopped
            log.warning("no report was written: %s", error)

    def _chart(self, metrics: Record) -> None:
        numbers = {key: value for key, value in metrics.items() if value is not None and key != "step"}
        for key, value in numbers.items():
            self._board.add_scalar(key, value, metrics["step"])
        if self._wandb:
            self._wandb.log(numbers | {"step": metrics["step"]})

    def _write_config(self) -> str:
        path, settings = self._folder / "config.json", self._plan.settings.as_json()
        before = RUN_FOLDER.read(path) if path.exists() else {}
        for name, value in before.get("settings", {}).items():
            if settings.get(name, value) != value:
                log.info("%s was %s, and is now %s", dashed(name), value, settings[name])
        if self._plan.spared:
            log.info("An earlier start kept the checkpoints of steps %s; they stay.", list(self._plan.spared))
        versions = {"megatron-opdv": __version__}
        versions |= {name: each.version for name in _PACKAGES for each in metadata.distributions(name=name)}
        run_id = before.get("run_id") or uuid.uuid4().hex
        RUN_FOLDER.write(
            path,
            {
                "run_id": run_id,
                "settings": settings,
                "identity": self._plan.identity,
                "versions": versions,
                "spared_steps": self._plan.spared,
            },
        )
        return run_id

    def _forget_after(self, done: int) -> list[Record]:
        """Steps after the checkpoint will be taken again."""
        kept = [each for each in _read_lines(self._metrics) if each["step"] <= done]
        write_whole(self._metrics, "".join(map(json_line, kept)))
        for path in (
            path
            for name in ("rollouts", "samples", "validation")
            for path in self._folder.glob(f"{name}/step_*")
        ):
            if (step := re.match(r"step_(\d+)", path.name)) and int(step[1]) > done:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        for name in ("finished", "stop"):
            (self._folder / name).unlink(missing_ok=True)
        return kept

    def _write_samples(self, batch: Batch, records: list[Record]) -> None:
        tokenizer = self._plan.prompts.tokenizer
        for group in batch.groups[:_SAMPLED_ROWS]:
            folder = self._folder / f"samples/step_{batch.step:06d}/{group.row.index}"
            responses = [
                {"tokens": [tokenizer.decode([token]) for token in record["response_ids"]]}
                | {key: record[key] for key in ("margins", "correct")}
                for record in records
                if record["group"] == group.slot
            ]
            row = {
                "step": batch.step,
                "row": group.row.index,
                "problem": group.row.problem,
                "answer": group.row.answer,
            }
            write_whole(
                folder / "sample.json",
                json_line({"format_version": RUN_FOLDER.version, **row, "responses": responses}),
            )
            for name, prompt in zip(
                ("student", "positive", "negative"), [group.prompt, *group.views], strict=False
            ):
                for image in prompt.view.images[:1]:
                    small = ImageOps.contain(image, _THUMBNAIL) if max(image.size) > _THUMBNAIL[0] else image
                    small.save(folder / f"{name}.jpg", quality=85)

    def _start_wandb(self, run_id: str) -> Any:
        import wandb

        settings = self._plan.settings
        run = wandb.init(
            project=settings.wandb_project,
            entity=settings.wandb_entity,
            name=settings.wandb_exp_name or self._folder.name,
            dir=settings.wandb_save_dir or self._folder,
            id=run_id,
            resume="allow",
            config=settings.as_json(),
        )
        run.define_metric("*", step_metric="step")  # its own counter cannot go back after a resume
        return run


def _read_lines(path: Path) -> list[Record]:
    """The whole lines of a file: a crash may have cut the last."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [record for line in lines if (record := parse_object(line))]
