"""Attention for one new token of each response, over its prompt's cached keys and its own.

The query heads that share a key head are folded into as many tokens, so that each key is read once.
Nothing here depends on a length that the host knows and that changes from token to token.

A "row" is one response in the batch. A prompt's keys are cached once for all its responses, so attention
to the prompt and to the response are two calls, merged by their log-sum-exps (`lse`). `reach` is for a
sliding window, whose cache holds each prompt's keys last first, so that those in the window come first.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from megatron_opdv.models.kernels import flash_attention
from megatron_opdv.models.kernels.choice import chosen
from megatron_opdv.models.kernels.fusion import fused
from megatron_opdv.models.kernels.merge import merge_outputs
from megatron_opdv.models.kernels.segments import Spans

aten = torch.ops.aten


class KeysAndValues(NamedTuple):
    """One layer's cached keys and values, both [..., key heads, head size]."""

    keys: Tensor
    values: Tensor


class DecodeSpans:
    """Which keys each query attends to. All layers share it, for as long as the batch keeps its rows.

    Args:
        prompt_lengths: The tokens of each prompt.
        response_counts: How many consecutive rows of the batch answer each prompt.
        capacity: The most tokens that each response's cache holds.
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
    q: Tensor,
    prompts: KeysAndValues,
    responses: KeysAndValues,
    lengths: Tensor,
    spans: DecodeSpans,
    reach: Tensor | None = None,
) -> Tensor:
    """Attend to the prompts and to the responses so far.

    Args:
        q: [rows, heads, head size].
        prompts: [tokens of all prompts, key heads, head size].
        responses: [rows, capacity, key heads, head size]. The unused part must be finite.
        lengths: The used tokens of each response, [rows] in int32. They are all equal.
        spans: Which rows answer which prompt.
        reach: [1] in int32. If given, at most the first so many keys of each prompt count; below 1, none do.

    Returns:
        The output, like `q`.
    """
    rows, _, head_size = q.shape
    key_heads = prompts.keys.shape[1]
    # The query heads that share a key head become as many query tokens, so that each key is read once:
    # [rows, group size, key heads, head size].
    folded = q.reshape(rows, key_heads, -1, head_size).transpose(1, 2).contiguous()

    response_out, response_lse = _attend_to_responses(folded, responses, lengths, spans)
    prompt_out, prompt_lse = _attend_to_prompts(folded.flatten(0, 1), prompts, spans, reach)
    prompt_out = prompt_out.unflatten(0, (rows, -1))
    prompt_lse = prompt_lse.unflatten(0, (rows, -1))
    return _merge_and_unfold(response_out, response_lse, prompt_out, prompt_lse)


@fused()
def _merge_and_unfold(
    response_out: Tensor, response_lse: Tensor, prompt_out: Tensor, prompt_lse: Tensor
) -> Tensor:
    """Merge two outputs of [rows, group size, key heads, head size] into one of [rows, heads, head size]."""
    merged = merge_outputs(response_out, response_lse, prompt_out, prompt_lse)
    return merged.transpose(1, 2).flatten(1, 2)


def _attend_to_prompts(
    queries: Tensor, prompts: KeysAndValues, spans: DecodeSpans, reach: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Attend from `queries`, [rows * group size, key heads, head size], to their prompts' keys in `reach`.

    Returns:
        The output, like `queries`, and its log-sum-exp.
    """
    if reach is None:
        return flash_attention.attend(
            queries, prompts.keys, prompts.values, spans.queries_by_prompt, spans.prompt_keys, causal=False
        )
    # With a sliding window, only the first `reach` cached keys of each prompt count. The kernels need at
    # least one, so if none counts, a log-sum-exp of -inf removes the result when it is merged.
    lengths = torch.minimum(spans.prompt_keys.offsets.diff(), reach.clamp(min=1))
    if _uses_flash(queries):
        out, lse = _attend_with_flash(queries, prompts, lengths, spans.queries_by_prompt, spans.prompt_keys)
    else:
        out, lse = _attend_prompt_by_prompt(queries, prompts, lengths, spans)
    return out, lse.masked_fill(reach < 1, -torch.inf)


