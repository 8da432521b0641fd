"""`opdv bench rollout`: the embedded sampler beside transformers' `generate`, and beside its floor.

The floor is the time in which the device can read what a token needs: the weights once, and the caches.
"""

import argparse
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image
from torch.nn.attention import SDPBackend, sdpa_kernel

from megatron_opdv.bench.meters import peak_bytes, seconds
from megatron_opdv.bench.operations import operations_per_layer
from megatron_opdv.bench.step import QUESTION, RESPONSE_LENGTH, RESPONSES, SHAPES
from megatron_opdv.config.flags import positive_int
from megatron_opdv.config.layout import Layout
from megatron_opdv.data.types import View
from megatron_opdv.distributed.device import prepare
from megatron_opdv.gpu import prefers_bf16
from megatron_opdv.models.families.registry import family_of
from megatron_opdv.models.hub import find_model, load_prompt_builder
from megatron_opdv.rollout.embedded.cache import CacheSize
from megatron_opdv.rollout.embedded.engine import EmbeddedEngine, load_engine
from megatron_opdv.rollout.protocol import Request, Sampling
from megatron_opdv.verify.cases import ImageSize
from megatron_opdv.verify.plain_inputs import load_plain_model, model_inputs
from megatron_opdv.verify.random_models import write_random_model

_SHORT_LENGTH = 4  # tokens; a rollout this long has already passed its prompts and captured its graph
_BASELINE_PROMPTS = 2  # `generate` takes one at a time, so more would not change its rate
# Not cuDNN's, which would plan again at every token.
_BASELINE_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Speed(NamedTuple):
    responses: int
    token_seconds: float  # for one token of all the responses
    floor_seconds: float
    tokens_per_second: float  # with the pass over the prompts
    baseline_tokens_per_second: float


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="opdv bench rollout", description=__doc__)
    parser.add_argument("--family", choices=SHAPES, nargs="+", default=list(SHAPES))
    parser.add_argument("--prompts", type=positive_int, default=16, help="default: 16")
    args = parser.parse_args(argv)
    for family in args.family:
        with tempfile.TemporaryDirectory() as scratch:
            size, image, crop = SHAPES[family]
            model = write_random_model(Path(scratch), family, tied=True, size=size)
            print(f"{family}: {describe(measure_speed(model, [image] * args.prompts))}", flush=True)
            engine = load_engine(find_model(model), prefers_bf16())
            operations = operations_per_layer(engine, _requests(model, [crop])[0])
            print(f"  {operations:.1f} operations a layer in decoding", flush=True)
            print(f"  {_memory(model, image)}", flush=True)


def measure_speed(model: Path, images: Sequence[ImageSize], length: int = RESPONSE_LENGTH) -> Speed:
    """Draw responses of `length` tokens, eight for each image."""
    device = prepare()
    source = find_model(model)
    vars(source)["end_ids"] = (-1,)  # so that no response ends early
    requests = _requests(model, images)
    engine = load_engine(source, prefers_bf16())

    def rollout_seconds(tokens: int) -> float:
        return seconds(partial(engine.generate, requests, Sampling(RESPONSES, tokens)), device)

    rollout_seconds(_SHORT_LENGTH)  # compiles
    short = rollout_seconds(_SHORT_LENGTH)
    whole = rollout_seconds(length)
    floor = _bytes_per_token(engine, requests, length) / _bytes_per_second(device)
    engine.close()

    responses = RESPONSES * len(requests)
    return Speed(
        responses=responses,
        token_seconds=(whole - short) / (length - _SHORT_LENGTH),
        floor_seconds=floor,
        tokens_per_second=responses * length / whole,
        baseline_tokens_per_second=_baseline_rate(model, requests[:_BASELINE_PROMPTS], length),
    )


def describe(speed: Speed) -> str:
    return (
        f"{1000 * speed.token_seconds:.1f} ms a token for {speed.responses} responses, "
        f"{speed.token_seconds / speed.floor_seconds:.1f}x the floor of {1000 * speed.floor_seconds:.1f} ms; "
        f"{speed.tokens_per_second:,.0f} tokens/s in all, "
        f"{speed.tokens_per_second / speed.baseline_tokens_per_second:.1f}x transformers' generate"
    )


def _requests(model: Path, images: Sequence[ImageSize]) -> list[Request]:
    builder = load_prompt_builder(model)
    picture = Image.radial_gradient("L").convert("RGB")
    prompts = {size: builder.build(View(QUESTION, (picture.resize(size),))) for size in set(images)}
    return [Request(prompts[size], seed=row, row=row) for row, size in enumerate(images)]


def _bytes_per_token(engine: EmbeddedEngine, requests: Sequence[Request], length: int) -> float:
    """Halfway through the responses. A recurrent state is written as well as read."""
    model = engine.model
    weights = sum(weight.nbytes for weight in model.decoder.parameters()) + model.head_weight.nbytes
    size = CacheSize.of(model.family, Layout(bf16=model.config.bf16))
    caches = sum(size.group(len(request.prompt.token_ids), RESPONSES, length // 2) for request in requests)
    return weights + caches + size.state * RESPONSES * len(requests)


def _bytes_per_second(device: torch.device) -> float:
    """How fast the device sums a tensor that is far larger than its caches."""
    tensor = torch.ones(2**28 if device.type == "cuda" else 2**26, device=device)
    return tensor.nbytes / min(seconds(tensor.sum, device) for _ in range(5))


def _baseline_rate(model: Path, requests: Sequence[Request], length: int) -> float:
    """The tokens a second of transformers' `generate`."""
    device = prepare()
    plain = load_plain_model(find_model(model), device, prefers_bf16())

    def generate(request: Request, responses: int, tokens: int) -> None:
        with sdpa_kernel(_BASELINE_ATTENTION):
            plain.generate(
                **model_inputs(plain, request.prompt),
                do_sample=True,
                top_k=0,
                num_return_sequences=responses,
                min_new_tokens=tokens,
                max_new_tokens=tokens,
            )

    generate(requests[0], 1, 2)
    taken = sum(seconds(partial(generate, request, RESPONSES, length), device) for request in requests)
    return len(requests) * RESPONSES * length / taken


def _memory(model: Path, image: ImageSize) -> str:
    source, device, sampling = find_model(model), prepare(), Sampling(RESPONSES, 8)
    requests, bf16 = _requests(model, [image] * 8), prefers_bf16()
    size = CacheSize.of(family_of(source.config), Layout(bf16=bf16))
    engine = load_engine(
        source, bf16, 2 * size.group(len(requests[0].prompt.token_ids), sampling.n, sampling.max_tokens)
    )
    peaks = (
        peak_bytes(partial(engine.generate, requests[:count], sampling), device) for count in (1, 2, 4, 8)
    )
    figures = ", ".join(f"{each / 2**20:.0f}" for each in peaks)
    return f"with a budget of two groups, 1, 2, 4 and 8 prompts peak at {figures} MiB"
