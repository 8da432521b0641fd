"""The gated delta rule in PyTorch, a chunk of tokens at a time. delta_rule.py has the rule and the shapes.

Within a chunk, the tokens' effects on each other are a triangular system, which is solved for all chunks at
once. Only the state passes from chunk to chunk: step i of a loop advances every span by its i-th chunk.

A "span" is one of the sequences that are packed end to end along the token axis.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_sequence

from megatron_opdv.models.kernels.segments import Spans

CHUNK = 48  # tokens; the fastest of 16, 32, 48 and 64 on a CPU, at head sizes of 64 and 128
# Smaller decays are lost in float32 sums, and would make slow denormal numbers.
_MIN_LOG_DECAY = -60


class _Layout(NamedTuple):
    """Chunks ordered by their step and then with the longest span first, so that a step is one slice."""

    token_slots: Tensor  # [tokens]: each token's index among all chunks' tokens, padding included
    chunks_per_step: list[int]  # how many spans have a first chunk, a second, and so on
    longest_first: Tensor  # [spans]: the spans' indices, by their number of chunks
    original_order: Tensor  # [spans]: the inverse of `longest_first`


class _Chunks(NamedTuple):
    """What the loop needs of each chunk. All are [chunks, key heads, 1 or values a key, CHUNK, ...]."""

    q: Tensor
    k: Tensor
    v: Tensor
    write: Tensor  # [..., CHUNK]: turns what the state fails to recall of v into each token's correction
    read: Tensor  # [..., CHUNK]: how much each query reads of the corrections up to its own
    decay_from_start: Tensor  # [..., 1]: from the chunk's start to each token
    decay_to_end: Tensor  # [..., 1]: from each token to the chunk's end


def unit_length(vectors: Tensor) -> Tensor:
    """Scale the vectors along the last axis to length 1."""
    return vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def chunked_delta_rule(
    spans: Spans, state: Tensor | None, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Run the rule over each of `spans`, in float32, from its row of `state` or else from zeros.

    Returns:
        The output, like `v`, and each span's last state.
    """
    layout = _layout(tuple(spans.lengths), q.device)
    _, key_heads, key_size = k.shape
    _, value_heads, value_size = v.shape
    inputs = [_into_chunks(tensor.float(), layout, key_heads) for tensor in (q, k, v, g, beta)]
    chunks = _solve_within_chunks(*inputs)
    del inputs  # frees q and k as they were before scaling

    state_shape = (len(spans.lengths), key_heads, value_heads // key_heads, key_size, value_size)
    if state is None:
        state = chunks.v.new_zeros(state_shape)
    else:
        state = state[layout.longest_first].view(state_shape)

    outputs = []
    ended_states = []  # of the shortest spans first
    by_step = [tensor.split(layout.chunks_per_step) for tensor in chunks]
    for tensors in zip(*by_step, strict=True):
        step = _Chunks(*tensors)
        running = len(step.q)  # the spans that have a chunk at this step; they are the first rows of `state`
        if running < len(state):
            state, ended = state.split([running, len(state) - running])
            ended_states.append(ended)
        # Each token writes what the state fails to recall of its value. The chunk's outputs read the old
        # state and those corrections, and then the state decays and takes the corrections in.
        correction = step.write @ (step.v - step.decay_from_start * (step.k @ state))
        outputs.append(step.decay_from_start * (step.q @ state) + step.read @ correction)
        chunk_decay = step.decay_from_start[..., -1:, :]
        state = chunk_decay * state + step.k.mT @ (step.decay_to_end * correction)

    out = _out_of_chunks(torch.cat(outputs), layout).to(v.dtype)
    final_states = torch.cat([state, *reversed(ended_states)]).flatten(1, 2)
    return out, final_states[layout.original_order]


@lru_cache(maxsize=64)
def _layout(lengths: tuple[int, ...], device: torch.device) -> _Layout:
    """Lay out the chunks of spans of these lengths. It is cached, as every layer asks for the same."""
    chunk_counts = [math.ceil(length / CHUNK) for length in lengths]
    chunks_by_span = torch.arange(sum(chunk_counts)).split(chunk_counts)
    # `pack_sequence` gives the order that we want: every span's first chunk, then every second, and so on.
    packed = pack_sequence(list(chunks_by_span), enforce_sorted=False)
    assert packed.sorted_indices is not None and packed.unsorted_indices is not None

    chunk_positions = packed.data.argsort()
    slots = chunk_positions[:, None] * CHUNK + torch.arange(CHUNK)
    token_slots = []
    for span_slots, length in zip(slots.split(chunk_counts), lengths, strict=True):
        token_slots.append(span_slots.flatten()[:length])
    return _Layout(
        token_slots=torch.cat(token_slots).to(device),
        chunks_per_step=packed.batch_sizes.tolist(),
        longest_first=packed.sorted_indices.to(device),
        original_order=packed.unsorted_indices.to(device),
    )


def _into_chunks(tensor: Tensor, layout: _Layout, key_heads: int) -> Tensor:
    """From [tokens, heads, size] to [chunks, key heads, heads a key head, CHUNK, size].

    A tensor with no third axis gets a size of 1. Padding is zeros, which leave the state as it is.
    """
    chunks = sum(layout.chunks_per_step)
    padded = tensor.new_zeros(chunks * CHUNK, *tensor.shape[1:])
    padded.index_copy_(0, layout.token_slots, tensor)
    heads_per_key = tensor.shape[1] // key_heads
    return padded.view(chunks, CHUNK, key_heads, heads_per_key, -1).movedim(1, 3).contiguous()


def _out_of_chunks(tensor: Tensor, layout: _Layout) -> Tensor:
    """The inverse of `_into_chunks`, to [tokens, heads, size]."""
    padded = tensor.movedim(3, 1).reshape(len(tensor) * CHUNK, -1, tensor.shape[-1])
    return padded.index_select(0, layout.token_slots)


def _solve_within_chunks(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> _Chunks:
    """Compute the terms of the gated delta rule that do not depend on the state, for all chunks at once.

    The inputs are [chunks, key heads, heads a key head, CHUNK, size]. `g` is the log of each token's
    decay, and `beta` its write strength.
    """
    q = unit_length(q) * k.shape[-1] ** -0.5
    k = unit_length(k)
    log_decay = g.cumsum(-2)  # since the chunk's start

    identity = torch.eye(CHUNK, device=q.device)
    causal_mask = identity.cumsum(0)
    # At [i, j], the decay from token j to token i.
    decay = (log_decay - log_decay.mT).clamp(_MIN_LOG_DECAY, 0).exp() * causal_mask
    # A token's correction depends on those of the earlier tokens, through the overlap of their keys.
    # Inverting that lower-triangular system gives all of a chunk's corrections in one product.
    system = k @ k.mT * beta * decay
    write = torch.linalg.solve_triangular(system, identity * beta, upper=False, unitriangular=True)
    read = q @ k.mT * decay

    decay_from_start = log_decay.clamp(min=_MIN_LOG_DECAY).exp()
    decay_to_end = (log_decay[..., -1:, :] - log_decay).clamp(min=_MIN_LOG_DECAY).exp()
    return _Chunks(q, k, v, write, read, decay_from_start, decay_to_end)
