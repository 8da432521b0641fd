"""`megatron_opdv.train`, which `opdv train` and `pretrain_opdv.py` also run."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from megatron_opdv.config.parser import read_keywords
from megatron_opdv.config.settings import Settings
from megatron_opdv.distributed.failures import ending_together
from megatron_opdv.errors import OpdvError
from megatron_opdv.quiet import quiet_megatron
from megatron_opdv.run.progress import start_logging

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    """What a call of `train` left.

    Attributes:
        folder: The run folder.
        metrics: A record for each step so far, as in metrics.jsonl. After a resume it has the earlier steps.
        finished: False if a signal or an --exit- flag stopped the run, or after a dry run.
    """

    folder: Path
    metrics: list[dict[str, Any]]
    finished: bool

    def __repr__(self) -> str:
        return (
            f"TrainResult(folder={str(self.folder)!r}, {len(self.metrics)} steps, finished={self.finished})"
        )


def train(**flags: Any) -> TrainResult:
    """Train a model as `opdv train` does, with the same defaults and checks. The same call resumes.

    Args:
        **flags: The command's flags with underscores. `hf_model`, `data_path` and `save` are required.
            A switch is True or False, several values are a list, and None leaves a flag out.

    Raises:
        UserError: A flag, a file or a row is wrong.
        RunError: The run could not go on, as on a full disk or when the model got clearly worse.
    """
    quiet_megatron()
    settings = Settings(**read_keywords(flags))
    run_training(settings)
    if settings.dry_run:
        return TrainResult(settings.save, metrics=[], finished=False)
    return _read_result(settings.save)


def run_training(settings: Settings) -> None:
    """Train under `settings` and write the run's report; or for a dry run, print the plan.

    Under torchrun, one rank's error ends every process (`ending_together`).
    """
    from megatron_opdv.training import loop

    rank = int(os.environ.get("RANK", "0"))
    with console_logging(rank):
        if settings.dry_run:
            _dry_run(settings, rank)
            return
        with ending_together():
            loop.train(settings, report=partial(_write_report, settings))


@contextmanager
def console_logging(rank: int = 0) -> Iterator[None]:
    """Print the package's log within the block, and then give its logger back as it was."""
    logger = logging.getLogger("megatron_opdv")
    handlers = list(logger.handlers)
    level = logger.level
    propagate = logger.propagate
    start_logging(rank)
    try:
        yield
    finally:
        logger.handlers = handlers
        logger.setLevel(level)
        logger.propagate = propagate


def _dry_run(settings: Settings, rank: int) -> None:
    """Plan the run without training: print its plan, memory and forecast, and check that it would fit."""
    from megatron_opdv.training.planning import budget, forecast, plan, summary

    planned = plan.plan_dry_run(settings)
    if rank == 0:
        print(summary.describe(planned), summary.memory_table(planned.workload), sep="\n")
    forecast.forecast(planned)
    budget.check_dry_run(planned.workload, planned.data)


def _write_report(settings: Settings) -> None:
    """Once a run stops, write report.html and store how it prompts its model. A failure only warns.

    It also writes the page of changed held-out answers. It does nothing if no step has recorded its rollouts.
    """
    from megatron_opdv.inference.usage import store_usage
    from megatron_opdv.report import write_report

    folder = settings.save
    try:
        if any(folder.glob("rollouts/*")):
            write_report([folder], folder / "report.html")
            store_usage(folder)
            _show_changed_answers(settings)
    except (OSError, OpdvError) as error:  # must not hide the reason why the run stopped
        log.warning("no report was written: %s", error)


def _show_changed_answers(settings: Settings) -> None:
    """If some held-out rows have no answer, write the page on which the user can judge their responses."""
    from megatron_opdv.evaluation.before_after import compare_run, open_held_out
    from megatron_opdv.report import before_after

    scores = compare_run(settings.save)
    if scores.agreement and settings.has_held_out_rows:
        page = settings.save / before_after.FILE
        before_after.write_before_after(scores, open_held_out(settings), page)
        log.info("%s shows the held-out answers that changed.", page)


def _read_result(folder: Path) -> TrainResult:
    """Wait for all ranks, and then read the run's metrics and whether it finished from its folder."""
    import torch.distributed as dist

    from megatron_opdv.run.reader import read_runs

    dist.barrier()  # the first rank has written the last record
    if not (folder / "config.json").exists():  # it was stopped while it searched for crops
        return TrainResult(folder, metrics=[], finished=False)
    (run,) = read_runs([folder])
    return TrainResult(folder, metrics=run.metrics, finished=(folder / "finished").exists())
