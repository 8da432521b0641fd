"""Scores responses with transformers' model, and measures where their attention goes.

The prompt is prefilled once by the model's fused attention, which forms no matrix. Only the responses' rows
of the attention matrix are ever computed, a few at a time.
"""

import copy
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForImageTextToText
from transformers.utils import logging

from megatron_opdv.data.types import Prompt
from megatron_opdv.errors import UserError
from megatron_opdv.models.hub import HfModel
from megatron_opdv.rollout.protocol import Response

ROWS = 64  # of an attention matrix, or of the logits, at a time
_NAME = "opdv_attention_ratio"


@dataclass(frozen=True)
class Reading:
    logprobs: Tensor  # [response tokens]
    ratio: float  # attention on visual tokens over attention on all other tokens


def softmax_layers(config: Any, chosen: Collection[int] | None = None) -> list[int]:
    """The layers that have an attention matrix, counted from 0; or those of them that the user chose."""
    text = config.text_config
    kinds = getattr(text, "layer_types", None) or ["full_attention"] * text.num_hidden_layers
    layers = [index for index, kind in enumerate(kinds) if kind == "full_attention"]
    if lacking := sorted(set(chosen or ()) - set(layers)):
        raise UserError(
            f"--layers: layer {lacking[0]} has no softmax attention. "
            f"Choose from {' '.join(map(str, layers))}."
        )
    return sorted(set(chosen)) if chosen else layers


def load_model(folder: Path, device: str, dtype: torch.dtype) -> Any:
    logging.disable_progress_bar()
    options = {"dtype": dtype, "use_safetensors": True, "trust_remote_code": False}
    return AutoModelForImageTextToText.from_pretrained(folder, **options).to(device).eval()


def model_inputs(model: Any, prompt: Prompt) -> dict[str, Tensor]:
    inputs = {"input_ids": prompt.token_ids[None], **prompt.pixels}
    if hasattr(model.model, "rope_deltas"):
        # The model keeps the last prompt's M-RoPE offset, and would apply it to a prompt with no image.
        model.model.rope_deltas = None
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == model.config.image_token_id).long()
    return {name: value.to(model.device) for name, value in inputs.items()}


class Prefill:
    """A prompt that the model has read once, its images included. Use it before the model reads another."""

    @torch.no_grad()
    def __init__(self, model: Any, prompt: Prompt) -> None:
        inputs = model_inputs(model, prompt)
        output = model.model(**inputs, use_cache=True)
        self._model, self._last, self._cache = model, output.last_hidden_state[0, -1:].clone(), output.cache
        self._visual = inputs["input_ids"][0] == model.config.image_token_id

    @torch.no_grad()
    def read(self, responses: Sequence[Sequence[int]], layers: Collection[int]) -> list[Reading]:
        """Each response's log-probabilities and Modality-Balance Attention Ratio after this prompt."""
        readings = {}
        for response in dict.fromkeys(map(tuple, responses)):
            ids = torch.tensor(response, device=self._model.device)
            with _measuring(self._model, self._visual, layers) as mass:
                # A copy, as a recurrent layer's state cannot be wound back.
                hidden = self._extend(copy.deepcopy(self._cache), ids)
            before = torch.cat([self._last, hidden[:-1]])
            logprobs = [
                self._model.lm_head(states).float().log_softmax(-1).gather(1, tokens[:, None])[:, 0]
                for states, tokens in zip(before.split(ROWS), ids.split(ROWS), strict=True)
            ]
            readings[response] = Reading(torch.cat(logprobs).cpu(), (mass[0] / mass[1]).item())
        return [readings[tuple(response)] for response in responses]

    @torch.no_grad()
    def answer(self, hf_model: HfModel, max_tokens: int) -> Response:
        """The greedy response. An engine would have to encode the images again to give it."""
        cache, hidden, ids = copy.deepcopy(self._cache), self._last, []
        while True:
            logits = self._model.lm_head(hidden)
            logits[:, list(hf_model.banned_ids)] = -torch.inf
            token = logits.argmax(-1)
            ids.append(int(token))
            if ids[-1] in hf_model.end_ids or len(ids) == max_tokens:
                return Response(tuple(ids), truncated=ids[-1] not in hf_model.end_ids)
            hidden = self._extend(cache, token)

    def _extend(self, cache: Any, ids: Tensor) -> Tensor:
        return self._model.model(input_ids=ids[None], cache=cache, use_cache=True).last_hidden_state[0]


@contextmanager
def _measuring(model: Any, visual: Tensor, layers: Collection[int]) -> Iterator[Tensor]:
    """Swaps in an attention that also sums its weights into [on visual tokens, on all others]."""
    mass = torch.zeros(2, dtype=torch.float64, device=visual.device)

    def attend(
        module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, scaling: float, **_: Any
    ) -> tuple[Tensor, None]:
        places = torch.arange(key.shape[2], device=key.device)
        keys, values = key[0].float().mT, value[0].float()
        outputs = []
        for rows, own in zip(query[0].split(ROWS, 1), places[len(visual) :].split(ROWS), strict=True):
            # Query heads that share a key head are stacked as rows, so the keys need no copy.
            scores = (rows.float().reshape(len(keys), -1, rows.shape[-1]) @ keys).view(*rows.shape[:2], -1)
            weights = scores.mul_(scaling).masked_fill_(places > own[:, None], -torch.inf).softmax(-1)
            if module.layer_idx in layers:
                received = weights.sum((0, 1)).double()
                on_visual = received[: len(visual)][visual].sum()
                mass.add_(torch.stack([on_visual, received.sum() - on_visual]))
            outputs.append((weights.view(len(keys), -1, len(places)) @ values).view(*rows.shape[:2], -1))
        return torch.cat(outputs, 1).transpose(0, 1)[None].to(query.dtype).contiguous(), None

    AttentionInterface.register(_NAME, attend)
    usual = model.config.text_config._attn_implementation
    model.set_attn_implementation({"text_config": _NAME})
    try:
        yield mass
    finally:
        model.set_attn_implementation({"text_config": usual})
