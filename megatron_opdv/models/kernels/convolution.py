"""Gated DeltaNet's short causal convolution, with its SiLU. A weight is [channels, taps]."""

import torch
from torch import Tensor
from torch.nn import functional

from megatron_opdv.models.kernels.fusion import fused
from megatron_opdv.models.kernels.segments import Segments


def last_tokens(x: Tensor, count: int) -> Tensor:
    """The last `count` rows of `x`, after rows of zeros if it has fewer."""
    return functional.pad(x[-count:], (0, 0, max(0, count - len(x)), 0))


def forked_convolution(x: Tensor, weight: Tensor, segments: Segments) -> Tensor:
    """Convolve a packed row, [tokens, channels], in which each response follows on from its prompt."""
    channels, taps = weight.shape
    history = taps - 1
    pieces = x.split(segments.all.lengths)
    prompt_ends = [last_tokens(prompt, history) for prompt in pieces[: len(segments.prompts.lengths)]]
    histories = [x.new_zeros(history, channels)] * len(prompt_ends)
    histories += [prompt_ends[parent] for parent in segments.parents]

    # With its history before each segment, the row can be convolved as one sequence.
    joined = torch.cat([part for pair in zip(histories, pieces, strict=True) for part in pair])
    sizes = [size for length in segments.all.lengths for size in (history, length)]
    return torch.cat(_convolve(joined, weight=weight).split(sizes)[1::2])


@fused()
def _convolve(x: Tensor, *, weight: Tensor) -> Tensor:
    """As a sum of shifted rows: cuDNN's convolution would make a new plan for each length."""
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

    Returns:
        The output, like `x`, and the history of the token after it.
    """
    window = torch.cat([history, x[:, None]], dim=1)
    total = (window.float() * weight.T).sum(1)
    return functional.silu(total).to(x.dtype), window[:, 1:].clone(memory_format=torch.contiguous_format)
