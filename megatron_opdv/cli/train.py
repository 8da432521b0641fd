"""`opdv train`, and what torchrun starts."""

import logging
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from megatron_opdv.distributed.failures import ending_together, follow_launcher
from megatron_opdv.errors import OpdvError
from megatron_opdv.quiet import quiet_megatron


def main(argv: Sequence[str]) -> None:
    follow_launcher()
    quiet_megatron()
    from megatron_opdv.training.planning.arguments import parse_settings

    settings = parse_settings(argv)

    from megatron_opdv.distributed.world import leave_processes
    from megatron_opdv.run import progress
    from megatron_opdv.training import loop
    from megatron_opdv.training.planning import footprint, forecast, plan, room, scaling

    rank = int(os.environ.get("RANK", "0"))
    progress.start_logging(rank)
    if settings.dry_run:
        planned = scaling.fit_images(plan.plan_dry_run(settings), None)
        if rank == 0:
            print(footprint.describe(planned), footprint.memory_table(planned), sep="\n")
        forecast.forecast(planned)
        room.check_dry_run(planned)
        return
    with ending_together():
        loop.train(settings, report=partial(_write_report, settings.save))
    leave_processes()


def _write_report(run: Path) -> None:
    from megatron_opdv.report import write_report

    try:
        if any(run.glob("rollouts/*")):
            write_report([run], run / "report.html")
    except (OSError, OpdvError) as error:  # must not hide the reason why the run stopped
        logging.getLogger(__name__).warning("no report was written: %s", error)
