"""Small test inputs for kernels, and functions that return a device's largest relative error on them.

The reference is computed on the CPU. A "packed row" is one long sequence of all its prompts, then all
their responses, each of which continues its prompt. `Segments` gives their lengths.
"""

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
from megatron_opdv.models.kernels.pattern_attention import pattern_attention
from megatron_opdv.models.kernels.patterns import Pattern
from megatron_opdv.models.kernels.segments import Segments
from megatron_opdv.models.layers.attention import FullAttention
from megatron_opdv.models.layers.delta_net import GatedDeltaNet

CPU = torch.device("cpu")
# The lengths in the packed row that the problems use: each prompt's, and those of its responses.
# cuDNN pads the first prompt, takes the second as it is, and leaves the third to FlashAttention 2.
PROMPTS = [700, 256, 61]
RESPONSES = [[70, 1, 9], [33, 12], [5]]
TOKENS = sum(PROMPTS) + sum(sum(lengths) for lengths in RESPONSES)
WINDOW = 200  # of a sliding layer: shorter than some prompts, and longer than one


class AttentionShape(NamedTuple):
    """What decides whether an attention kernel works for a layer."""

    head_size: int
    group_size: int  # query heads for each key head
    causal: bool
    sliding: bool = False

    @staticmethod
    def of(family: Family) -> list["AttentionShape"]:
        """Return the shapes with which a model's language layers and its encoder call our kernels."""
        shapes = []
        for kind in dict.fromkeys(family.layers):
            if isinstance(kind, FullAttention):
                sliding = kind.pattern.window is not None
                shapes.append(AttentionShape(kind.head_dim, kind.group_size, causal=True, sliding=sliding))
        if family.encoder_is_sharded:  # transformers' own encoder has its own attention
            vision_head_size = family.vision.hidden_size // family.vision.num_attention_heads
            shapes.append(AttentionShape(vision_head_size, group_size=1, causal=False))
        return shapes


