"""Scores responses with transformers' model, and measures where their attention goes.

The prompt is prefilled once by the model's fused attention, which forms no matrix. Only the responses' rows
of the attention matrix are ever computed, a few at a time.
"""

import copy
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from megatron_opdv.data.types import Prompt
from megatron_opdv.errors import UserError
from megatron_opdv.rollout import hf_decoding

CHUNK_TOKENS = 64  # response tokens whose attention weights, or logits, exist at once
_IMPLEMENTATION = "opdv_attention_ratio"  # the name under which transformers knows our attention


@dataclass(frozen=True)
class ResponseScore:
    """What the model makes of one response after one prompt."""

    logprobs: Tensor  # [response tokens]
    ratio: float  # the Modality-Balance Attention Ratio: attention on visual tokens over that on all others


def softmax_layers(config: Any, chosen: Collection[int] | None = None) -> list[int]:
    """Return the indices of the layers whose attention is measured, ascending from 0.

    Args:
        config: The model's transformers config.
        chosen: The value of --layers. By default, all layers that have an attention matrix.

    Raises:
        UserError: If a chosen layer has no softmax attention.
    """
    text_config = config.text_config
    layer_types = getattr(text_config, "layer_types", None)
    if layer_types:
        layers = [index for index, kind in enumerate(layer_types) if kind != "linear_attention"]
    else:
        layers = list(range(text_config.num_hidden_layers))
    if not chosen:
        return layers
    unsupported = set(chosen) - set(layers)
    if unsupported:
        choices = " ".join(map(str, layers))
        raise UserError(
            f"--layers: layer {min(unsupported)} has no softmax attention. Choose from {choices}."
        )
    return sorted(set(chosen))


class Prefill(hf_decoding.Prefill):
    """A prefilled prompt that also scores responses, and measures their attention."""

    def __init__(self, model: Any, prompt: Prompt) -> None:
        """Run `prompt` through transformers' `model`, keep its cache, and mark its image tokens."""
        super().__init__(model, prompt)
        is_visual = prompt.token_ids == model.config.image_token_id
        self._is_visual = is_visual.to(model.device)  # [prompt tokens]

    @torch.no_grad()
    def score(self, responses: Sequence[Sequence[int]], layers: Collection[int]) -> list[ResponseScore]:
        """Return each response's log-probabilities and attention ratio. Equal responses are scored once.

        Args:
            responses: Token ids.
            layers: The indices of the layers whose attention counts.
        """
        scores = {}
        for response in map(tuple, responses):
            if response not in scores:
                scores[response] = self._score_one(response, layers)
        return [scores[tuple(response)] for response in responses]

    def _score_one(self, response: Sequence[int], layers: Collection[int]) -> ResponseScore:
        """Run one response after the prompt, and return its log-probabilities and attention ratio.

        The ratio is its attention on image tokens over that on all other tokens, summed over `layers`.
        """
        ids = torch.tensor(response, device=self._model.device)
        cache = copy.deepcopy(self._cache)  # a recurrent layer's state cannot be wound back
        meter = _AttentionMeter(self._is_visual, layers)
        with _using_attention(self._model, meter):
            hidden = self._extend(cache, ids)

        # Each token is predicted from the hidden state before it.
        previous_hidden = torch.cat([self._last_hidden, hidden[:-1]])
        logprobs = []
        for states, tokens in zip(previous_hidden.split(CHUNK_TOKENS), ids.split(CHUNK_TOKENS), strict=True):
            all_logprobs = self._logprobs(states)
            logprobs.append(all_logprobs.gather(1, tokens[:, None])[:, 0])
        return ResponseScore(torch.cat(logprobs).cpu(), meter.ratio())


class _AttentionMeter:
    """An attention function for transformers that also sums its weights, on visual tokens and on others."""

    def __init__(self, is_visual: Tensor, layers: Collection[int]) -> None:
        """Start both sums at 0. `is_visual` marks the prompt's image tokens; only `layers` are counted."""
        self._is_visual = is_visual  # [prompt tokens]
        self._layers = layers
        self._on_visual = torch.zeros((), dtype=torch.float64, device=is_visual.device)
        self._on_others = torch.zeros_like(self._on_visual)

    def ratio(self) -> float:
        """Return the attention on visual tokens so far, divided by that on all other tokens."""
        return (self._on_visual / self._on_others).item()

    def __call__(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Any,
        scaling: float,
        sliding_window: int | None = None,
        **_: Any,
    ) -> tuple[Tensor, None]:
        """Compute one layer's causal attention of a response over the prompt and itself.

        Args:
            module: The layer's attention module.
            query: [1, heads, response tokens, head size].
            key: [1, KV heads, prompt and response tokens, head size]. A sliding layer lacks the earliest.
            value: Shaped as `key`.
            mask: Not used; the causal mask comes from the positions.
            scaling: The factor of the scores.
            sliding_window: If set, a token sees only so many, itself included.

        Returns:
            The output [1, response tokens, heads, head size], and None in place of the weights.
        """
        heads = query.shape[1]
        head_size = query.shape[3]
        kv_heads, length = key.shape[1:3]
        keys = key[0].float().mT
        values = value[0].float()
        end = len(self._is_visual) + query.shape[2]
        key_positions = torch.arange(end - length, end, device=key.device)
        query_positions = key_positions[-query.shape[2] :]

        query_chunks = query[0].split(CHUNK_TOKENS, dim=1)
        outputs = []
        for queries, positions in zip(query_chunks, query_positions.split(CHUNK_TOKENS), strict=True):
            # Query heads that share a key head are stacked as rows, so the keys need no copy.
            stacked_queries = queries.float().reshape(kv_heads, -1, head_size)
            scores = (stacked_queries @ keys).view(heads, len(positions), length)
            scores.mul_(scaling)
            scores.masked_fill_(key_positions > positions[:, None], -torch.inf)
            if sliding_window:
                scores.masked_fill_(key_positions <= positions[:, None] - sliding_window, -torch.inf)
            weights = scores.softmax(-1)
            if module.layer_idx in self._layers:
                self._add(weights, first_key=end - length)
            output = weights.view(kv_heads, -1, length) @ values
            outputs.append(output.view(heads, len(positions), -1))
        by_token = torch.cat(outputs, dim=1).transpose(0, 1)
        return by_token[None].to(query.dtype).contiguous(), None

    def _add(self, weights: Tensor, first_key: int) -> None:
        """Add attention weights [heads, queries, keys] to the two sums, given the first key's position."""
        by_key = weights.sum((0, 1)).double()
        is_visual = self._is_visual[first_key:]
        on_visual = by_key[: len(is_visual)][is_visual].sum()
        self._on_visual += on_visual
        self._on_others += by_key.sum() - on_visual


@contextmanager
def _using_attention(model: Any, attention: _AttentionMeter) -> Iterator[None]:
    """Within the block, the model's text layers compute their attention with `attention`."""
    AttentionInterface.register(_IMPLEMENTATION, attention)
    original = model.config.text_config._attn_implementation
    model.set_attn_implementation({"text_config": _IMPLEMENTATION})
    try:
        yield
    finally:
        model.set_attn_implementation({"text_config": original})
