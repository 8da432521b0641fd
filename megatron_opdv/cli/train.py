"""`opdv train`, and what torchrun starts."""

from collections.abc import Sequence

from megatron_opdv.api.training import run_training
from megatron_opdv.cli.allocator import keep_freed_memory
from megatron_opdv.config.parser import parse_settings
from megatron_opdv.distributed.failures import follow_launcher
from megatron_opdv.quiet import quiet_megatron


def main(argv: Sequence[str]) -> None:
    """Train with the flags in `argv`, and then end the process group."""
    follow_launcher()
    quiet_megatron()
    keep_freed_memory()
    run_training(parse_settings(argv))

    from megatron_opdv.distributed.world import leave_processes

    leave_processes()
