"""Runs transformers' own model on one prompt at a time, where an engine's responses are not enough."""

import copy
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForImageTextToText
from transformers.utils import logging

from megatron_opdv.data.types import Prompt
from megatron_opdv.loss.products import cap_logits_
from megatron_opdv.models.hub import HfModel
from megatron_opdv.rollout.protocol import Response


def load_model(folder: Path, device: str, dtype: torch.dtype) -> Any:
    """Load transformers' own model from a Hugging Face folder, for inference."""
    logging.disable_progress_bar()
    model = AutoModelForImageTextToText.from_pretrained(
        folder, dtype=dtype, use_safetensors=True, trust_remote_code=False
    )
    return model.to(device).eval()


def model_inputs(model: Any, prompt: Prompt) -> dict[str, Tensor]:
    """Return a prompt as the keyword arguments of transformers' forward pass, with a batch size of 1.

    It also resets the M-RoPE offset that the model keeps from its last prompt. Models that take token type
    ids get 1 for an image token and 0 for text.
    """
    inputs = {"input_ids": prompt.token_ids[None], **prompt.pixels}
    if hasattr(model.model, "rope_deltas"):
        # The model keeps the last prompt's M-RoPE offset, and would apply it to a prompt with no image.
        model.model.rope_deltas = None
    is_visual = inputs["input_ids"] == model.config.image_token_id
    for name in inspect.signature(model.forward).parameters.keys() & {"mm_token_type_ids", "token_type_ids"}:
        inputs[name] = is_visual.long()
    return {name: value.to(model.device) for name, value in inputs.items()}


def _served_masks(model: Any, inputs: dict[str, Tensor]) -> dict[str, Tensor] | None:
    """Return a prompt's attention masks as training has them, or None if the model makes those itself.

    The unified Gemma 4's forward pass would let an image attend both ways outside its sliding layers too.
    """
    if model.config.model_type != "gemma4_unified":
        return None
    embeddings = model.get_input_embeddings()(inputs["input_ids"])
    token_types = inputs["mm_token_type_ids"]
    return model.create_masks_for_generate(model.config, embeddings, None, None, None, token_types)


class Prefill:
    """A prompt's KV cache in transformers' model, from which responses are scored and decoded.

    Use it before the model prefills another prompt, as the model keeps only the last one's position offset.
    """

    @torch.no_grad()
    def __init__(self, model: Any, prompt: Prompt) -> None:
        inputs = model_inputs(model, prompt)
        output = model.model(**inputs, attention_mask=_served_masks(model, inputs), use_cache=True)
        self._model = model
        self._last_hidden = output.last_hidden_state[0, -1:].clone()  # [1, hidden size]
        self._cache = output.cache

    @torch.no_grad()
    def answer(self, hf_model: HfModel, max_tokens: int) -> Response:
        """Decode the greedy response from a copy of the cache, until an end token or `max_tokens`.

        `hf_model` names the end tokens, and the tokens that are never drawn. Reusing this prefill saves
        encoding the images again in a rollout engine.
        """
        cache = copy.deepcopy(self._cache)
        hidden = self._last_hidden
        ids = []
        while True:
            logits = self._model.lm_head(hidden)
            logits[:, list(hf_model.banned_ids)] = -torch.inf
            token = logits.argmax(-1)
            ids.append(int(token))
            ended = ids[-1] in hf_model.end_ids
            if ended or len(ids) == max_tokens:
                return Response(tuple(ids), truncated=not ended)
            hidden = self._extend(cache, token)

    @torch.no_grad()
    def distributions(self, response: Sequence[int]) -> Tensor:
        """Return the float32 log-probabilities before each of a response's tokens, [tokens, vocabulary]."""
        ids = torch.tensor(response, device=self._model.device)
        hidden = self._extend(copy.deepcopy(self._cache), ids)
        previous_hidden = torch.cat([self._last_hidden, hidden[:-1]])
        return self._logprobs(previous_hidden)

    def _logprobs(self, hidden: Tensor) -> Tensor:
        """From hidden states, [tokens, hidden size], to float32 log-probabilities, [tokens, vocabulary]."""
        cap = getattr(self._model.config.text_config, "final_logit_softcapping", None)
        return cap_logits_(self._model.lm_head(hidden).float(), cap).log_softmax(-1)

    def _extend(self, cache: Any, ids: Tensor) -> Tensor:
        """Append the tokens `ids` to `cache`, and return their hidden states [tokens, hidden size]."""
        output = self._model.model(input_ids=ids[None], cache=cache, use_cache=True)
        return output.last_hidden_state[0]
