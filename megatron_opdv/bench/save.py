"""`opdv bench save`: how long a save holds training up, with and without --async-save."""

import argparse
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import median

from megatron_opdv.bench.meters import seconds
from megatron_opdv.bench.step import QUESTION, trainer_for
from megatron_opdv.config.flags import positive_int
from megatron_opdv.models.trainable import count
from megatron_opdv.verify.cases import Case, random_responses, write_case
from megatron_opdv.verify.random_models import Size, write_random_model

_SIZE = Size(vocab=8192, hidden=768, ffn=3072, layers=8, heads=12, kv_heads=4, head_dim=64)


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="opdv bench save", description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(), help="on the disk to measure (default: here)")
    parser.add_argument("--repeats", type=positive_int, default=3, help="saves of each kind (default: 3)")
    args = parser.parse_args(argv)
    if not args.folder.is_dir():
        parser.error(f"--folder {args.folder} is no folder")
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=args.folder) as scratch:
        folder = Path(scratch)
        model = write_random_model(folder / "model", "qwen3_vl", size=_SIZE)
        steps = [{0: random_responses([64] * 8, step)} for step in range(args.repeats + 1)]
        case = write_case(folder / "data", model, [(QUESTION, [(64, 64)], [(32, 32)])], steps)
        print(
            "| save | GB | holds training, s | the next step, s | then still to write, s |\n"
            + "| --- " * 5
            + "|"
        )
        held = [_measure(case, folder / "plain"), _measure(case, folder / "background", "--async-save")]
    print(f"A background save holds training for {held[1] / held[0]:.2f} of a plain one's time.")


def _measure(case: Case, run: Path, *flags: str) -> float:
    with trainer_for(case, run, "--keep-checkpoints=1", *flags) as trainer:
        trainer.step(1)
        timed = []
        for step in range(1, len(case.steps)):
            calls = partial(trainer.save, step), partial(trainer.step, step + 1), trainer.checkpointer.wait
            timed.append([seconds(call, trainer.world.device) for call in calls])
        size = trainer.plan.workload.state_bytes * count(trainer.plan.trainable.tensors())
    medians = [median(each) for each in zip(*timed, strict=True)]
    print("|", run.name, *(f"| {each:.2f}" for each in (size / 1e9, *medians)), "|", flush=True)
    return medians[0]
