"""`opdv bench memory`: a step's peak memory as prompt and responses grow, and under context parallelism."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

from megatron_opdv.bench.meters import peak_bytes
from megatron_opdv.bench.step import RESPONSE_LENGTH, RESPONSES, SHAPES
from megatron_opdv.errors import RunError
from megatron_opdv.training.loop import Trainer
from megatron_opdv.training.planning.arguments import parse_settings
from megatron_opdv.training.planning.plan import plan_run
from megatron_opdv.verify.cases import random_responses, write_case
from megatron_opdv.verify.random_models import Size, write_random_model

_SIZE = Size(heads=4, kv_heads=2, vision_layers=2, deepstack=(0,), max_pixels=2**20)
_IMAGE, _CROP = (296, 240), (184, 88)  # three such images make a prompt of the paper's length
_TIMES = (1, 1), (5, 1), (10, 1), (1, 5), (1, 10)  # the paper's prompt, and its responses
_LONGEST = 10, 1


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="opdv bench memory", description=__doc__)
    families = [family for family in SHAPES if family != "smolvlm"]
    parser.add_argument("--family", choices=families, nargs="+", default=["qwen3_vl", "qwen3_5"])
    chosen = parser.parse_args(argv).family
    print("| family | prompt tokens | responses | context ranks | peak MB | ratio |\n" + "| --- " * 6 + "|")
    for family in chosen:
        with tempfile.TemporaryDirectory() as scratch:
            for cells in _rows(Path(scratch), family):
                print("|", *(f"{cell} |" for cell in (family, *cells)), flush=True)


def _rows(folder: Path, family: str) -> Iterator[tuple[object, ...]]:
    model, found = write_random_model(folder / "model", family, size=_SIZE), {}
    for times, (tokens, peak) in zip(_TIMES, peaks(_flags(folder / "alone", model, _TIMES)), strict=True):
        found[times] = tokens, peak
        yield tokens, RESPONSES * times[1], 1, round(peak), f"{peak / found[_TIMES[0]][1]:.1f}x the first"
    tokens, alone = found[_LONGEST]
    if torch.cuda.device_count() == 1:
        yield tokens, RESPONSES, 2, "", "not run: there is one GPU"
        return
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    flags = *_flags(folder / "cut", model, [_LONGEST]), "--context-parallel-size=2"
    command = [sys.executable, *launcher, "-m", "--", __name__, str(folder / "peaks.json"), *flags]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise RunError(f"the two context ranks failed:\n{done.stderr[-3000:]}")
    ((_, peak),) = json.loads((folder / "peaks.json").read_bytes())
    yield tokens, RESPONSES, 2, round(peak), f"{peak / alone:.2f}x one rank's"


def _flags(folder: Path, model: Path, sizes: Sequence[tuple[int, int]]) -> list[str]:
    rows = [("<image>" * 3 * times + "?", [_IMAGE] * 3 * times, [_CROP] * 3 * times) for times, _ in sizes]
    steps = [
        {row: random_responses([RESPONSE_LENGTH] * RESPONSES * times, 0)}
        for row, (_, times) in enumerate(sizes)
    ]
    return [
        *write_case(folder / "data", model, rows, steps).flags(folder / "run"),
        "--max-prompt-length=99999",
    ]


def peaks(flags: Sequence[str]) -> Iterator[tuple[int, float]]:
    """For each step, which has one row: its prompt's tokens, and the fullest rank's MB."""
    with ExitStack() as stack:
        trainer = Trainer(*plan_run(parse_settings(flags), stack), stack)
        for row, tokens in sorted(trainer.plan.data.schedule.checked.lengths.items()):
            own = peak_bytes(partial(trainer.step, row + 1), trainer.world.device)
            yield tokens, max(trainer.world.all_gather(own)) / 2**20


if __name__ == "__main__":  # each context rank
    measured = list(peaks(sys.argv[2:]))
    if torch.distributed.get_rank() == 0:
        Path(sys.argv[1]).write_text(json.dumps(measured))
    torch.distributed.destroy_process_group()
