"""`opdv bench step`: a whole training step at the paper's shape, beside the plain implementation."""

import argparse
import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from megatron_opdv.bench.meters import seconds
from megatron_opdv.config.flags import positive_int
from megatron_opdv.storage import read_records
from megatron_opdv.training.loop import Trainer
from megatron_opdv.training.meter import PHASES
from megatron_opdv.training.planning.arguments import parse_settings
from megatron_opdv.training.planning.plan import plan_run
from megatron_opdv.verify.cases import Case, random_responses, write_case
from megatron_opdv.verify.plain import PlainTrainer
from megatron_opdv.verify.random_models import Size, write_random_model

RESPONSES, RESPONSE_LENGTH = 8, 141
QUESTION = "<image>What is it?"

# A tenth of a 4B model's width. Head, layers and encoder keep their shares of its parameters and of its work.
_QWEN3_VL = Size(
    vocab=2560, hidden=256, ffn=976, layers=6, heads=6, kv_heads=2, head_dim=64,
    vision_hidden=64, vision_ffn=256, vision_layers=2, vision_heads=1, deepstack=(0,), max_pixels=2**20,
)  # fmt: skip
_QWEN3_5 = replace(
    _QWEN3_VL,
    vocab=6144,
    ffn=920,
    layers=8,
    heads=4,
    kv_heads=1,
    head_dim=96,
    recurrent_key_heads=3,
    recurrent_head_dim=64,
)
_SMOLVLM = replace(
    _QWEN3_VL,
    heads=4,
    kv_heads=1,
    head_dim=96,
    vision_hidden=96,
    vision_ffn=384,
    vision_layers=6,
    vision_heads=2,
    tile=128,
    max_pixels=512**2,
)
# With the true numbers of experts, and their true width beside the model's.
_QWEN3_VL_MOE = replace(_QWEN3_VL, experts=128, chosen_experts=8, expert_ffn=96, dense_layers=())
_QWEN3_5_MOE = replace(_QWEN3_5, experts=256, chosen_experts=8, expert_ffn=64, shared_ffn=64, layers=4)
# Each family's model, and the image and crop that make prompts of about 3,366 and 289 tokens.
SHAPES = {
    "smolvlm": (_SMOLVLM, (512, 384), (128, 128)),
    "qwen3_vl": (_QWEN3_VL, (592, 360), (184, 88)),
    "qwen3_5": (_QWEN3_5, (632, 336), (136, 112)),
    "qwen3_vl_moe": (_QWEN3_VL_MOE, (592, 360), (184, 88)),
    "qwen3_5_moe": (_QWEN3_5_MOE, (632, 336), (136, 112)),
}


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="opdv bench step", description=__doc__)
    parser.add_argument("--family", choices=SHAPES, nargs="+", default=list(SHAPES))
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
    with ExitStack() as stack:
        yield Trainer(*plan_run(parse_settings([*case.flags(run), *flags]), stack), stack)


def measure(family: str, encoder: str, repeats: int, profile: bool) -> dict[str, Any]:
    size, image, crop = SHAPES[family]
    # The first step warms both sides up, on the small crop and one response.
    steps = [{1: random_responses([RESPONSE_LENGTH], 0)}]
    steps += [{0: random_responses([RESPONSE_LENGTH] * RESPONSES, seed)} for seed in range(1, repeats + 2)]
    tiled = family == "smolvlm"
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = write_random_model(folder / "model", family, tied=True, size=size)
        case = write_case(
            folder / "data", model, [(QUESTION, [image], [crop]), (QUESTION, [crop], [crop])], steps
        )
        flags = ["--vision-encoder", encoder, "--lr-warmup-iters", "0", "--max-prompt-length", "9999"]
        with trainer_for(
            case, folder / "run", *flags, *["--teacher-max-pixels", str(size.tile**2)] * tiled
        ) as ours:
            device, plan = ours.world.device, ours.plan
            plain = PlainTrainer(
                model,
                case.data,
                train_encoder=encoder == "trained",
                device=device.type,
                teacher_image_options=plan.data.teacher_prompts.processor_kwargs,
                lr=ours.settings.lr,
            )
            timed = []
            for step, responses in enumerate(steps[:-1], start=1):
                plain_s = seconds(partial(plain.step, responses), device)
                timed.append((seconds(partial(ours.step, step), device), plain_s))
            if profile:
                with torch.profiler.profile() as profiler:
                    ours.step(len(steps))
                order = "self_cpu_time_total" if device.type == "cpu" else "self_device_time_total"
                print(profiler.key_averages().table(sort_by=order, row_limit=16, max_name_column_width=48))
        last = read_records(folder / "run/metrics.jsonl")[repeats]
    ours_s, plain_s = (median(each) for each in zip(*timed[1:], strict=True))
    fed = RESPONSES * (RESPONSE_LENGTH - 1)
    return {
        "family": family,
        "device": torch.cuda.get_device_name()
        if device.type == "cuda"
        else f"cpu, {torch.get_num_threads()} threads",
        "ours_s": ours_s,
        "plain_s": plain_s,
        "speedup": plain_s / ours_s,
        "student_prompt": last["tokens/student"] - fed,
        "teacher_prompt": last["tokens/teacher"] // 2 - fed,
        "trust_fraction": last["trust_fraction"],
        "shares": {phase: last[f"time/{phase}"] / last["time/step"] for phase in PHASES},
    }


def _describe(result: dict[str, Any]) -> str:
    shares = ", ".join(f"{phase} {share:.0%}" for phase, share in result["shares"].items() if share >= 0.005)
    return (
        f"{result['family']}: {result['speedup']:.2f}x the plain implementation "
        f"({result['ours_s']:.2f} s against {result['plain_s']:.2f} s; float32, {result['device']})\n"
        f"  prompts of {result['student_prompt']} and {result['teacher_prompt']} tokens, "
        f"{RESPONSES} responses of {RESPONSE_LENGTH}, "
        f"{result['trust_fraction']:.0%} trusted; our time: {shares}"
    )
