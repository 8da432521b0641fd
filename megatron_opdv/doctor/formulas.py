"""Attention and the gated delta rule as plain formulas: the references for the doctor's checks of kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron_opdv.models.kernel_errors import PROMPTS, RESPONSES


def on_packed_row(formula: Callable[..., tuple[Tensor, Any]], *tensors: Tensor) -> Tensor:
    """Apply `formula` to a packed sequence: to each prompt, and to each response after its own prompt.

    Args:
        formula: Takes one sequence's part of each of `tensors`, and then the keys or state of the tokens
            before it, or None. Returns its output, and the keys or state after it.
        tensors: [tokens, ...], all prompts (of the lengths in PROMPTS), then all responses (RESPONSES).

    Returns:
        The outputs of all sequences, joined in the same layout.
    """
    outputs = []
    start = 0

    def apply_to_next(length: int, past: Any) -> Any:
        """Apply `formula` to the next `length` tokens, keep its output, and return its keys or state."""
        nonlocal start
        inputs = [tensor[start : start + length] for tensor in tensors]
        output, past = formula(*inputs, past)
        outputs.append(output)
        start += length
        return past

    pasts = [apply_to_next(length, past=None) for length in PROMPTS]
    for past, lengths in zip(pasts, RESPONSES, strict=True):
        for length in lengths:
            apply_to_next(length, past)
    return torch.cat(outputs)


def attention(
    q: Tensor, k: Tensor, v: Tensor, past: tuple[Tensor, Tensor] | None, causal: bool
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Compute attention over one sequence, with a single key head.

    Args:
        q: [tokens, heads, head size].
        k: [tokens, 1, head size].
        v: Like `k`.
        past: The keys and values of the tokens before these, or None.
        causal: Whether a token sees only itself and earlier tokens.

    Returns:
        The output, like `q`, and the keys and values of all tokens so far.
    """
    if past is not None:
        past_keys, past_values = past
        k = torch.cat([past_keys, k])
        v = torch.cat([past_values, v])
    head_size = q.shape[2]
    scores = q.transpose(0, 1) @ k[:, 0].T / head_size**0.5
    if causal:
        past_length = len(k) - len(q)
        scores = scores + torch.full_like(scores, -torch.inf).triu(1 + past_length)
    output = scores.softmax(-1) @ v[:, 0]
    return output.transpose(0, 1), (k, v)


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Compute the gated delta rule over one sequence, a token at a time.

    Args:
        q: [tokens, key heads, key size].
        k: Like `q`.
        v: [tokens, value heads, value size].
        g: The log of the state's decay, [tokens, value heads].
        beta: The write strength, [tokens, value heads].
        state: What the tokens before these left, [value heads, key size, value size], or None.

    Returns:
        The output, like `v`, and the last state.
    """
    _, key_heads, key_size = k.shape
    _, value_heads, value_size = v.shape
    q = _unit_length(q).repeat_interleave(value_heads // key_heads, dim=1)
    k = _unit_length(k).repeat_interleave(value_heads // key_heads, dim=1)
    if state is None:
        state = v.new_zeros(value_heads, key_size, value_size)

    outputs = []
    for query, key, value, decay, strength in zip(q, k, v, g.exp(), beta, strict=True):
        state = state * decay[:, None, None]
        recalled = (key[:, None] @ state)[:, 0]
        correction = strength[:, None] * (value - recalled)
        state = state + key[..., None] * correction[:, None]
        output = (query[:, None] @ state)[:, 0]
        outputs.append(output / key_size**0.5)
    return torch.stack(outputs), state


def _unit_length(vectors: Tensor) -> Tensor:
    return vectors / (vectors.square().sum(-1, keepdim=True) + 1e-6).sqrt()
