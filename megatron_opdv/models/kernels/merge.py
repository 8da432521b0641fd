"""Attention over two sets of keys, from the attention over each and its log-sum-exp."""

import torch
from torch import Tensor

from megatron_opdv.models.kernels.fusion import fused


def blend(first: Tensor, first_lse: Tensor, second: Tensor, second_lse: Tensor) -> Tensor:
    """The merged output. Outputs are [..., size], and log-sum-exps are [...] in float32."""
    second_share = torch.sigmoid(second_lse - first_lse).float()[..., None]
    return torch.lerp(first.float(), second.float(), second_share).to(first.dtype)


@fused()
def merge(first: Tensor, first_lse: Tensor, second: Tensor, second_lse: Tensor) -> tuple[Tensor, Tensor]:
    """The merged output, [tokens, heads, size], and its log-sum-exp, [tokens, heads]."""
    return blend(first, first_lse, second, second_lse), torch.logaddexp(first_lse, second_lse)
