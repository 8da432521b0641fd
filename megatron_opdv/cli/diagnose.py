"""`opdv diagnose`: before training, measure whether the crops carry signal."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from megatron_opdv.cli.model_flags import add_model_flags, options_from
from megatron_opdv.config.flags import positive_int
from megatron_opdv.errors import UserError
from megatron_opdv.evaluation.diagnosis.figures import format_diagnosis
from megatron_opdv.evaluation.diagnosis.trajectories import DiagnoseOptions, diagnose_model
from megatron_opdv.evaluation.loading import is_run, run_settings
from megatron_opdv.report.diagnosis import write_diagnosis


def parse(argv: Sequence[str]) -> DiagnoseOptions:
    parser = argparse.ArgumentParser(
        prog="opdv diagnose", description="Tell whether zooming helps a model on your rows, before you train."
    )
    parser.add_argument(
        "--hf-model", required=True, metavar="MODEL", help="hub name, model folder or run folder"
    )
    parser.add_argument("--data-path", required=True, nargs="+", metavar="PATH", help="as in training")
    parser.add_argument(
        "--output", type=Path, default=Path("runs/diagnosis"), metavar="DIR", help="default: runs/diagnosis"
    )
    parser.add_argument(
        "--limit", type=positive_int, default=64, metavar="N", help="random rows (default: 64)"
    )
    parser.add_argument("--rollouts-per-prompt", type=positive_int, default=8, metavar="N", help="default: 8")
    parser.add_argument("--positive-view", help="as in training (default: zoom, or the run's)")
    parser.add_argument("--negative-view", help="as in training (default: mask, or the run's)")
    parser.add_argument(
        "--layers", type=int, nargs="+", metavar="N", help="from 0 (default: all with softmax attention)"
    )
    parser.add_argument(
        "--bins", type=positive_int, default=5, metavar="N", help="margin intervals (default: 5)"
    )
    parser.add_argument("--seed", type=int, default=1234, help="default: 1234")
    add_model_flags(parser)
    parser.add_argument("--teacher-max-pixels", type=int, help="--max-pixels for the teachers' views")
    args = parser.parse_args(argv)
    if args.weights and not is_run(args.hf_model):
        raise UserError("--weights has no effect, as --hf-model is no run folder")
    run = run_settings(args.hf_model)
    if args.teacher_max_pixels is None:
        args.teacher_max_pixels = run.get("teacher_max_pixels")
    args.positive_view = args.positive_view or run.get("positive_view") or "zoom"
    args.negative_view = args.negative_view or run.get("negative_view") or "mask"
    return options_from(DiagnoseOptions, args, run)


def main(argv: Sequence[str]) -> None:
    options = parse(argv)
    (found, rows), page = diagnose_model(options), options.output / "diagnosis.html"
    print(format_diagnosis(found))
    write_diagnosis(found, rows, page)
    print(f"\nThe page, with the rows' images, is {page}; every response is in diagnosis.json beside it.")
