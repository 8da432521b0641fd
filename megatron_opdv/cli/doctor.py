"""`opdv doctor`: check this machine, and print a Markdown table."""

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from megatron_opdv.config.flags import positive_int
from megatron_opdv.errors import OpdvError, UserError

DEFAULT_MINUTES = 30


def main(argv: Sequence[str]) -> int:
    """Run the command with the arguments `argv`. Return 1 if a check failed, and else 0."""
    args = _parse(argv)
    started = time.monotonic()  # before the imports, which take seconds

    from megatron_opdv.doctor.checkup import run_checks
    from megatron_opdv.doctor.table import Table

    findings = run_checks(
        full=args.gpu or args.full,
        require_gpu=args.gpu,
        loss_only=args.loss_only,
        deadline=started + 60 * (args.minutes or DEFAULT_MINUTES),
    )
    table = Table(started, args.output)
    for line in table.lines(findings):
        print(line, flush=True)
    return int(table.has_failure)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    """Parse the flags, and refuse one that would have no effect."""
    parser = argparse.ArgumentParser(prog="opdv doctor", description=__doc__)
    depth = parser.add_mutually_exclusive_group()
    depth.add_argument(
        "--gpu",
        action="store_true",
        help="also test the kernels, compare steps with transformers, and measure a full-size step",
    )
    depth.add_argument(
        "--full", action="store_true", help="the same, or a small rehearsal if there is no GPU"
    )
    parser.add_argument("--loss-only", action="store_true", help="leave out the training steps")
    parser.add_argument("--minutes", type=positive_int, help=f"stop by then (default: {DEFAULT_MINUTES})")
    parser.add_argument("--output", type=Path, metavar="FILE", help="also write the table to this file")
    args = parser.parse_args(argv)

    if not (args.gpu or args.full):
        if args.loss_only:
            raise UserError("--loss-only has no effect without --gpu or --full")
        if args.minutes:
            raise UserError("--minutes has no effect without --gpu or --full")
    return args


if __name__ == "__main__":  # for a checkout with nothing but torch installed
    try:
        sys.exit(main(sys.argv[1:]))
    except OpdvError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
