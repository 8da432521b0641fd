"""`opdv bench overlap`: a step's time with and without overlapped rollouts, and the time of a push."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from megatron_opdv.config.flags import positive_int
from megatron_opdv.errors import RunError
from megatron_opdv.storage import read_records

_COLUMNS = {"step s": "time/step", "rollout s": "time/rollout", "push s": "time/weight_sync"}


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="opdv bench overlap",
        description=__doc__,
        epilog="Other flags go to the trainer, which runs twice in a temporary folder under this one.",
        allow_abbrev=False,
    )
    parser.add_argument("--hf-model", required=True)
    parser.add_argument("--data-path", required=True)
    parser.add_argument("--rollout-url", required=True, nargs="+", help="servers from `opdv serve`")
    parser.add_argument("--steps", type=positive_int, default=4, help="steps timed in each run (default: 4)")
    parser.add_argument(
        "--nproc-per-node", type=positive_int, default=1, help="trainer processes (default: 1)"
    )
    args, extra = parser.parse_known_args(argv)
    if taken := {"--overlap-rollouts", "--save", "--train-iters"} & {word.split("=")[0] for word in extra}:
        parser.error(f"the benchmark sets {min(taken)} itself")

    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += [f"--nproc-per-node={args.nproc_per_node}", "-m", "--", "megatron_opdv", *extra]
    command += ["--hf-model", args.hf_model, "--data-path", args.data_path]
    # With overlap the first step draws twice and the last not at all, so neither is timed.
    command += ["--train-iters", str(args.steps + 2), "--rollout-url", *args.rollout_url]
    results = {"on-policy": _medians(command), "overlap": _medians([*command, "--overlap-rollouts"])}

    print(f"Medians of {args.steps} steps. rollout: the time that the trainer waits for responses.")
    print(f"{'':10}" + "".join(f"{title:>11}" for title in [*_COLUMNS, "speed-up"]))
    for name, seconds in results.items():
        ratio = results["on-policy"][0] / seconds[0]
        print(f"{name:10}" + "".join(f"{figure:11.2f}" for figure in [*seconds, ratio]))


def _medians(command: list[str]) -> list[float]:
    with tempfile.TemporaryDirectory(prefix="bench-", dir=".") as folder:
        done = subprocess.run([*command, "--save", folder], capture_output=True, text=True)
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if line.startswith("error: ")]
            raise RunError(errors[0].removeprefix("error: ") if errors else done.stderr[-4000:])
        steps = read_records(Path(folder, "metrics.jsonl"))[1:-1]
    return [statistics.median(step[key] for step in steps) for key in _COLUMNS.values()]
