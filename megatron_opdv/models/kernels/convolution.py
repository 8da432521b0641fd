"""Gated DeltaNet's short causal convolution, with its SiLU. A weight is [channels, taps].

A "packed row" is one long sequence of all its prompts, then all their responses; each is a "segment". A
segment's "history" is the taps - 1 tokens before it: zeros for a prompt, and its prompt's last for a
response.
"""

import torch
from torch import Tensor
from torch.nn import functional

from megatron_opdv.models.kernels.fusion import fused
from megatron_opdv.models.kernels.segments import Segments


def last_tokens(x: Tensor, count: int) -> Tensor:
    """Return the last `count` rows of `x` [tokens, channels], with rows of zeros in front if it has fewer."""
    missing = max(0, count - len(x))
    return functional.pad(x[-count:], (0, 0, missing, 0))


def forked_convolution(x: Tensor, weight: Tensor, segments: Segments) -> Tensor:
    """Convolve a packed row, in which each response follows on from its prompt.

    Args:
        x: [tokens, channels].
        weight: [channels, taps].
        segments: Where the prompts and the responses are in `x`.

    Returns:
        The output after SiLU, like `x`.
    """
    channels, taps = weight.shape
    history_length = taps - 1
    pieces = x.split(segments.all.lengths)
    prompts = pieces[: len(segments.prompts.lengths)]
    prompt_ends = [last_tokens(prompt, history_length) for prompt in prompts]
    no_history = x.new_zeros(history_length, channels)
    histories = [no_history for _ in prompts]
    histories += [prompt_ends[parent] for parent in segments.parents]

    # With its history before each segment, the row can be convolved as one sequence.
    parts = []
    for history, piece in zip(histories, pieces, strict=True):
        parts += [history, piece]
    convolved = _convolve(torch.cat(parts), weight=weight)
    convolved_parts = convolved.split([len(part) for part in parts])
    return torch.cat(convolved_parts[1::2])  # without the histories


@fused()
def _convolve(x: Tensor, *, weight: Tensor) -> Tensor:
    """The causal convolution of one sequence [tokens, channels], and its SiLU.

    It is a sum of shifted rows, as cuDNN's convolution would make a new plan for each length.
    """
    taps = weight.shape[1]
    padded = functional.pad(x, (0, 0, taps - 1, 0))
    by_tap = weight.T.float().contiguous()
    total = x * by_tap[-1]
    for tap in range(taps - 1):
        total = torch.addcmul(total, padded[tap : tap + len(x)], by_tap[tap])
    return functional.silu(total).to(x.dtype)


@fused()
def convolve_one_token(x: Tensor, history: Tensor, *, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Convolve the next token of each sequence.

    Args:
        x: [sequences, channels].
        history: The tokens before it, [sequences, taps - 1, channels].
        weight: [channels, taps].

    Returns:
        The output, like `x`, and the history of the token after it.
    """
    window = torch.cat([history, x[:, None]], dim=1)
    total = (window.float() * weight.T).sum(1)
    out = functional.silu(total).to(x.dtype)
    next_history = window[:, 1:].clone(memory_format=torch.contiguous_format)
    return out, next_history
