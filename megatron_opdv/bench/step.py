"""`opdv bench step`: a whole training step at the paper's shape, beside the plain implementation."""

import argparse
import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from megatron_opdv.bench.meters import seconds
from megatron_opdv.config.flags import positive_int
from megatron_opdv.config.parser import parse_settings
from megatron_opdv.models.families.registry import family_class, family_names
from megatron_opdv.storage import read_records
from megatron_opdv.training.loop import Trainer
from megatron_opdv.training.meter import PHASES
from megatron_opdv.training.planning.plan import plan_run
from megatron_opdv.verify.cases import Case, random_responses, write_case
from megatron_opdv.verify.plain import PlainTrainer
from megatron_opdv.verify.random_models import write_random_model

# In OPD-V's paper: the responses to one prompt, and the tokens of each.
RESPONSES = 8
RESPONSE_LENGTH = 141
QUESTION = "<image>What is it?"


def main(argv: Sequence[str]) -> None:
    """Time a step on a random model of each chosen family, and print the results."""
    parser = argparse.ArgumentParser(prog="opdv bench step", description=__doc__)
    parser.add_argument("--family", choices=family_names(), nargs="+", default=family_names())
    parser.add_argument("--vision-encoder", choices=["shared", "trained"], default="shared")
    parser.add_argument("--repeats", type=positive_int, default=1, help="timed steps, after a warm-up")
    parser.add_argument("--profile", action="store_true", help="also list the slowest operations of our step")
    parser.add_argument("--json", action="store_true", help="print one JSON line for each family")
    args = parser.parse_args(argv)
    # Both sides must use the same matrix products: no oneDNN in our layers or loss, and no TF32.
    os.environ.update(OPDV_ONEDNN="0", NVIDIA_TF32_OVERRIDE="0")
    for family in args.family:
        result = measure(family, args.vision_encoder, args.repeats, args.profile)
        print(json.dumps(result) if args.json else _describe(result), flush=True)


@contextmanager
def trainer_for(case: Case, run: Path, *flags: str) -> Iterator[Trainer]:
    """Give a trainer that is ready to step through `case`, with its run folder at `run` and further flags.

    A case is a model, data rows and fixed responses on disk. The trainer is closed when the block ends.
    """
    settings = parse_settings([*case.flags(run), *flags])
    with ExitStack() as stack:
        yield Trainer(*plan_run(settings, stack), stack)


def measure(family: str, encoder: str, repeats: int, profile: bool) -> dict[str, Any]:
    """Time our step and the plain implementation's, in turns on the same responses.

    The plain implementation is `PlainTrainer`: the same method in transformers alone. The "trust fraction"
    is the share of response tokens that have a non-zero loss weight.

    Args:
        family: The name of a registered family.
        encoder: The value of the trainer's --vision-encoder.
        repeats: The number of timed steps.
        profile: Whether to print the slowest operations of one more step of ours.

    Returns:
        The median seconds of both sides and their ratio; and from the last timed step, the tokens of the
        prompts, the trust fraction and each phase's share of our time.
    """
    flags = ["--vision-encoder", encoder, "--lr-warmup-iters", "0", "--max-prompt-length", "9999"]
    teacher_max_pixels = family_class(family).bench_shape.teacher_max_pixels
    if teacher_max_pixels:
        flags += ["--teacher-max-pixels", str(teacher_max_pixels)]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        case = _write_case(folder, family, repeats)
        with trainer_for(case, folder / "run", *flags) as trainer:
            device = trainer.world.device
            plain = PlainTrainer(
                case.model,
                case.data,
                train_encoder=encoder == "trained",
                device=device.type,
                teacher_image_options=trainer.plan.data.teacher_prompts.processor_kwargs,
                lr=trainer.settings.lr,
            )
            plain_times = []
            our_times = []
            for step, responses in enumerate(case.steps[:-1], start=1):
                plain_times.append(seconds(partial(plain.step, responses), device))
                our_times.append(seconds(partial(trainer.step, step), device))
            if profile:
                _print_profile(trainer, step=len(case.steps))
        metrics = read_records(folder / "run/metrics.jsonl")[repeats]

    our_seconds = median(our_times[1:])  # without the warm-up
    plain_seconds = median(plain_times[1:])
    response_tokens = RESPONSES * (RESPONSE_LENGTH - 1)  # a response's last token is no input
    return {
        "family": family,
        "device": _describe_device(device),
        "ours_s": our_seconds,
        "plain_s": plain_seconds,
        "speedup": plain_seconds / our_seconds,
        "student_prompt": metrics["tokens/student"] - response_tokens,
        # The metric counts the tokens of both teachers, the positive and the negative.
        "teacher_prompt": metrics["tokens/teacher"] // 2 - response_tokens,
        "trust_fraction": metrics["trust_fraction"],
        "shares": {phase: metrics[f"time/{phase}"] / metrics["time/step"] for phase in PHASES},
    }


def _write_case(folder: Path, family: str, repeats: int) -> Case:
    """Write a family's random model, and a case of a warm-up, `repeats` timed steps and a step to profile."""
    shape = family_class(family).bench_shape
    model = write_random_model(folder / "model", family, tied=True, size=shape.size)
    rows = [(QUESTION, [shape.image], [shape.crop]), (QUESTION, [shape.crop], [shape.crop])]
    # The warm-up has the second row, whose image is small, and one response.
    steps = [{1: random_responses([RESPONSE_LENGTH], seed=0)}]
    for seed in range(1, repeats + 2):
        steps.append({0: random_responses([RESPONSE_LENGTH] * RESPONSES, seed)})
    return write_case(folder / "data", model, rows, steps)


def _print_profile(trainer: Trainer, step: int) -> None:
    """Train one step under the profiler, and print its slowest operations."""
    with torch.profiler.profile() as profiler:
        trainer.step(step)
    order = "self_cpu_time_total" if trainer.world.device.type == "cpu" else "self_device_time_total"
    print(profiler.key_averages().table(sort_by=order, row_limit=16, max_name_column_width=48))


def _describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name()
    return f"cpu, {torch.get_num_threads()} threads"


def _describe(result: dict[str, Any]) -> str:
    """Put the result of `measure` into two lines. Phases that would read 0% are left out."""
    shares = ", ".join(f"{phase} {share:.0%}" for phase, share in result["shares"].items() if share >= 0.005)
    return (
        f"{result['family']}: {result['speedup']:.2f}x the plain implementation "
        f"({result['ours_s']:.2f} s against {result['plain_s']:.2f} s; float32, {result['device']})\n"
        f"  prompts of {result['student_prompt']} and {result['teacher_prompt']} tokens, "
        f"{RESPONSES} responses of {RESPONSE_LENGTH}, "
        f"{result['trust_fraction']:.0%} trusted; our time: {shares}"
    )
