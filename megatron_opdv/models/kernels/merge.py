"""Attention over two sets of keys, from the attention over each and its log-sum-exp."""

import torch
from torch import Tensor

from megatron_opdv.models.kernels.fusion import fused


def merge_outputs(first: Tensor, first_lse: Tensor, second: Tensor, second_lse: Tensor) -> Tensor:
    """Return the attention over both sets of keys: the two outputs, weighted by their softmaxes' sums.

    Outputs are [..., head size], and their log-sum-exps are float32 [...].
    """
    second_share = torch.sigmoid(second_lse - first_lse).float()[..., None]
    return torch.lerp(first.float(), second.float(), second_share).to(first.dtype)


@fused()
def merge(first: Tensor, first_lse: Tensor, second: Tensor, second_lse: Tensor) -> tuple[Tensor, Tensor]:
    """Merge attention over two sets of keys, as one fused function.

    Returns:
        The output, [tokens, heads, head size] like those given, and its log-sum-exp, [tokens, heads].
    """
    out = merge_outputs(first, first_lse, second, second_lse)
    return out, torch.logaddexp(first_lse, second_lse)
