"""FlashAttention 4, from the optional package flash-attn-4. One compiled kernel takes spans of any length.

A "span" is one of the sequences that are packed end to end along the token axis.
"""

import importlib
from importlib import metadata

import torch
from torch import Tensor

from megatron_opdv.models.kernels.segments import Spans


def is_available(device: torch.device) -> bool:
    """Return whether the package is installed, and the GPU is Hopper or later."""
    installed = any(metadata.distributions(name="flash-attn-4"))
    return installed and torch.cuda.get_device_capability(device)[0] >= 9


class Flash4Attention:
    """An `AttentionKernel`.

    The package's public functions keep the log-sum-exp to themselves in the backward pass, where we must pass
    in a merged one. So this calls the two functions below them, as PyTorch's own binding does.
    """

    def __init__(self) -> None:
        self._interface = importlib.import_module("flash_attn.cute.interface")

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, queries: Spans, keys: Spans, causal: bool
    ) -> tuple[Tensor, Tensor]:
        """Attend from query span i to key span i. Return the output, like `q`, and its log-sum-exp."""
        out, lse, *_ = self._interface._flash_attn_fwd(
            q, k, v, causal=causal, return_lse=True, **_span_arguments(queries, keys)
        )
        return out, lse.T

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
        """Return the gradients of q, k and v, as `AttentionKernel.attend_backward` describes."""
        return self._interface._flash_attn_bwd(
            q, k, v, out, grad, lse.T.contiguous(), causal=causal, **_span_arguments(queries, keys)
        )


def _span_arguments(queries: Spans, keys: Spans) -> dict[str, Tensor | int]:
    """The keyword arguments that tell FlashAttention 4 where the spans are."""
    return {
        "cu_seqlens_q": queries.offsets,
        "cu_seqlens_k": keys.offsets,
        "max_seqlen_q": queries.longest,
        "max_seqlen_k": keys.longest,
    }
