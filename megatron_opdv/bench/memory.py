"""`opdv bench memory`: how a step's peak memory grows with the prompt and with the number of responses."""

import argparse
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from megatron_opdv.bench.meters import peak_bytes
from megatron_opdv.bench.step import RESPONSE_LENGTH, RESPONSES, SHAPES, trainer_for
from megatron_opdv.verify.cases import random_responses, write_case
from megatron_opdv.verify.random_models import Size, write_random_model

_SIZE = Size(heads=2, kv_heads=1, vision_layers=2, vision_heads=1, deepstack=(0,), max_pixels=2**20)
_IMAGE, _CROP = (296, 240), (184, 88)  # three such images make a prompt of the paper's length
_TIMES = 1, 5, 10


def main(argv: Sequence[str]) -> None:
    families = [family for family in SHAPES if family != "smolvlm"]
    parser = argparse.ArgumentParser(prog="opdv bench memory", description=__doc__)
    parser.add_argument("--family", choices=families, nargs="+", default=families)
    print_table(parser.parse_args(argv).family)


def print_table(families: list[str]) -> None:
    sizes = [(1, 1), *((times, 1) for times in _TIMES[1:]), *((1, times) for times in _TIMES[1:])]
    rows = [("<image>" * 3 * times + "?", [_IMAGE] * 3 * times, [_CROP] * 3 * times) for times, _ in sizes]
    steps = [
        {row: random_responses([RESPONSE_LENGTH] * RESPONSES * times, 0)}
        for row, (_, times) in enumerate(sizes)
    ]
    print("| family | prompt tokens | responses | peak MB | against the first |\n" + "| --- " * 5 + "|")
    for family in families:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            case = write_case(
                folder / "data", write_random_model(folder / "model", family, size=_SIZE), rows, steps
            )
            with trainer_for(case, folder / "run", "--max-prompt-length", "99999") as trainer:
                peaks = []
                for row, (_, times) in enumerate(sizes):
                    peaks.append(peak_bytes(partial(trainer.step, row + 1), trainer.world.device) / 2**20)
                    cells = (
                        family,
                        trainer.plan.data.schedule.checked.lengths[row],
                        RESPONSES * times,
                        round(peaks[-1]),
                    )
                    print("|", *(f"{cell} |" for cell in cells), f"{peaks[-1] / peaks[0]:.1f}x |", flush=True)
