"""`opdv bench methods`: the paper's two tables in small, on the demo task with SmolVLM-256M's weights."""

from __future__ import annotations

import argparse
import gc
import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from megatron_opdv.arguments import parse_settings
from megatron_opdv.data.demo import write_demo
from megatron_opdv.evaluation.intervals import wilson
from megatron_opdv.training.loop import train
from megatron_opdv.training.vision import FeatureCache

# The quickstart's recipe.
RECIPE = """--hf-model HuggingFaceTB/SmolVLM-256M-Instruct --max-pixels 262144 --max-response-length 8
--train-iters 6 --global-batch-size 3 --lr 4e-5 --lr-warmup-iters 0 --lr-decay-style linear
--save-interval 999"""
# Each line is a name and the trainer's flags; slurm/tables.sh reads them too.
_LINES = Path(__file__).with_name("tables.txt").read_text().splitlines()
RUNS = {name: flags for name, *flags in map(str.split, _LINES)}


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="opdv bench methods", description=__doc__, epilog="Other flags go to the trainer."
    )
    parser.add_argument(
        "--output", type=Path, default=Path("runs/methods"), help="finished runs in it are kept"
    )
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1234])
    args, extra = parser.parse_known_args(argv)
    data = args.output / "data"
    write_demo(data)
    cache = FeatureCache(4096)  # all runs have the same frozen encoder and images
    print("| run | seed | before | after | 95% interval |\n| --- | --- | --- | --- | --- |")
    for name, seed in ((name, seed) for name in args.runs for seed in args.seeds):
        run = args.output / f"{name}-{seed}"
        if not (run / "finished").exists():
            files = [
                f"--data-path={data}/train.jsonl",
                f"--valid-data-path={data}/test.jsonl",
                f"--save={run}",
            ]
            train(
                parse_settings([*RECIPE.split(), *RUNS[name], *files, f"--seed={seed}", *extra]),
                cache,
            )
            gc.collect()  # the run's models lie in reference cycles
            for checkpoint in run.glob("iter_*"):
                shutil.rmtree(checkpoint)  # over 2 GB each
        scored = sorted(run.glob("validation/step_*.jsonl"))
        before, after = (
            [json.loads(line)["correct"] for line in scored[i].read_text().splitlines()] for i in (0, -1)
        )
        low, high = wilson(sum(after), len(after))
        shares = f"{100 * sum(before) / len(before):.0f} | {100 * sum(after) / len(after):.0f}"
        print(f"| {name} | {seed} | {shares} | {100 * low:.0f} to {100 * high:.0f} |", flush=True)
