"""`opdv bench methods`: the methods and ablations at one budget, with SmolVLM-256M's real weights."""

import argparse
import gc
import shutil
from collections.abc import Sequence
from pathlib import Path

from megatron_opdv.bench.tables import table_head, table_row
from megatron_opdv.config.parser import parse_settings
from megatron_opdv.data.collection.row_set import open_set
from megatron_opdv.data.sets.demo import write_demo
from megatron_opdv.errors import RunError, UserError
from megatron_opdv.evaluation.intervals import paired, wilson
from megatron_opdv.gpu import has_fast_bf16
from megatron_opdv.run.reader import accuracy, first_and_last_validation
from megatron_opdv.storage import RUN_FOLDER, Record
from megatron_opdv.training.loop import train
from megatron_opdv.training.vision import FeatureCache

type Validation = dict[int, Record]  # one validation's records, by row

# A "budget" is the training flags that all runs share. A "validation" is one pass over the held-out rows.
_DEMO_FLAGS = """--hf-model HuggingFaceTB/SmolVLM-256M-Instruct --max-pixels 262144 --max-response-length 8
--train-iters 6 --global-batch-size 3 --lr 4e-5 --lr-warmup-iters 0 --lr-decay-style linear"""
_BUDGET_FILE = Path(__file__).with_name("methods.yaml")  # `opdv tune` reads it too
_RUNS_FILE = Path(__file__).with_name("tables.txt")  # slurm/tables.sh reads it too
_FEATURE_CACHE_MB = 4096


def _read_runs() -> dict[str, list[str]]:
    """Return the trainer's flags of each method or ablation. A line of the file is a name, then its flags."""
    runs = {}
    for line in _RUNS_FILE.read_text().splitlines():
        name, *flags = line.split()
        runs[name] = flags
    return runs


RUNS = _read_runs()


def main(argv: Sequence[str]) -> None:
    """Train each of the chosen runs with each seed, and print a row of held-out accuracy as each ends."""
    args, trainer_flags = _parse(argv)
    data = args.data or args.output / "data"
    if not args.data:
        write_demo(data)
    cache = FeatureCache(_FEATURE_CACHE_MB)  # all runs have the same frozen encoder and images
    comparison_title = f"less {args.runs[0]}'s, on the same rows"
    print(table_head("run", "seed", "before", "after", "95% interval", comparison_title))

    baselines: dict[int, Validation] = {}  # by seed, the first run's last validation
    for name in args.runs:
        for seed in args.seeds:
            run = args.output / f"{name}-{seed}"
            flags = [
                *_recipe(name, own_data=bool(args.data)),
                f"--seed={seed}",
                f"--save={run}",
                f"--data-path={data}/train.jsonl",
                f"--valid-data-path={data}/test.jsonl",
                # Beyond the last step, so that only the end is saved.
                "--save-interval=999",
                "--on-worse=continue",
                *trainer_flags,
            ]
            _train_once(run, flags, cache)
            before, after = first_and_last_validation(run)
            difference = _difference(baselines[seed], after) if seed in baselines else ""
            baselines.setdefault(seed, after)
            row = table_row(
                name, seed, _percent_right(before), _percent_right(after), _interval(after), difference
            )
            print(row, flush=True)


def _parse(argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """Return the benchmark's own arguments, and the others, which go to the trainer."""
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
    return parser.parse_known_args(argv)


def _recipe(name: str, own_data: bool) -> list[str]:
    """Return the trainer's flags for the method or ablation `name`.

    The flags that all runs share come first: those of methods.yaml with `own_data` (the user's rows), and
    else those of the demo task.
    """
    if not own_data:
        return [*_DEMO_FLAGS.split(), *RUNS[name]]
    flags = [f"--config={_BUDGET_FILE}"]
    if name != "sft":  # supervised fine-tuning samples no responses
        flags.append("--rollouts-per-prompt=4")
    if has_fast_bf16():
        flags.append("--bf16")
    return flags + RUNS[name]


def _train_once(run: Path, flags: list[str], cache: FeatureCache) -> None:
    """Train to the end in the folder `run`, unless it has finished, and delete its checkpoints.

    A run that stops early raises RunError and keeps its checkpoints, to resume from. A finished run that
    was trained on other data raises UserError. `cache` keeps the frozen encoder's image features between
    runs.
    """
    settings = parse_settings(flags)
    if (run / "finished").exists():
        # A finished run is reused, so it must have been trained on these rows.
        rows = open_set(settings.data_path, settings.box_format, settings.column)
        identity = RUN_FOLDER.read(run / "config.json")["identity"]
        if identity["data_path"] != rows.fingerprint:
            raise UserError(f"--output: {run} was trained on other rows. Choose another folder.")
        return
    train(settings, cache)
    gc.collect()  # reference cycles keep the run's models alive
    if not (run / "finished").exists():
        raise RunError(f"{run} stopped before its last step. The same command goes on.")
    for checkpoint in run.glob("iter_*"):
        shutil.rmtree(checkpoint)  # over 2 GB each


def _percent_right(validation: Validation) -> str:
    """Return a validation's accuracy in whole percent, as a table cell."""
    share = accuracy(list(validation.values())) or 0
    return f"{100 * share:.0f}"


def _interval(validation: Validation) -> str:
    """Return the 95% interval of a validation's accuracy, in percent."""
    right = sum(record["correct"] for record in validation.values())
    low, high = wilson(right, len(validation))
    return f"{100 * low:.0f} to {100 * high:.0f}"


def _difference(baseline: Validation, validation: Validation) -> str:
    """Return the accuracy minus the baseline's on the rows of both, in points, with its interval."""
    rows = sorted(baseline.keys() & validation.keys())
    baseline_correct = [baseline[row]["correct"] for row in rows]
    correct = [validation[row]["correct"] for row in rows]
    change = paired(baseline_correct, correct)
    return f"{100 * change.difference:+.0f} ({100 * change.low:+.0f} to {100 * change.high:+.0f})"
