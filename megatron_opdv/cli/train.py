"""`opdv train`, and what torchrun starts."""

import os
from collections.abc import Sequence

from megatron_opdv.quiet import quiet_megatron
from megatron_opdv.training.failures import ending_together, follow_launcher


def main(argv: Sequence[str]) -> None:
    follow_launcher()
    quiet_megatron()
    import torch.distributed as dist

    from megatron_opdv.arguments import parse_settings

    settings = parse_settings(argv)

    from megatron_opdv.training import forecast, loop, memory, plan, progress

    rank = int(os.environ.get("RANK", "0"))
    progress.start_logging(rank)
    if settings.dry_run:
        planned = plan.plan_dry_run(settings)
        if rank == 0:
            print(memory.describe(planned), memory.memory_table(planned), sep="\n")
        forecast.forecast(planned)
        memory.check_dry_run(planned)
        return
    with ending_together():
        loop.train(settings)
    dist.destroy_process_group()
