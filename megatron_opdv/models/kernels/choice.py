"""Which optional kernels this process uses on its GPU. The start-up check sets it."""

from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from megatron_opdv.models.kernels.segments import Spans


class AttentionKernel(Protocol):
    """Tensors are [tokens, heads, size], and query span i attends to key span i."""

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, queries: Spans, keys: Spans, causal: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the output, and the log-sum-exp of each query's scores, [tokens, heads]."""

    def attend_backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        queries: Spans,
        keys: Spans,
        causal: bool,
    ) -> tuple[Tensor, ...]:
        """Return the gradients of q, k and v. If `out` and `lse` cover more keys, these get their share."""


@dataclass
class KernelChoice:
    attention: dict[int, AttentionKernel] = field(default_factory=dict)  # by head size; else PyTorch's
    flash_decoding: bool = False  # FlashAttention 2 over a response's cache, with its length on the device
    fla_chunks: bool = False  # flash-linear-attention, for the delta rule over whole sequences
    fla_steps: bool = False  # and for one token


chosen = KernelChoice()
