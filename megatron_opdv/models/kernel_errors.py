"""Small problems for kernels. Each function returns a device's largest relative error against the CPU."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_opdv.models.experts import layer as experts
from megatron_opdv.models.families.base import Family
from megatron_opdv.models.kernels import delta_rule as recurrence
from megatron_opdv.models.kernels.accuracy import Kernel, error_with_gradients, largest_error
from megatron_opdv.models.kernels.attention import segment_attention
from megatron_opdv.models.kernels.choice import AttentionKernel
from megatron_opdv.models.kernels.decode_attention import DecodeSpans, KeysAndValues, decode_attention
from megatron_opdv.models.kernels.segments import Segments

CPU = torch.device("cpu")
# cuDNN pads the first prompt, takes the second as it is, and leaves the third to FlashAttention 2.
PROMPTS = [700, 256, 61]
RESPONSES = [[70, 1, 9], [33, 12], [5]]
TOKENS = sum(PROMPTS) + sum(map(sum, RESPONSES))


class AttentionShape(NamedTuple):
    size: int  # of a head
    group: int  # query heads for each key head
    causal: bool

    @staticmethod
    def of(family: Family) -> list["AttentionShape"]:
        """The language model's, and the encoder's."""
        text = family.text
        vision = family.vision
        return [
            AttentionShape(text.head_dim, text.num_attention_heads // text.num_key_value_heads, True),
            AttentionShape(vision.hidden_size // vision.num_attention_heads, 1, False),
        ]


class RecurrentShape(NamedTuple):
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int

    @staticmethod
    def of(family: Family, tensor_ranks: int) -> "RecurrentShape":
        """With a rank's true numbers of heads, as flash-linear-attention tunes itself for those."""
        text = family.text
        return RecurrentShape(
            text.linear_num_key_heads // tensor_ranks,
            text.linear_num_value_heads // tensor_ranks,
            text.linear_key_head_dim,
            text.linear_value_head_dim,
        )


def attention(
    kernel: AttentionKernel, shape: AttentionShape, dtype: torch.dtype, device: torch.device
) -> float:
    """In the output and the gradients."""
    attend = on_segments(partial(segment_attention, causal=shape.causal, kernel=kernel))
    inputs = draw(dtype, (2 * shape.group, shape.size), (2, shape.size), (2, shape.size))
    return error_with_gradients(attend, attend, inputs, device)


def decoding(shape: AttentionShape, dtype: torch.dtype, device: torch.device) -> float:
    """For one token of three responses, whose caches are part full."""
    prompt_lengths = [9, 140]
    response_counts = [2, 1]
    rows = sum(response_counts)
    capacity = 160
    length = 70
    q, keys, values = draw(dtype, (2 * shape.group, shape.size), (2, shape.size), (2, shape.size))

    def attend(device: torch.device, dtype: torch.dtype) -> Tensor:
        caches = [tensor.to(device, dtype) for tensor in (keys, values)]
        prompts = [cache[-sum(prompt_lengths) :].clone() for cache in caches]
        responses = [cache[: rows * capacity].unflatten(0, (rows, capacity)) for cache in caches]
        return decode_attention(
            q[:rows].to(device, dtype),
            KeysAndValues(*prompts),
            KeysAndValues(*responses),
            torch.full((rows,), length, dtype=torch.int32, device=device),
            DecodeSpans(prompt_lengths, response_counts, capacity, shape.group, device),
        )

    return largest_error([attend(device, dtype)], [attend(CPU, torch.float32)])


def delta_rule(shape: RecurrentShape, dtype: torch.dtype, device: torch.device, gradients: bool) -> float:
    kernel = on_segments(recurrence.forked_delta_rule)
    inputs = delta_rule_inputs(shape, dtype)
    if gradients:
        return error_with_gradients(kernel, kernel, inputs, device)
    result = kernel(*(tensor.to(device) for tensor in inputs))
    return largest_error([result], [kernel(*(tensor.float() for tensor in inputs))])


def delta_step(shape: RecurrentShape, dtype: torch.dtype, device: torch.device) -> float:
    """In the outputs of four tokens of three sequences, and in the state that they leave."""
    rows = 3
    inputs = [tensor[: 4 * rows].split(rows) for tensor in delta_rule_inputs(shape, dtype)]

    def run(device: torch.device) -> list[Tensor]:
        state = torch.zeros(rows, shape.value_heads, shape.key_size, shape.value_size, device=device)
        outputs = [
            recurrence.delta_step(state, *(tensor.to(device) for tensor in token))
            for token in zip(*inputs, strict=True)
        ]
        return [*outputs, state]

    return largest_error(run(device), run(CPU))


def grouped_product(dtype: torch.dtype, device: torch.device) -> float:
    """With odd counts of tokens, and with experts that get none: first, last and between."""
    counts = [0, 1, 0, 129, TOKENS - 137, 7, 0]
    x, weights = draw(dtype, (64,), (64,))
    weights = weights[: len(counts) * 96].unflatten(0, (-1, 96))

    def plain(x: Tensor, weights: Tensor) -> Tensor:
        return torch.cat([rows @ weight.T for rows, weight in zip(x.split(counts), weights, strict=True)])

    ends = torch.tensor(counts).cumsum(0, dtype=torch.int32).to(device)
    return error_with_gradients(partial(experts.grouped_product, ends=ends), plain, [x, weights], device)


def draw(dtype: torch.dtype, *shapes: tuple[int, ...]) -> list[Tensor]:
    """A random tensor of [TOKENS, *shape] for each shape, the same at every call."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(TOKENS, *shape, generator=generator).to(dtype) for shape in shapes]


def delta_rule_inputs(shape: RecurrentShape, dtype: torch.dtype) -> list[Tensor]:
    """q, k, v, g and β."""
    keys = shape.key_heads, shape.key_size
    heads = (shape.value_heads,)
    q, k, v, g, beta = draw(dtype, keys, keys, (shape.value_heads, shape.value_size), heads, heads)
    return [q, k, v, -g.float().abs() / 20, beta.sigmoid()]


def on_segments(kernel: Kernel) -> Kernel:
    """Give a kernel the Segments of PROMPTS and RESPONSES as its last positional argument."""
    return lambda *tensors: kernel(*tensors, Segments(PROMPTS, RESPONSES, tensors[0].device))
