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
from megatron_opdv.bench.step import QUESTION, RESPONSE_LENGTH, RESPONSES
from megatron_opdv.config.flags import positive_int
from megatron_opdv.config.layout import Layout
from megatron_opdv.data.types import View
from megatron_opdv.distributed.device import prepare
from megatron_opdv.gpu import prefers_bf16
from megatron_opdv.models.families.registry import family_class, family_names, family_of
from megatron_opdv.models.hub import find_model, load_prompt_builder
from megatron_opdv.rollout.embedded.cache import CacheSize
from megatron_opdv.rollout.embedded.engine import EmbeddedEngine, load_engine
from megatron_opdv.rollout.protocol import Request, Sampling
from megatron_opdv.verify.cases import ImageSize
from megatron_opdv.verify.plain_inputs import load_plain_model, model_inputs
from megatron_opdv.verify.random_models import write_random_model

_SHORT_LENGTH = 4  # tokens; a rollout this long has already done its prefill and captured its graph
_BASELINE_PROMPTS = 2  # `generate` takes one at a time, so more would not change its rate
# Not cuDNN's, which would plan again at every token.
_BASELINE_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Speed(NamedTuple):
    """The sampler's speed on one batch of prompts."""

    responses: int  # decoded together
    token_seconds: float  # for one token of all the responses
    floor_seconds: float  # to read the weights and caches that one such token needs
    tokens_per_second: float  # with the prefill
    baseline_tokens_per_second: float  # of transformers' `generate`


def main(argv: Sequence[str]) -> None:
    """Print the sampler's speed, operations and memory on a random model of each chosen family."""
    parser = argparse.ArgumentParser(prog="opdv bench rollout", description=__doc__)
    parser.add_argument("--family", choices=family_names(), nargs="+", default=family_names())
    parser.add_argument("--prompts", type=positive_int, default=16, help="default: 16")
    args = parser.parse_args(argv)
    for family in args.family:
        shape = family_class(family).bench_shape
        with tempfile.TemporaryDirectory() as scratch:
            model = write_random_model(Path(scratch), family, tied=True, size=shape.size)
            speed = measure_speed(model, [shape.image] * args.prompts)
            print(f"{family}: {describe(speed)}", flush=True)

            engine = load_engine(find_model(model), prefers_bf16())
            (request,) = _requests(model, [shape.crop])
            print(f"  {operations_per_layer(engine, request):.1f} operations a layer in decoding", flush=True)
            print(f"  {_describe_memory(model, shape.image)}", flush=True)


def measure_speed(model: Path, images: Sequence[ImageSize], length: int = RESPONSE_LENGTH) -> Speed:
    """Time the embedded sampler (our in-process generation engine) and transformers' `generate`.

    It also computes the floor: the bytes that one decoding pass reads and writes, over the measured memory
    bandwidth.

    Args:
        model: A Hugging Face folder.
        images: The size of each prompt's image. Each prompt gets eight responses.
        length: The tokens of every response.
    """
    device = prepare()
    source = find_model(model)
    vars(source)["end_ids"] = (-1,)  # overrides the cached property, so that no response ends early
    requests = _requests(model, images)
    engine = load_engine(source, prefers_bf16())

    def rollout_seconds(tokens: int) -> float:
        """Time one whole rollout of the requests, with responses of `tokens` tokens."""
        return seconds(partial(engine.generate, requests, Sampling(n=RESPONSES, max_tokens=tokens)), device)

    rollout_seconds(_SHORT_LENGTH)  # compiles
    short_seconds = rollout_seconds(_SHORT_LENGTH)
    full_seconds = rollout_seconds(length)
    floor_seconds = _bytes_per_token(engine, requests, length) / _bytes_per_second(device)
    engine.close()

    responses = RESPONSES * len(requests)
    return Speed(
        responses=responses,
        # The difference of the two rollouts leaves out the prefill, which both have.
        token_seconds=(full_seconds - short_seconds) / (length - _SHORT_LENGTH),
        floor_seconds=floor_seconds,
        tokens_per_second=responses * length / full_seconds,
        baseline_tokens_per_second=_baseline_rate(model, requests[:_BASELINE_PROMPTS], length),
    )