class RecurrentShape(NamedTuple):
    """The heads of a Gated DeltaNet layer, and the size of each."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int

    @staticmethod
    def of(family: Family, tensor_ranks: int) -> "RecurrentShape":
        """Return the shape on one of `tensor_ranks`, as flash-linear-attention tunes itself for that."""
        kind = next(kind for kind in family.layers if isinstance(kind, GatedDeltaNet))
        return RecurrentShape(
            kind.num_key_heads // tensor_ranks,
            kind.num_value_heads // tensor_ranks,
            kind.key_head_dim,
            kind.value_head_dim,
        )


def attention(
    kernel: AttentionKernel, shape: AttentionShape, dtype: torch.dtype, device: torch.device
) -> float:
    """Return the error of `kernel` on a packed row, in the output and the gradients."""
    if shape.sliding:
        attend = on_segments(partial(pattern_attention, pattern=Pattern(WINDOW), kernel=kernel))
    else:
        attend = on_segments(partial(segment_attention, causal=shape.causal, kernel=kernel))
    return error_with_gradients(attend, attend, _attention_inputs(shape, dtype), device)


def decoding(shape: AttentionShape, dtype: torch.dtype, device: torch.device) -> float:
    """Return the error of `decode_attention` for one token of three responses, whose caches are part full."""
    prompt_lengths = [9, 140]
    response_counts = [2, 1]
    rows = sum(response_counts)
    capacity = 160
    used_length = 70
    reach = 50  # the keys of each prompt that a sliding layer's window still covers
    q, keys, values = _attention_inputs(shape, dtype)

    def attend(device: torch.device, dtype: torch.dtype) -> Tensor:
        caches = [keys.to(device, dtype), values.to(device, dtype)]
        prompts = [cache[-sum(prompt_lengths) :].clone() for cache in caches]
        responses = [cache[: rows * capacity].unflatten(0, (rows, capacity)) for cache in caches]
        return decode_attention(
            q[:rows].to(device, dtype),
            KeysAndValues(*prompts),
            KeysAndValues(*responses),
            torch.full((rows,), used_length, dtype=torch.int32, device=device),
            DecodeSpans(prompt_lengths, response_counts, capacity, shape.group_size, device),
            torch.full((1,), reach, dtype=torch.int32, device=device) if shape.sliding else None,
        )

    result = attend(device, dtype)
    reference = attend(CPU, torch.float32)
    return largest_error([result], [reference])


def delta_rule(shape: RecurrentShape, dtype: torch.dtype, device: torch.device, gradients: bool) -> float:
    """Return the error of the gated delta rule on a packed row: in the output, and if asked the gradients."""
    kernel = on_segments(recurrence.forked_delta_rule)
    inputs = delta_rule_inputs(shape, dtype)
    if gradients:
        return error_with_gradients(kernel, kernel, inputs, device)
    result = kernel(*(tensor.to(device) for tensor in inputs))
    reference = kernel(*(tensor.float() for tensor in inputs))
    return largest_error([result], [reference])


def delta_step(shape: RecurrentShape, dtype: torch.dtype, device: torch.device) -> float:
    """Return the error of four steps of the gated delta rule on three sequences, in the outputs and state."""
    sequences = 3
    steps = 4
    inputs = delta_rule_inputs(shape, dtype)

    def run(device: torch.device) -> list[Tensor]:
        state = torch.zeros(sequences, shape.value_heads, shape.key_size, shape.value_size, device=device)
        outputs = []
        for step in range(steps):
            rows = slice(step * sequences, (step + 1) * sequences)
            step_inputs = [tensor[rows].to(device) for tensor in inputs]
            outputs.append(recurrence.delta_step(state, *step_inputs))
        return [*outputs, state]

    return largest_error(run(device), run(CPU))


def grouped_product(dtype: torch.dtype, device: torch.device) -> float:
    """Return the error of the experts' grouped matrix product, in the output and the gradients.

    The experts get odd counts of tokens, and some get none: the first, the last and one between.
    """
    token_counts = [0, 1, 0, 129, TOKENS - 137, 7, 0]  # they add up to TOKENS
    in_features = 64
    out_features = 96
    x, weight_rows = random_inputs(dtype, (in_features,), (in_features,))
    weights = weight_rows[: len(token_counts) * out_features].unflatten(0, (-1, out_features))

    def expert_by_expert(x: Tensor, weights: Tensor) -> Tensor:
        products = [rows @ weight.T for rows, weight in zip(x.split(token_counts), weights, strict=True)]
        return torch.cat(products)

    ends = torch.tensor(token_counts).cumsum(0, dtype=torch.int32).to(device)
    kernel = partial(experts.grouped_product, ends=ends)
    return error_with_gradients(kernel, expert_by_expert, [x, weights], device)


def random_inputs(dtype: torch.dtype, *shapes: tuple[int, ...]) -> list[Tensor]:
    """Return a random tensor of [TOKENS, *shape] on the CPU for each shape, the same at every call."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(TOKENS, *shape, generator=generator).to(dtype) for shape in shapes]


def delta_rule_inputs(shape: RecurrentShape, dtype: torch.dtype) -> list[Tensor]:
    """Return random q, k, v, g and β for TOKENS tokens, with a slow decay g and with β between 0 and 1."""
    key_shape = (shape.key_heads, shape.key_size)
    value_shape = (shape.value_heads, shape.value_size)
    gate_shape = (shape.value_heads,)
    q, k, v, g, beta = random_inputs(dtype, key_shape, key_shape, value_shape, gate_shape, gate_shape)
    log_decay = -g.float().abs() / 20
    return [q, k, v, log_decay, beta.sigmoid()]


def on_segments(kernel: Kernel) -> Kernel:
    """Wrap `kernel`, so that it gets the Segments of PROMPTS and RESPONSES after its tensors."""

    def run(*tensors: Tensor) -> Tensor:
        segments = Segments(PROMPTS, RESPONSES, tensors[0].device)
        return kernel(*tensors, segments)

    return run


def _attention_inputs(shape: AttentionShape, dtype: torch.dtype) -> list[Tensor]:
    """Random q, k and v for TOKENS tokens, with two key heads."""
    key_heads = 2
    query_shape = (key_heads * shape.group_size, shape.head_size)
    key_shape = (key_heads, shape.head_size)
    return random_inputs(dtype, query_shape, key_shape, key_shape)
