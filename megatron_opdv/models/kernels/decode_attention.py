"""Attention for one new token of each response, over its prompt's cached keys and its own.

The query heads that share a key head are folded into as many tokens, so that each key is read once.
Nothing here depends on a length that the host knows and that changes from token to token.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from megatron_opdv.models.kernels import flash_attention
from megatron_opdv.models.kernels.choice import chosen
from megatron_opdv.models.kernels.fusion import fused
from megatron_opdv.models.kernels.merge import blend
from megatron_opdv.models.kernels.segments import Spans

aten = torch.ops.aten


class KeysAndValues(NamedTuple):
    keys: Tensor
    values: Tensor


class DecodeSpans:
    """Which keys each query attends to. All layers share it, for as long as the batch keeps its rows.

    Args:
        prompt_lengths: The tokens of each prompt.
        response_counts: How many consecutive rows of the batch answer each prompt.
        capacity: The tokens that each response has room for.
        group_size: The query heads for each key head.
    """

    def __init__(
        self,
        prompt_lengths: list[int],
        response_counts: list[int],
        capacity: int,
        group_size: int,
        device: torch.device,
    ) -> None:
        rows = sum(response_counts)
        self.prompt_keys = Spans(prompt_lengths, device)
        self.queries_by_prompt = Spans([count * group_size for count in response_counts], device)
        self.response_keys = Spans([capacity] * rows, device)
        self.queries_by_response = Spans([group_size] * rows, device)


def decode_attention(
    q: Tensor, prompts: KeysAndValues, responses: KeysAndValues, lengths: Tensor, spans: DecodeSpans
) -> Tensor:
    """Attend to the prompts and to the responses so far.

    Args:
        q: [rows, heads, size].
        prompts: [tokens of all prompts, key heads, size].
        responses: [rows, capacity, key heads, size]. The unused part must be finite.
        lengths: The used tokens of each response, [rows] in int32. They are all equal.

    Returns:
        The output, like `q`.
    """
    rows, _, size = q.shape
    key_heads = prompts.keys.shape[1]
    folded = q.reshape(rows, key_heads, -1, size).transpose(1, 2).contiguous()
    own, own_lse = _attend_to_responses(folded, responses, lengths, spans)
    shared, shared_lse = flash_attention.attend(
        folded.flatten(0, 1), *prompts, spans.queries_by_prompt, spans.prompt_keys, False
    )
    return _merge_and_unfold(
        own, own_lse, shared.unflatten(0, (rows, -1)), shared_lse.unflatten(0, (rows, -1))
    )


@fused()
def _merge_and_unfold(own: Tensor, own_lse: Tensor, shared: Tensor, shared_lse: Tensor) -> Tensor:
    """From [rows, group, key heads, size] to [rows, heads, size]."""
    return blend(own, own_lse, shared, shared_lse).transpose(1, 2).flatten(1, 2)


def _attend_to_responses(
    folded: Tensor, responses: KeysAndValues, lengths: Tensor, spans: DecodeSpans
) -> tuple[Tensor, Tensor]:
    """The output, [rows, group, key heads, size] like `folded`, and its log-sum-exp."""
    if folded.is_cpu:  # where reading the length costs nothing
        length = int(lengths[0])
        keys, values = (cache[:, :length].transpose(1, 2) for cache in responses)
        out, lse = flash_attention.attend_batch(folded.transpose(1, 2), keys, values, False)
        return out.transpose(1, 2), lse.transpose(1, 2)
    if chosen.flash_decoding and flash_attention.has_flash(folded):
        return _by_flash_attention(folded, responses, lengths, spans)
    return _by_mask(folded, responses, lengths)


def _by_flash_attention(
    folded: Tensor, responses: KeysAndValues, lengths: Tensor, spans: DecodeSpans
) -> tuple[Tensor, Tensor]:
    out, lse, *_ = aten._flash_attention_forward(
        folded.flatten(0, 1),
        responses.keys.flatten(0, 1),
        responses.values.flatten(0, 1),
        *flash_attention.span_arguments(spans.queries_by_response, spans.response_keys),
        0.0,
        False,
        False,
        seqused_k=lengths,
    )
    return out.view_as(folded), lse.T.unflatten(0, folded.shape[:2])


def _by_mask(folded: Tensor, responses: KeysAndValues, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """The plain form, which reads each response's whole capacity."""
    capacity, _, size = responses.keys.shape[1:]
    scores = torch.einsum("rghd,rthd->rght", folded.float(), responses.keys.float()) * size**-0.5
    unused = torch.arange(capacity, device=folded.device) >= lengths[:, None]
    scores = scores.masked_fill(unused[:, None, None], -torch.inf)
    out = torch.einsum("rght,rthd->rghd", scores.softmax(-1), responses.values.float())
    return out.to(folded.dtype), scores.logsumexp(-1)
