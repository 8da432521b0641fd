"""`opdv doctor`: check this machine, and print a Markdown table."""

import argparse
import sys
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from megatron_opdv.errors import UserError


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="opdv doctor", description=__doc__)
    depth = parser.add_mutually_exclusive_group()
    depth.add_argument(
        "--gpu",
        action="store_true",
        help="also test the kernels, compare each family's step with transformers, and run benchmarks",
    )
    depth.add_argument("--full", action="store_true", help="the same, on the CPU if there is no GPU")
    parser.add_argument("--loss-only", action="store_true", help="leave out the training steps")
    parser.add_argument("--output", type=Path, metavar="FILE", help="also write the tables to this file")
    args = parser.parse_args(argv)
    full = args.gpu or args.full
    if args.loss_only and not full:
        raise UserError("--loss-only has no effect without --gpu or --full")

    import torch

    from megatron_opdv.bench import checkup, loss

    if args.gpu and not torch.cuda.is_available():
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

    show("| check | result | detail |\n| --- | --- | --- |")
    failed = False
    models = checkup.model_checks() if full and not args.loss_only else []
    for row in chain(checkup.machine(), checkup.loss_checks(device, full), models):
        failed |= row.verdict == checkup.FAILED
        show("| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in row) + " |")
    if full:
        row = checkup.guarded("loss benchmark", lambda: (checkup.OK, loss.table(loss.run(loss.parse([])))))
        failed |= row.verdict == checkup.FAILED
        show("\n" + (row.detail if row.verdict == checkup.OK else ": ".join(row)))
    return int(failed)


if __name__ == "__main__":  # for a checkout with nothing but torch installed
    try:
        sys.exit(main(sys.argv[1:]))
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
