"""`opdv bench methods`: the methods and ablations at one budget, with SmolVLM-256M's real weights."""

import argparse
import gc
import shutil
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from megatron_opdv.data.collection.row_set import open_set
from megatron_opdv.data.sets.demo import write_demo
from megatron_opdv.errors import RunError, UserError
from megatron_opdv.evaluation.intervals import paired, wilson
from megatron_opdv.gpu import has_fast_bf16
from megatron_opdv.run.reader import accuracy, first_and_last_validation
from megatron_opdv.storage import RUN_FOLDER, Record
from megatron_opdv.training.loop import train
from megatron_opdv.training.planning.arguments import parse_settings
from megatron_opdv.training.vision import FeatureCache

_DEMO = """--hf-model HuggingFaceTB/SmolVLM-256M-Instruct --max-pixels 262144 --max-response-length 8
--train-iters 6 --global-batch-size 3 --lr 4e-5 --lr-warmup-iters 0 --lr-decay-style linear"""
_BUDGET = Path(__file__).with_name("methods.yaml")  # examples/own_data.sh reads it too
# Each line is a name and the trainer's flags; slurm/tables.sh reads them too.
_LINES = Path(__file__).with_name("tables.txt").read_text().splitlines()
RUNS = {name: flags for name, *flags in map(str.split, _LINES)}


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="opdv bench methods",
        description=__doc__,
        epilog="Other flags go to the trainer.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--data",
        type=Path,
        metavar="DIR",
        help="train.jsonl and test.jsonl, under the budget of methods.yaml (default: the demo task)",
    )
    parser.add_argument(
        "--output", type=Path, default=Path("runs/methods"), help="finished runs in it are kept"
    )
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1234])
    args, extra = parser.parse_known_args(argv)
    data = args.data or args.output / "data"
    if not args.data:
        write_demo(data)
    cache = FeatureCache(4096)  # all runs have the same frozen encoder and images
    print(f"| run | seed | before | after | 95% interval | less {args.runs[0]}'s, on the same rows |")
    print("| --- " * 6 + "|")
    first: dict[int, dict[int, Record]] = {}
    for name, seed in product(args.runs, args.seeds):
        run = args.output / f"{name}-{seed}"
        flags = [*_recipe(name, bool(args.data)), f"--seed={seed}", f"--save={run}"]
        flags += [f"--data-path={data}/train.jsonl", f"--valid-data-path={data}/test.jsonl"]
        _train_once(run, [*flags, "--save-interval=999", "--on-worse=continue", *extra], cache)
        before, after = first_and_last_validation(run)
        print(f"| {name} | {seed} | {_cells(before, after, first.setdefault(seed, after))} |", flush=True)


def _recipe(name: str, own_data: bool) -> list[str]:
    if not own_data:
        return [*_DEMO.split(), *RUNS[name]]
    rollouts = [] if name == "sft" else ["--rollouts-per-prompt=4"]
    precision = ["--bf16"] if has_fast_bf16() else []
    return [f"--config={_BUDGET}", *rollouts, *precision, *RUNS[name]]


def _train_once(run: Path, flags: list[str], cache: FeatureCache) -> None:
    settings = parse_settings(flags)
    if (run / "finished").exists():
        # A finished run is reused, so it must have been trained on these rows.
        rows = open_set(settings.data_path, settings.box_format, settings.column).fingerprint
        if RUN_FOLDER.read(run / "config.json")["identity"]["data_path"] != rows:
            raise UserError(f"--output: {run} was trained on other rows. Choose another folder.")
        return
    train(settings, cache)
    gc.collect()  # reference cycles keep the run's models alive
    if not (run / "finished").exists():
        raise RunError(f"{run} stopped before its last step. The same command goes on.")
    for checkpoint in run.glob("iter_*"):
        shutil.rmtree(checkpoint)  # over 2 GB each


def _cells(before: dict[int, Record], after: dict[int, Record], first: dict[int, Record]) -> str:
    shares = " | ".join(f"{100 * (accuracy([*each.values()]) or 0):.0f}" for each in (before, after))
    low, high = wilson(sum(each["correct"] for each in after.values()), len(after))
    both = sorted(first.keys() & after.keys())
    gap = paired([first[row]["correct"] for row in both], [after[row]["correct"] for row in both])
    against = f"{100 * gap.difference:+.0f} ({100 * gap.low:+.0f} to {100 * gap.high:+.0f})"
    return f"{shares} | {100 * low:.0f} to {100 * high:.0f} | {'' if first is after else against}"
