"""`opdv bench rollout`: the embedded engine beside the first release's, at the paper's lengths."""

import argparse
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image

from megatron_opdv.bench.meters import peak_bytes, seconds
from megatron_opdv.bench.step import QUESTION, RESPONSE_LENGTH, RESPONSES, SHAPES
from megatron_opdv.config.flags import positive_int
from megatron_opdv.config.layout import Layout
from megatron_opdv.data.prompts import PromptBuilder
from megatron_opdv.data.types import View
from megatron_opdv.distributed.device import prepare
from megatron_opdv.models.families.registry import family_of
from megatron_opdv.models.hub import find_model
from megatron_opdv.rollout.embedded.cache import CacheSize
from megatron_opdv.rollout.embedded.engine import load_engine
from megatron_opdv.rollout.protocol import Request, Sampling
from megatron_opdv.verify.plain_sampler import PlainSampler
from megatron_opdv.verify.random_models import write_random_model


class Timing(NamedTuple):
    seconds: float
    passes: int  # of the language model, those over prompts included


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="opdv bench rollout", description=__doc__)
    parser.add_argument("--family", choices=SHAPES, nargs="+", default=list(SHAPES))
    parser.add_argument("--prompts", type=positive_int, default=16, help="default: 16")
    args = parser.parse_args(argv)
    for family in args.family:
        with tempfile.TemporaryDirectory() as scratch:
            size, image, _ = SHAPES[family]
            model = write_random_model(Path(scratch), family, tied=True, size=size)
            print(f"{family}: {describe(*compare(model, image, args.prompts))}", flush=True)
            print(f"  {_memory(model, image)}", flush=True)


def compare(
    model: Path, image: tuple[int, int], prompts: int, length: int = RESPONSE_LENGTH
) -> tuple[Timing, Timing]:
    """Ours, and then the plain one: in bf16 on a GPU, else in float32."""
    source, device = find_model(model), prepare()
    requests, bf16 = _requests(model, image, prompts), device.type == "cuda"

    def run(engine: Any, module: torch.nn.Module) -> Timing:
        engine.generate(requests[:1], Sampling(RESPONSES, 2))
        passes = []
        with module.register_forward_hook(lambda *_: passes.append(1)):
            taken = seconds(partial(engine.generate, requests, Sampling(RESPONSES, length)), device)
        return Timing(taken, len(passes))

    ours, plain = (
        load_engine(source, bf16),
        PlainSampler(source, device, torch.bfloat16 if bf16 else torch.float32),
    )
    return run(ours, ours.model), run(plain, plain.model)


def describe(ours: Timing, plain: Timing) -> str:
    return (
        f"{plain.seconds / ours.seconds:.2f}x as fast ({ours.seconds:.1f} s against {plain.seconds:.1f} s), "
        f"in {plain.passes / ours.passes:.1f}x fewer passes ({ours.passes} against {plain.passes})"
    )


def _requests(model: Path, image: tuple[int, int], count: int) -> list[Request]:
    prompt = PromptBuilder(model).build(
        View(QUESTION, (Image.radial_gradient("L").resize(image).convert("RGB"),))
    )
    return [Request(prompt, seed=row, row=row) for row in range(count)]


def _memory(model: Path, image: tuple[int, int]) -> str:
    source, device, sampling = find_model(model), prepare(), Sampling(RESPONSES, 8)
    requests, bf16 = _requests(model, image, 8), device.type == "cuda"
    size = CacheSize.of(family_of(source.config), Layout(bf16=bf16))
    engine = load_engine(
        source, bf16, 2 * size.group(len(requests[0].prompt.token_ids), sampling.n, sampling.max_tokens)
    )
    peaks = (
        peak_bytes(partial(engine.generate, requests[:count], sampling), device) for count in (1, 2, 4, 8)
    )
    figures = ", ".join(f"{each / 2**20:.0f}" for each in peaks)
    return f"with a budget of two groups, 1, 2, 4 and 8 prompts peak at {figures} MiB"
