"""Samples inside this process with transformers' model: one prefill for all the responses of a prompt."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForImageTextToText
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.utils import logging

from megatron_opdv.data.types import Prompt
from megatron_opdv.hub import HfModel
from megatron_opdv.rollout.protocol import Request, Response, Sampling, Weights


def model_inputs(model: Any, prompt: Prompt, features: Tensor | None = None) -> dict[str, Any]:
    """The keyword arguments of transformers' forward pass. With `features`, its vision encoder is skipped."""
    inputs: dict[str, Any] = {"input_ids": prompt.token_ids[None], **prompt.pixels}
    if hasattr(model.model, "rope_deltas"):
        # The model keeps the last prompt's M-RoPE offset, and would apply it to a prompt with no image.
        model.model.rope_deltas = None
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == model.config.image_token_id).long()
    if features is not None:
        del inputs["pixel_values"]
    inputs = {name: value.to(model.device) for name, value in inputs.items()}
    if features is not None:
        image = BaseModelOutputWithPooling(pooler_output=(features[0],))
        image.deepstack_features = [(level,) for level in features[1:]]
        inputs["mm_encoder_outputs"] = {"image": image}
    return inputs


class EmbeddedEngine:
    def __init__(
        self, hf_model: HfModel, device: str | torch.device = "cpu", dtype: torch.dtype = torch.float32
    ) -> None:
        assert hf_model.tensor_files
        logging.disable_progress_bar()
        self.model = AutoModelForImageTextToText.from_pretrained(
            hf_model.folder, dtype=dtype, use_safetensors=True, trust_remote_code=False
        )
        self.model.to(device).eval().requires_grad_(False)
        self._end_ids = set(hf_model.end_ids)
        self._banned = torch.tensor(hf_model.banned_ids, device=device)

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Response]]:
        return [self._answer(request, sampling) for request in requests]

    @torch.no_grad()
    def update_weights(self, weights: Weights, version: int) -> None:
        for name, tensor in weights:
            self.model.get_parameter(name).copy_(tensor)

    def close(self) -> None:
        del self.model

    def _answer(self, request: Request, sampling: Sampling) -> list[Response]:
        inputs = model_inputs(self.model, request.prompt, request.features)
        output = self.model(**inputs, use_cache=True, logits_to_keep=1)
        generator = torch.Generator().manual_seed(request.seed)
        ids: list[list[int]] = [[] for _ in range(sampling.n)]
        logprobs: list[list[float]] = [[] for _ in range(sampling.n)]
        # Responses that are equal so far share one row of the batch and of the cache.
        row_of = dict.fromkeys(range(sampling.n), 0)
        for position in range(sampling.max_tokens):
            scores = output.logits[:, -1].float().log_softmax(-1)[list(row_of.values())]
            draws = torch.rand(sampling.n, generator=generator, dtype=torch.float64)[list(row_of)]
            tokens = self._choose(scores, draws.to(scores.device), sampling.temperature)
            branches: dict[tuple[int, int], int] = {}
            chosen = zip(tokens[:, 0].tolist(), scores.gather(1, tokens)[:, 0].tolist(), strict=True)
            for (response, row), (token, logprob) in zip(list(row_of.items()), chosen, strict=True):
                ids[response].append(token)
                logprobs[response].append(logprob)
                if token in self._end_ids:
                    del row_of[response]
                else:
                    row_of[response] = branches.setdefault((row, token), len(branches))
            if not branches or position + 1 == sampling.max_tokens:
                break
            parents, next_ids = torch.tensor(list(branches), device=scores.device).T
            if parents.tolist() != list(range(len(output.logits))):
                output.cache.reorder_cache(parents)
            output = self.model(input_ids=next_ids[:, None], cache=output.cache, use_cache=True)
        return [Response(tuple(ids[i]), tuple(logprobs[i]), truncated=i in row_of) for i in range(sampling.n)]

    def _choose(self, scores: Tensor, draws: Tensor, temperature: float) -> Tensor:
        scores = scores.index_fill(1, self._banned, -torch.inf)
        if temperature == 0:
            return scores.argmax(-1, keepdim=True)
        mass = (scores / temperature).softmax(-1).cumsum(-1, dtype=torch.float64)
        # Non-finite weights must show as a non-finite gradient, not as an index out of range.
        return torch.searchsorted(mass, draws[:, None] * mass[:, -1:], right=True).clamp_(
            max=mass.shape[1] - 1
        )
