"""`opdv diagnose`: before training, measure whether the crops carry signal.

That is, whether the model answers better on a zoomed crop than on the whole image, and so could teach itself.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from megatron_opdv.cli.model_flags import add_model_flags, given_fields
from megatron_opdv.evaluation.diagnosis.figures import format_diagnosis
from megatron_opdv.evaluation.diagnosis.trajectories import diagnose_model
from megatron_opdv.evaluation.options import DiagnoseOptions
from megatron_opdv.report.diagnosis import write_diagnosis


def main(argv: Sequence[str]) -> None:
    """Diagnose the model and rows that `argv` names, print the result, and write its page."""
    options = parse(argv)
    diagnosis, rows = diagnose_model(options)
    print(format_diagnosis(diagnosis))
    page = options.output / "diagnosis.html"
    write_diagnosis(diagnosis, rows, page)
    print(f"\nThe page, with the rows' images, is {page}; every response is in diagnosis.json beside it.")


def parse(argv: Sequence[str]) -> DiagnoseOptions:
    """Turn the command's arguments into checked options."""
    defaults = DiagnoseOptions
    parser = argparse.ArgumentParser(
        prog="opdv diagnose", description="Tell whether zooming helps a model on your rows, before you train."
    )
    parser.add_argument(
        "--hf-model", required=True, metavar="MODEL", help="hub name, model folder or run folder"
    )
    parser.add_argument("--data-path", required=True, nargs="+", metavar="PATH", help="as in training")
    parser.add_argument("--output", type=Path, metavar="DIR", help=f"default: {defaults.output}")
    parser.add_argument("--limit", type=int, metavar="N", help=f"random rows (default: {defaults.limit})")
    parser.add_argument(
        "--rollouts-per-prompt", type=int, metavar="N", help=f"default: {defaults.rollouts_per_prompt}"
    )
    parser.add_argument("--positive-view", help="as in training (default: auto, or the run's)")
    parser.add_argument("--negative-view", help="as in training (default: mask, or the run's)")
    parser.add_argument(
        "--layers", type=int, nargs="+", metavar="N", help="from 0 (default: all with softmax attention)"
    )
    parser.add_argument("--bins", type=int, metavar="N", help=f"margin intervals (default: {defaults.bins})")
    parser.add_argument("--seed", type=int, help=f"default: {defaults.seed}")
    add_model_flags(parser)
    parser.add_argument("--teacher-max-pixels", type=int, help="--max-pixels for the teachers' views")
    args = parser.parse_args(argv)
    return DiagnoseOptions(**given_fields(DiagnoseOptions, args))
