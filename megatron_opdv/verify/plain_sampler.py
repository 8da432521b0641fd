"""The first release's sampler, on transformers' model: the embedded engine's oracle and speed baseline."""

from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForImageTextToText
from transformers.utils import logging

from megatron_opdv.data.types import Prompt
from megatron_opdv.models.hub import HfModel
from megatron_opdv.rollout.protocol import Request, Response, Sampling

_BATCH_TOKENS = 8192  # of keys and values, for prompts that share a batch
# Not cuDNN's, which plans again for every length, and so for every token.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def batches(requests: Sequence[Request], sampling: Sampling) -> Iterator[tuple[int, ...]]:
    """The places of requests that are answered together: short ones of one shape, which need no padding."""
    alike: dict[str, list[int]] = {}
    for place, request in enumerate(requests):
        prompt = request.prompt
        grids = prompt.pixels["image_grid_thw"].tolist() if "image_grid_thw" in prompt.pixels else None
        shapes = [tuple(tensor.shape) for tensor in (prompt.token_ids, *prompt.pixels.values())]
        alike.setdefault(str((shapes, grids)), []).append(place)
    for places in alike.values():
        tokens = sampling.n * (len(requests[places[0]].prompt.token_ids) + sampling.max_tokens)
        yield from batched(places, max(1, _BATCH_TOKENS // tokens))


def model_inputs(model: Any, prompt: Prompt) -> dict[str, Any]:
    """The keyword arguments of transformers' forward pass."""
    inputs: dict[str, Any] = {"input_ids": prompt.token_ids.view(-1, prompt.token_ids.shape[-1])}
    inputs |= prompt.pixels
    if hasattr(model.model, "rope_deltas"):
        # The model keeps the last prompt's M-RoPE offset, and would apply it to a prompt with no image.
        model.model.rope_deltas = None
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == model.config.image_token_id).long()
    return {name: value.to(model.device) for name, value in inputs.items()}


class PlainSampler:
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
        drawn: dict[int, list[Response]] = {}
        with sdpa_kernel(_ATTENTION):
            for places in batches(requests, sampling):
                answers = self._answer([requests[place] for place in places], sampling)
                drawn.update(zip(places, answers, strict=True))
        return [drawn[place] for place in range(len(requests))]

    def _prefill(self, requests: Sequence[Request]) -> Any:
        prompts, first = [request.prompt for request in requests], requests[0].prompt
        pixels = {name: torch.cat([prompt.pixels[name] for prompt in prompts]) for name in first.pixels}
        stacked = Prompt(first.view, torch.stack([prompt.token_ids for prompt in prompts]), pixels)
        inputs = model_inputs(self.model, stacked)
        output = self.model(**inputs, use_cache=True, logits_to_keep=1)
        if getattr(self.model.model, "rope_deltas", None) is not None:
            # Equal for prompts of one shape; a single one fits a batch of any size.
            self.model.model.rope_deltas = self.model.model.rope_deltas[:1]
        return output

    def _answer(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Response]]:
        output, count = self._prefill(requests), len(requests) * sampling.n
        generators = [torch.Generator().manual_seed(request.seed) for request in requests]
        ids: list[list[int]] = [[] for _ in range(count)]
        logprobs: list[list[float]] = [[] for _ in range(count)]
        # Responses that are equal so far share one row of the batch and of the cache.
        row_of = {response: response // sampling.n for response in range(count)}
        for position in range(sampling.max_tokens):
            scores = output.logits[:, -1].float().log_softmax(-1)[list(row_of.values())]
            draws = torch.cat(
                [torch.rand(sampling.n, generator=each, dtype=torch.float64) for each in generators]
            )
            tokens = self._choose(scores, draws[list(row_of)].to(scores.device), sampling.temperature)
            branches: dict[tuple[int, int], int] = {}
            chosen = torch.cat([tokens.double(), scores.gather(1, tokens).double()], 1).tolist()
            for (response, row), (token, logprob) in zip(list(row_of.items()), chosen, strict=True):
                ids[response].append(int(token))
                logprobs[response].append(logprob)
                if token in self._end_ids:
                    del row_of[response]
                else:
                    row_of[response] = branches.setdefault((row, int(token)), len(branches))
            if not branches or position + 1 == sampling.max_tokens:
                break
            parents, next_ids = torch.tensor(list(branches), device=scores.device).T
            if [parent for parent, _ in branches] != list(range(len(output.logits))):
                output.cache.reorder_cache(parents)
            output = self.model(input_ids=next_ids[:, None], cache=output.cache, use_cache=True)
        responses = [Response(tuple(ids[i]), tuple(logprobs[i]), truncated=i in row_of) for i in range(count)]
        return [list(group) for group in batched(responses, sampling.n)]

    def _choose(self, scores: Tensor, draws: Tensor, temperature: float) -> Tensor:
        scores = scores.index_fill(1, self._banned, -torch.inf)
        if temperature == 0:
            return scores.argmax(-1, keepdim=True)
        mass = (scores / temperature).softmax(-1).cumsum(-1, dtype=torch.float64)
        # Non-finite weights must show as a non-finite gradient, not as an index out of range.
        return torch.searchsorted(mass, draws[:, None] * mass[:, -1:], right=True).clamp_(
            max=mass.shape[1] - 1
        )
