"""A step of a random model as wide as Qwen3-VL-4B, at the paper's shape. On a CPU, a small rehearsal."""

import gc
import random
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

import torch

from megatron_opdv.bench import rollout
from megatron_opdv.bench.meters import seconds
from megatron_opdv.bench.step import QUESTION, RESPONSE_LENGTH, RESPONSES, trainer_for
from megatron_opdv.distributed.device import prepare
from megatron_opdv.doctor.findings import FAILED, NOTE, OK, Finding
from megatron_opdv.storage import read_records
from megatron_opdv.training.planning import footprint
from megatron_opdv.verify.cases import Case, random_responses, write_case
from megatron_opdv.verify.plain import PlainTrainer
from megatron_opdv.verify.random_models import Size, write_random_model

_QWEN3_VL_4B = Size(
    vocab=151936, hidden=2560, ffn=9728, layers=36, heads=32, kv_heads=8, head_dim=128, patch=16,
    vision_hidden=1024, vision_ffn=4096, vision_layers=24, vision_heads=16, max_pixels=2**22,
)  # fmt: skip
_WARM_UP, _TIMED = 3, 2  # steps; the first ones compile, and make cuDNN's plans
_GOALS = {"mfu": 0.4, "speedup": 6.0, "sampler's floors": 3.0}
# Of about the paper's 3,366 tokens on average, and no two alike.
_IMAGES = [(2144 - 64 * index, 1600 + 32 * (index % 3) + 32 * index) for index in range(-4, 4)]
_GIB = 2**30


def step() -> Iterator[Finding]:
    device = prepare()
    on_gpu = device.type == "cuda"
    size = _deepest(torch.cuda.mem_get_info(device)[0]) if on_gpu else Size()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with device:  # a CPU would take a minute to draw the weights
            model = write_random_model(folder / "model", "qwen3_vl", True, size=size, dtype=torch.bfloat16)
        case = _case(folder / "data", model, on_gpu)
        _release(device)
        steps, estimate = _ours(case, folder / "run")
        mean = {key: fmean(each[key] or 0 for each in steps) for key in steps[0] if key != "accuracy"}
        name = f"step at width {size.hidden}, {size.layers} + {size.vision_layers} layers"
        yield _speed_row(name, mean, len(case.steps[-1]))
        if on_gpu:
            peak = steps[-1]["memory_peak_mb"] * 2**20
            detail = f"{peak / _GIB:.1f} GiB, against an estimate of {estimate / _GIB:.1f}"
            yield Finding("its peak memory", OK if peak < 1.05 * estimate else FAILED, detail)
        _release(device)
        plain = PlainTrainer(model, case.data, train_encoder=True, dtype=torch.bfloat16, device=device.type)
        plain.step(case.steps[0])
        theirs = seconds(partial(plain.step, case.steps[-1]), device)
    ratio = theirs / mean["time/step"]
    detail = (
        f"{theirs:.2f} s in bf16: ours is {ratio:.1f}× as fast (the goal on a GPU is {_GOALS['speedup']:g}×)"
    )
    yield Finding("the same step in transformers", OK if ratio >= _GOALS["speedup"] else NOTE, detail)


def sampler() -> Iterator[Finding]:
    """On a GPU, 128 responses; with all 36 layers where that leaves room for the baseline too."""
    device = prepare()
    size = Size()
    images = [(64, 64), (48, 64)]
    length = 12
    if device.type == "cuda":
        size = _QWEN3_VL_4B
        if torch.cuda.mem_get_info(device)[0] < 40 * _GIB:
            size = replace(size, layers=12, vision_layers=3, deepstack=(0, 1, 2))
        images = 2 * _IMAGES
        length = RESPONSE_LENGTH
    with tempfile.TemporaryDirectory() as scratch:
        with device:
            model = write_random_model(Path(scratch), "qwen3_vl", True, size=size, dtype=torch.bfloat16)
        speed = rollout.measure_speed(model, images, length)
    goal = _GOALS["sampler's floors"]
    is_fast = speed.token_seconds <= goal * speed.floor_seconds
    detail = f"{size.layers} layers: {rollout.describe(speed)}; the goal on a GPU is {goal:g}× the floor"
    yield Finding("embedded sampler against its floor and transformers", OK if is_fast else NOTE, detail)


def _deepest(free: int) -> Size:
    """The most layers whose weights and state, at 24 bytes a parameter, fit in 60% of the free memory."""
    layers = min(36, max(5, int((0.6 * free / 24 - 0.52e9) / 0.11e9)))
    vision = layers * 2 // 3
    return replace(_QWEN3_VL_4B, layers=layers, vision_layers=vision, deepstack=(0, vision // 2, vision - 1))


def _case(folder: Path, model: Path, on_gpu: bool) -> Case:
    """Eight prompts, a GPU's share of the paper's step. No two steps have rows of the same lengths."""
    images = _IMAGES if on_gpu else [(64, 64), (48, 64)]
    crop = (544, 480) if on_gpu else (32, 32)
    draw, typical = random.Random(0), RESPONSE_LENGTH if on_gpu else 12

    def responses() -> list[list[int]]:
        lengths = [draw.randint(typical - 8, typical + 8) for _ in range(RESPONSES)]
        return random_responses(lengths, draw.getrandbits(31))

    counts = [1] * (_WARM_UP - 1) + [len(images)] * (1 + _TIMED)
    steps = [{row: responses() for row in range(count)} for count in counts]
    return write_case(folder, model, [(QUESTION, [image], [crop]) for image in images], steps)


def _ours(case: Case, run: Path) -> tuple[list[dict[str, float]], float]:
    """The timed steps' metrics, and the estimate of their peak."""
    sizes = f"--max-response-length={RESPONSE_LENGTH + 8}", f"--global-batch-size={len(case.steps[-1])}"
    flags = "--bf16", "--vision-encoder=trained", "--recompute-as-needed", "--num-workers=8", *sizes
    with trainer_for(case, run, *flags) as trainer:
        for number in range(1, len(case.steps) + 1):
            trainer.step(number)
        assert trainer.recompute
        estimate = footprint.estimate(trainer.plan, 0) | {"activations": trainer.recompute.most}
    return read_records(run / "metrics.jsonl")[_WARM_UP:], footprint.peak(estimate)


def _speed_row(name: str, mean: dict[str, float], prompts: int) -> Finding:
    parts = ", ".join(
        f"{each} {mean[f'time/{each}']:.2f}" for each in ("vision", "teacher", "student", "optimizer")
    )
    mfu = f"{mean['mfu/trainer']:.1%}" if mean["mfu/trainer"] else "unknown, as the device's peak is"
    detail = (
        f"{prompts} prompts, {mean['tokens/student']:,.0f} student tokens: {mean['time/step']:.2f} s "
        f"({parts}), {mean['tokens_per_second']:,.0f} tokens/s; the trainer's MFU is {mfu} "
        f"(the goal is {_GOALS['mfu']:.0%})"
    )
    if mean["skipped"]:
        return Finding(name, FAILED, "its gradient is not finite")
    return Finding(name, OK if mean["mfu/trainer"] >= _GOALS["mfu"] else NOTE, detail)


def _release(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
