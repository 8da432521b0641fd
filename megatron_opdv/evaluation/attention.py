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
from megatron_opdv.rollout.embedded import model_inputs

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


@torch.no_grad()
def encode_images(model: Any, prompt: Prompt) -> Tensor:
    """A request's `features`, so that sampling and reading share one pass of the vision encoder."""
    output = model.model.get_image_features(
        **{k: v.to(model.device) for k, v in prompt.pixels.items()}, return_dict=True
    )
    levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
    return torch.stack([torch.cat(tuple(images)) for images in levels])


@torch.no_grad()
def read_responses(
    model: Any,
    prompt: Prompt,
    responses: Sequence[Sequence[int]],
    layers: Collection[int],
    features: Tensor | None = None,
) -> list[Reading]:
    """Each response's log-probabilities and Modality-Balance Attention Ratio after this prompt."""
    inputs = model_inputs(model, prompt, features)
    prefill = model.model(**inputs, use_cache=True)
    last, cache = prefill.last_hidden_state[0, -1:].clone(), prefill.cache
    del prefill
    visual = inputs["input_ids"][0] == model.config.image_token_id
    readings = {}
    for response in dict.fromkeys(map(tuple, responses)):
        ids = torch.tensor(response, device=model.device)
        with _measuring(model, visual, layers) as mass:
            # A copy, as a recurrent layer's state cannot be wound back.
            hidden = model.model(
                input_ids=ids[None], cache=copy.deepcopy(cache), use_cache=True
            ).last_hidden_state
        before = torch.cat([last, hidden[0, :-1]])
        logprobs = [
            model.lm_head(states).float().log_softmax(-1).gather(1, tokens[:, None])[:, 0]
            for states, tokens in zip(before.split(ROWS), ids.split(ROWS), strict=True)
        ]
        readings[response] = Reading(torch.cat(logprobs).cpu(), (mass[0] / mass[1]).item())
    return [readings[tuple(response)] for response in responses]


@contextmanager
def _measuring(model: Any, visual: Tensor, layers: Collection[int]) -> Iterator[Tensor]:
    """Within it, the text model's attention adds to [mass on visual tokens, mass on the others]."""
    mass = torch.zeros(2, dtype=torch.float64, device=visual.device)

    def attend(
        module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, scaling: float, **_: Any
    ) -> tuple[Tensor, None]:
        places = torch.arange(key.shape[2], device=key.device)
        keys, values = key[0].float().mT, value[0].float()
        outputs = []
        for rows, own in zip(query[0].split(ROWS, 1), places[len(visual) :].split(ROWS), strict=True):
            # Heads that share a key head stand one below the other, so that no key is repeated.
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