def describe(speed: Speed) -> str:
    """Put the result of `measure_speed` into one line. Its "floor" is the time that memory reads take."""
    over_floor = speed.token_seconds / speed.floor_seconds
    speedup = speed.tokens_per_second / speed.baseline_tokens_per_second
    return (
        f"{1000 * speed.token_seconds:.1f} ms a token for {speed.responses} responses, "
        f"{over_floor:.1f}x the floor of {1000 * speed.floor_seconds:.1f} ms; "
        f"{speed.tokens_per_second:,.0f} tokens/s in all, {speedup:.1f}x transformers' generate"
    )


def _requests(model: Path, images: Sequence[ImageSize]) -> list[Request]:
    """Return a request for each image size. Requests of one size share a prompt."""
    builder = load_prompt_builder(model)
    picture = Image.radial_gradient("L").convert("RGB")
    prompts = {}
    for size in set(images):
        view = View(QUESTION, (picture.resize(size),))
        prompts[size] = builder.build(view)
    return [Request(prompts[size], seed=row, row=row) for row, size in enumerate(images)]


def _bytes_per_token(engine: EmbeddedEngine, requests: Sequence[Request], length: int) -> float:
    """Return the bytes that one decoding pass must move, halfway through responses of `length` tokens."""
    model = engine.model
    weight_bytes = sum(weight.nbytes for weight in model.decoder.parameters()) + model.head_weight.nbytes
    cache_size = CacheSize.of(model.family, Layout(bf16=model.config.bf16))
    cache_bytes = 0.0
    for request in requests:
        cache_bytes += cache_size.group(len(request.prompt.token_ids), RESPONSES, length // 2)
    # A recurrent layer's state is written as well as read.
    written_bytes = cache_size.state * RESPONSES * len(requests)
    return weight_bytes + cache_bytes + written_bytes


def _bytes_per_second(device: torch.device) -> float:
    """Return the device's memory bandwidth: how fast it sums a tensor far larger than its caches."""
    elements = 2**28 if device.type == "cuda" else 2**26  # 1 GiB or 256 MiB of float32
    tensor = torch.ones(elements, device=device)
    best_seconds = min(seconds(tensor.sum, device) for _ in range(5))
    return tensor.nbytes / best_seconds


def _baseline_rate(model: Path, requests: Sequence[Request], length: int) -> float:
    """Return the tokens a second of transformers' `generate`, on responses of `length` tokens."""
    device = prepare()
    plain = load_plain_model(find_model(model), device, prefers_bf16())

    def generate(request: Request, responses: int, tokens: int) -> None:
        """Sample `responses` responses of exactly `tokens` tokens to one request, with transformers."""
        with sdpa_kernel(_BASELINE_ATTENTION):
            plain.generate(
                **model_inputs(plain, request.prompt),
                do_sample=True,
                top_k=0,
                num_return_sequences=responses,
                min_new_tokens=tokens,
                max_new_tokens=tokens,
            )

    generate(requests[0], responses=1, tokens=2)  # warms up
    total_seconds = 0.0
    for request in requests:
        total_seconds += seconds(partial(generate, request, RESPONSES, length), device)
    return len(requests) * RESPONSES * length / total_seconds


def _describe_memory(model: Path, image: ImageSize) -> str:
    """Measure the sampler's peak memory as the prompts outgrow its cache budget, and put it into one line.

    A group is one prompt with its responses. The KV cache gets enough memory for two groups.
    """
    device = prepare()
    source = find_model(model)
    bf16 = prefers_bf16()
    requests = _requests(model, [image] * 8)
    sampling = Sampling(RESPONSES, max_tokens=8)
    size = CacheSize.of(family_of(source.config), Layout(bf16=bf16))
    group_bytes = size.group(len(requests[0].prompt.token_ids), sampling.n, sampling.max_tokens)
    engine = load_engine(source, bf16, budget=2 * group_bytes)

    peaks = []
    for count in (1, 2, 4, 8):
        peak = peak_bytes(partial(engine.generate, requests[:count], sampling), device)
        peaks.append(f"{peak / 2**20:.0f}")
    return f"with a budget of two groups, 1, 2, 4 and 8 prompts peak at {', '.join(peaks)} MiB"