def _attend_prompt_by_prompt(
    queries: Tensor, prompts: KeysAndValues, lengths: Tensor, spans: DecodeSpans
) -> tuple[Tensor, Tensor]:
    """`_attend_to_prompts` without FlashAttention 2, over the first `lengths` [prompts] keys of each."""
    by_prompt = zip(
        queries.split(spans.queries_by_prompt.lengths),
        prompts.keys.split(spans.prompt_keys.lengths),
        prompts.values.split(spans.prompt_keys.lengths),
        lengths.split(1),
        strict=True,
    )
    attend = _attend_on_cpu if queries.is_cpu else _attend_with_mask
    outs = []
    lses = []
    for own_queries, keys, values, length in by_prompt:
        out, lse = attend(own_queries[None], KeysAndValues(keys[None], values[None]), length)
        outs.append(out[0])
        lses.append(lse[0])
    return torch.cat(outs), torch.cat(lses)


def _attend_to_responses(
    folded: Tensor, responses: KeysAndValues, lengths: Tensor, spans: DecodeSpans
) -> tuple[Tensor, Tensor]:
    """Attend from each row's queries to the first `lengths` keys of its own response.

    Returns:
        The output, [rows, group size, key heads, head size] like `folded`, and its log-sum-exp.
    """
    if folded.is_cpu:
        return _attend_on_cpu(folded, responses, lengths)
    if not _uses_flash(folded):
        return _attend_with_mask(folded, responses, lengths)
    cache = KeysAndValues(responses.keys.flatten(0, 1), responses.values.flatten(0, 1))
    out, lse = _attend_with_flash(
        folded.flatten(0, 1), cache, lengths, spans.queries_by_response, spans.response_keys
    )
    return out.view_as(folded), lse.unflatten(0, folded.shape[:2])


def _uses_flash(queries: Tensor) -> bool:
    """Return whether FlashAttention 2 passed the start-up check for decoding, and takes these queries."""
    return chosen.flash_decoding and flash_attention.can_use_flash(queries)


def _attend_on_cpu(folded: Tensor, responses: KeysAndValues, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """`_attend_to_responses` on a slice of the caches. On a CPU, reading their length costs nothing."""
    length = int(lengths[0])
    keys = responses.keys[:, :length].transpose(1, 2)
    values = responses.values[:, :length].transpose(1, 2)
    out, lse = flash_attention.attend_batch(folded.transpose(1, 2), keys, values, causal=False)
    return out.transpose(1, 2), lse.transpose(1, 2)


def _attend_with_flash(
    q: Tensor, cache: KeysAndValues, lengths: Tensor, queries: Spans, keys: Spans
) -> tuple[Tensor, Tensor]:
    """Attend to the first `lengths` keys of each span. FlashAttention 2 reads those on the device."""
    out, lse, *_ = aten._flash_attention_forward(
        q,
        cache.keys,
        cache.values,
        *flash_attention.span_arguments(queries, keys),
        0.0,  # dropout_p
        False,  # is_causal
        False,  # return_debug_mask
        seqused_k=lengths,
    )
    return out, lse.T


def _attend_with_mask(folded: Tensor, responses: KeysAndValues, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """`_attend_to_responses` in plain PyTorch, which reads each response's whole capacity."""
    _, capacity, _, head_size = responses.keys.shape
    # r: row, g: query of a group, h: key head, t: cached token, d: channel of a head.
    scores = torch.einsum("rghd,rthd->rght", folded.float(), responses.keys.float()) * head_size**-0.5
    unused = torch.arange(capacity, device=folded.device) >= lengths[:, None]
    scores = scores.masked_fill(unused[:, None, None], -torch.inf)
    out = torch.einsum("rght,rthd->rghd", scores.softmax(-1), responses.values.float())
    return out.to(folded.dtype), scores.logsumexp(-1)
