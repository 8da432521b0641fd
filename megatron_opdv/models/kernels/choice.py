"""Which optional kernels this process uses on its GPU. The start-up check sets it.

That check is `self_check.check_kernels`. A "packed row" is several sequences joined into one, and its
"spans" are those sequences.
"""

from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from megatron_opdv.models.kernels.segments import Spans


class AttentionKernel(Protocol):
    """Attention over spans of a packed row, in which query span i attends to key span i.

    q, the output and its gradient are [query tokens, heads, head size]. k and v are [key tokens, key heads,
    head size]. `lse`, the log-sum-exp of each query's scores, is float32 [query tokens, heads].
    """

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, queries: Spans, keys: Spans, causal: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the output and its `lse`."""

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
        """Return the gradients of q, k and v, given `grad`, the gradient of `out`.

        `out` and `lse` may be merged from attention to more keys than `k`. The results are then the part of
        the gradients that comes through these keys.
        """


@dataclass
class KernelChoice:
    """The optional kernels that passed their check. The defaults run PyTorch's own everywhere.

    Attributes:
        attention: The kernel for each head size. A size that is missing gets flash_attention.py.
        flash_decoding: Whether decoding reads a response's cache with FlashAttention 2, which takes the
            cache's used length from the device.
        fla_chunks: Whether flash-linear-attention runs the gated delta rule over whole sequences.
        fla_steps: Whether it runs the gated delta rule for one token.
    """

    attention: dict[int, AttentionKernel] = field(default_factory=dict)
    flash_decoding: bool = False
    fla_chunks: bool = False
    fla_steps: bool = False


chosen = KernelChoice()
