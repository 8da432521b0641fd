"""The speed of a random model as wide as Qwen3-VL-4B, at the paper's shape. On a CPU, a small rehearsal.

"The paper's shape" is that of OPD-V's paper: prompts of about 3,366 tokens, each with eight responses of
about 141. The "embedded sampler" is the in-process generation engine. Its "floor" is a lower bound on the
time of one decoding pass: the bytes of weights and caches that it reads, over the memory bandwidth. A
`Case` is a model, data rows and fixed responses on disk, which both trainers can replay.
"""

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

type Metrics = dict[str, float]  # a line of metrics.jsonl

_QWEN3_VL_4B = Size(
    vocab=151936,
    hidden=2560,
    ffn=9728,
    layers=36,
    heads=32,
    kv_heads=8,
    head_dim=128,
    patch=16,
    vision_hidden=1024,
    vision_ffn=4096,
    vision_layers=24,
    vision_heads=16,
    max_pixels=2**22,
)
_WARM_UP_STEPS = 3  # they compile, and make cuDNN's plans
_TIMED_STEPS = 2

_MFU_GOAL = 0.4
_SPEEDUP_GOAL = 6.0  # over transformers
_SAMPLER_GOAL = 3.0  # a decoding pass's time over its floor, the time to read its weights and caches

# Eight (width, height) in pixels, no two alike. Their prompts average about the paper's 3,366 tokens.
_GPU_IMAGES = [(2144 - 64 * index, 1600 + 32 * (index % 3) + 32 * index) for index in range(-4, 4)]
_CPU_IMAGES = [(64, 64), (48, 64)]
_CPU_RESPONSE_LENGTH = 12
_LENGTH_SPREAD = 8  # tokens by which a response may be longer or shorter than the typical one
_GIB = 2**30


def step() -> Iterator[Finding]:
    """Measure a training step's speed and, on a GPU, its memory. Then time the same step in transformers.

    The step fails if its gradient is not finite, or its peak memory is 5% or more above the planner's
    estimate. A missed goal for speed is only a NOTE.
    """
    device = prepare()
    on_gpu = device.type == "cuda"
    size = _deepest_that_fits(_free_bytes(device)) if on_gpu else Size()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = _write_model(folder / "model", size, device)
        case = _write_case(folder / "data", model, on_gpu)

        _release_memory(device)
        timed_steps, estimate = _train(case, folder / "run")
        mean = _mean_metrics(timed_steps)
        name = f"step at width {size.hidden}, {size.layers} + {size.vision_layers} layers"
        yield _speed_finding(name, mean, prompts=len(case.steps[-1]))
        if on_gpu:
            peak = timed_steps[-1]["memory_peak_mb"] * 2**20
            detail = f"{peak / _GIB:.1f} GiB, against an estimate of {estimate / _GIB:.1f}"
            yield Finding("its peak memory", OK if peak < 1.05 * estimate else FAILED, detail)

        _release_memory(device)
        plain = PlainTrainer(model, case.data, train_encoder=True, dtype=torch.bfloat16, device=device.type)
        plain.step(case.steps[0])  # to warm up
        plain_seconds = seconds(partial(plain.step, case.steps[-1]), device)

    speedup = plain_seconds / mean["time/step"]
    goal = f"the goal on a GPU is {_SPEEDUP_GOAL:g}×"
    detail = f"{plain_seconds:.2f} s in bf16: ours is {speedup:.1f}× as fast ({goal})"
    yield Finding("the same step in transformers", OK if speedup >= _SPEEDUP_GOAL else NOTE, detail)


def sampler() -> Iterator[Finding]:
    """Time the embedded sampler, and compare it with transformers' `generate` and with its floor.

    A GPU decodes 16 prompts with 8 responses each. With under 40 GiB free the model gets 12 of its 36
    layers, to leave memory for transformers' run. A missed goal is a NOTE, not a failure.
    """
    device = prepare()
    size = Size()
    images = _CPU_IMAGES
    length = _CPU_RESPONSE_LENGTH
    if device.type == "cuda":
        size = _QWEN3_VL_4B
        if _free_bytes(device) < 40 * _GIB:
            size = replace(size, layers=12, vision_layers=3, deepstack=(0, 1, 2))
        # The list of eight sizes, twice: 16 prompts, as many as `opdv bench rollout` has by default.
        images = 2 * _GPU_IMAGES
        length = RESPONSE_LENGTH
    with tempfile.TemporaryDirectory() as scratch:
        model = _write_model(Path(scratch), size, device)
        speed = rollout.measure_speed(model, images, length)

    is_fast = speed.token_seconds <= _SAMPLER_GOAL * speed.floor_seconds
    goal = f"the goal on a GPU is {_SAMPLER_GOAL:g}× the floor"
    detail = f"{size.layers} layers: {rollout.describe(speed)}; {goal}"
    yield Finding("embedded sampler against its floor and transformers", OK if is_fast else NOTE, detail)


