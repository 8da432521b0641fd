"""`opdv bench save`: how long a save holds training up, with and without --async-save."""

import argparse
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import median

from megatron_opdv.bench.meters import seconds
from megatron_opdv.bench.step import QUESTION, trainer_for
from megatron_opdv.bench.tables import table_head, table_row
from megatron_opdv.config.flags import positive_int
from megatron_opdv.models.trainable import count_elements
from megatron_opdv.verify.cases import Case, random_responses, write_case
from megatron_opdv.verify.random_models import Size, write_random_model

_SIZE = Size(vocab=8192, hidden=768, ffn=3072, layers=8, heads=12, kv_heads=4, head_dim=64)


def main(argv: Sequence[str]) -> None:
    """Time both kinds of save of a random model, on the disk of --folder, and print a row for each."""
    parser = argparse.ArgumentParser(prog="opdv bench save", description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(), help="on the disk to measure (default: here)")
    parser.add_argument("--repeats", type=positive_int, default=3, help="saves of each kind (default: 3)")
    args = parser.parse_args(argv)
    if not args.folder.is_dir():
        parser.error(f"--folder {args.folder} is no folder")

    with tempfile.TemporaryDirectory(prefix=".bench-", dir=args.folder) as scratch:
        folder = Path(scratch)
        model = write_random_model(folder / "model", "qwen3_vl", size=_SIZE)
        rows = [(QUESTION, [(64, 64)], [(32, 32)])]  # the text, the image's size and the crop's size
        # Each step has eight responses of 64 tokens to row 0.
        steps = [{0: random_responses([64] * 8, seed=step)} for step in range(args.repeats + 1)]
        case = write_case(folder / "data", model, rows, steps)
        print(table_head("save", "GB", "holds training, s", "the next step, s", "then still to write, s"))
        plain_seconds = _measure(case, folder / "plain")
        background_seconds = _measure(case, folder / "background", "--async-save")
    ratio = background_seconds / plain_seconds
    print(f"A background save holds training for {ratio:.2f} of a plain one's time.")


def _measure(case: Case, run: Path, *flags: str) -> float:
    """Train on `case` with a save before each step but the first, and print a row of median times.

    The run's folder is `run`, and `flags` go to the trainer. Return the median seconds for which a save
    blocks training.
    """
    save_seconds = []
    step_seconds = []
    wait_seconds = []
    with trainer_for(case, run, "--keep-checkpoints=1", *flags) as trainer:
        device = trainer.world.device
        trainer.step(1)
        for step in range(1, len(case.steps)):
            save_seconds.append(seconds(partial(trainer.save, step), device))
            step_seconds.append(seconds(partial(trainer.step, step + 1), device))
            wait_seconds.append(seconds(trainer.checkpointer.wait, device))
        checkpoint_bytes = trainer.plan.workload.state_bytes * count_elements(
            trainer.plan.trainable.tensors()
        )
    figures = [checkpoint_bytes / 1e9, median(save_seconds), median(step_seconds), median(wait_seconds)]
    print(table_row(run.name, *(f"{figure:.2f}" for figure in figures)), flush=True)
    return median(save_seconds)
