"""`opdv doctor`: check this machine, and print a Markdown table."""

import argparse
import sys
import time
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from megatron_opdv.config.flags import positive_int
from megatron_opdv.errors import OpdvError, UserError


def main(argv: Sequence[str]) -> int:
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
    parser.add_argument("--minutes", type=positive_int, help="stop by then (default: 30)")
    parser.add_argument("--output", type=Path, metavar="FILE", help="also write the table to this file")
    args = parser.parse_args(argv)
    full = args.gpu or args.full
    started = time.monotonic()
    if (args.loss_only or args.minutes) and not full:
        idle = "--loss-only" if args.loss_only else "--minutes"
        raise UserError(f"{idle} has no effect without --gpu or --full")

    import torch

    from megatron_opdv.doctor import checkup, findings
    from megatron_opdv.gpu import has_gpu

    if args.gpu and not has_gpu():
        raise UserError("--gpu: torch sees no GPU. Check `nvidia-smi`, or use --full to run on the CPU")
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    lines: list[str] = []

    def show(line: str) -> None:
        lines.append(line)
        if args.output:  # after every line, so a run that is cut short leaves what it found
            try:
                args.output.write_text("\n".join(lines) + "\n", encoding="utf-8")
            except OSError as error:
                raise UserError(f"--output {args.output}: {error.strerror}") from error
        print(line, flush=True)

    show("| check | result | detail | at, s |\n| --- | --- | --- | ---: |")
    failed = False
    minutes = (args.minutes or 30) - (time.monotonic() - started + 10) / 60
    checks = checkup.all_checks(args.loss_only, minutes) if full else checkup.loss_checks(device, False)
    for row in chain(checkup.machine(), checks):
        failed |= row.verdict == findings.FAILED
        cells = *row, f"{time.monotonic() - started:.0f}"
        show("| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |")
    return int(failed)


if __name__ == "__main__":  # for a checkout with nothing but torch installed
    try:
        sys.exit(main(sys.argv[1:]))
    except OpdvError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