def _free_bytes(gpu: torch.device) -> int:
    free, _ = torch.cuda.mem_get_info(gpu)
    return free


def _deepest_that_fits(free_bytes: int) -> Size:
    """Qwen3-VL-4B with the most layers whose weights and state fit in 60% of the free memory."""
    bytes_per_parameter = 24  # the weight, its gradient, the optimizer's state and the teacher
    parameters_outside_layers = 0.52e9
    parameters_per_layer = 0.11e9  # with its share of the encoder's layers
    max_parameters = 0.6 * free_bytes / bytes_per_parameter
    layers = int((max_parameters - parameters_outside_layers) / parameters_per_layer)
    # Five layers give three encoder layers, the fewest in which the three DeepStack indices differ.
    layers = min(_QWEN3_VL_4B.layers, max(5, layers))
    vision_layers = layers * 2 // 3
    deepstack = (0, vision_layers // 2, vision_layers - 1)  # the encoder layers that also feed the decoder
    return replace(_QWEN3_VL_4B, layers=layers, vision_layers=vision_layers, deepstack=deepstack)


def _write_model(folder: Path, size: Size, device: torch.device) -> Path:
    """Write a random Qwen3-VL in bf16, and return its folder."""
    with device:  # a CPU would take a minute to draw the weights
        return write_random_model(folder, "qwen3_vl", tied=True, size=size, dtype=torch.bfloat16)


def _write_case(folder: Path, model: Path, on_gpu: bool) -> Case:
    """Write the rows, and each step's responses. No two steps have responses of the same lengths.

    On a GPU a step has eight prompts, which is one GPU's share of the paper's step.
    """
    images = _GPU_IMAGES if on_gpu else _CPU_IMAGES
    crop = (544, 480) if on_gpu else (32, 32)
    typical_length = RESPONSE_LENGTH if on_gpu else _CPU_RESPONSE_LENGTH
    shortest = typical_length - _LENGTH_SPREAD
    longest = typical_length + _LENGTH_SPREAD
    rng = random.Random(0)

    def draw_responses() -> list[list[int]]:
        lengths = [rng.randint(shortest, longest) for _ in range(RESPONSES)]
        return random_responses(lengths, rng.getrandbits(31))

    steps = []
    for number in range(1, _WARM_UP_STEPS + _TIMED_STEPS + 1):
        prompts = 1 if number < _WARM_UP_STEPS else len(images)  # only the last warm-up step is whole
        steps.append({row: draw_responses() for row in range(prompts)})
    return write_case(folder, model, [(QUESTION, [image], [crop]) for image in images], steps)


def _train(case: Case, run: Path) -> tuple[list[Metrics], float]:
    """Train on `case` in the folder `run`. Return the timed steps' metrics, and the estimated peak bytes."""
    flags = [
        "--bf16",
        "--vision-encoder=trained",
        "--recompute-as-needed",
        "--num-workers=8",
        f"--max-response-length={RESPONSE_LENGTH + _LENGTH_SPREAD}",
        f"--global-batch-size={len(case.steps[-1])}",
    ]
    with trainer_for(case, run, *flags) as trainer:
        for number in range(1, len(case.steps) + 1):
            trainer.step(number)
        # The planner's estimate, with the activations that --recompute-as-needed planned for.
        assert trainer.recompute
        estimate = footprint.estimate(trainer.plan.workload, stage=0) | {
            "activations": trainer.recompute.peak_bytes
        }
    return read_records(run / "metrics.jsonl")[_WARM_UP_STEPS:], footprint.peak(estimate)


def _mean_metrics(steps: list[Metrics]) -> Metrics:
    """Each metric's mean over `steps`, but for accuracy. A value that is null counts as 0."""
    mean = {}
    for name in steps[0]:
        if name != "accuracy":
            mean[name] = fmean(metrics[name] or 0 for metrics in steps)
    return mean


def _speed_finding(name: str, mean: Metrics, prompts: int) -> Finding:
    """Describe a step's time, by phase, and judge its model FLOPs utilisation (MFU)."""
    if mean["skipped"]:
        return Finding(name, FAILED, "its gradient is not finite")
    phases = []
    for phase in ("vision", "teacher", "student", "optimizer"):
        phases.append(f"{phase} {mean[f'time/{phase}']:.2f}")
    mfu = mean["mfu/trainer"]
    mfu_text = f"{mfu:.1%}" if mfu else "unknown, as the device's peak is"
    detail = (
        f"{prompts} prompts, {mean['tokens/student']:,.0f} student tokens: {mean['time/step']:.2f} s "
        f"({', '.join(phases)}), {mean['tokens_per_second']:,.0f} tokens/s; the trainer's MFU is {mfu_text} "
        f"(the goal is {_MFU_GOAL:.0%})"
    )
    return Finding(name, OK if mfu >= _MFU_GOAL else NOTE, detail)


def _release_memory(device: torch.device) -> None:
    """Free what the last model left, and start a new measurement of the GPU's peak."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
