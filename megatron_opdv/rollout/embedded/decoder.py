"""Runs a model's stages for the engine, and draws tokens from its logits."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from megatron_opdv.data.types import Prompt
from megatron_opdv.loss.products import write_logits
from megatron_opdv.models.vlm import VisionLanguageModel
from megatron_opdv.rollout.embedded.cache import Decoding, Prefill
from megatron_opdv.rollout.protocol import Sampling

type Encode = Callable[[VisionLanguageModel, Sequence[Prompt]], Tensor | None]

PREFILL_TOKENS = 4096  # in one pass; a longer prompt goes alone
LOGIT_ROWS = 128  # at a time


class Decoder:
    def __init__(self, model: VisionLanguageModel, banned: Sequence[int], encode: Encode) -> None:
        self._model, self._dims, self._device, self._encode = model, model.dims, model.device, encode
        self._banned = self.upload(torch.tensor(banned))

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device, non_blocking=True)

    def prefill(self, prompts: list[Prompt]) -> tuple[Decoding, Tensor, Tensor]:
        """Their cache; and of each, the hidden state of its last token and the position of the next."""
        model, cache, lasts, following = self._model, Prefill(), [], []
        for chunk in _chunks(prompts):
            ids, places = torch.cat([each.token_ids for each in chunk]), [*map(model.family.positions, chunk)]
            lengths = [len(each.token_ids) for each in chunk]
            cache.start(lengths, self._device)
            visual = self._encode(model, chunk) if model.pre_process else None
            rows = self.upload((ids == model.family.config.image_token_id).nonzero()[:, 0])
            hidden = self._forward(
                self.upload(ids), self.upload(torch.cat(places, dim=1)), cache, rows, visual
            )
            lasts.append(hidden.index_select(0, self.upload(torch.tensor(lengths).cumsum(0) - 1)))
            following += [int(each.max()) + 1 for each in places]
        decoding = Decoding(cache, [len(each.token_ids) for each in prompts], self._device)
        return decoding, torch.cat(lasts), self.upload(torch.tensor(following))

    def advance(self, cache: Decoding, tokens: Tensor, starts: Tensor) -> Tensor:
        """The hidden states after one more token of each response, whose first had the position `starts`."""
        hidden = self._forward(tokens, (starts + cache.length).expand(3, -1), cache)
        cache.length += 1
        return hidden

    def serve_others(self) -> None:
        """In lockstep, pass one token through for as long as another replica needs this one's experts."""
        while self._model.agree(0) == [1]:
            cache, ids = Prefill(), self.upload(torch.zeros(1, dtype=torch.long))
            cache.start([1], self._device)
            self._run(ids, ids.expand(3, -1), cache)

    def draw(self, hidden: Tensor, uniform: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
        """A token for each row, from its number between 0 and 1, and that token's log-probability."""
        dims = self._dims
        if dims.last_stage:
            chunks = zip(hidden.split(LOGIT_ROWS), uniform.split(LOGIT_ROWS), strict=True)
            drawn = torch.cat([self._choose(self._logprobs(rows), each, sampling) for rows, each in chunks])
            if dims.tensor.size() > 1:  # a GPU's running sums may round differently on each rank
                dist.broadcast(drawn, group=dims.tensor, group_src=0)
        else:
            drawn = uniform.new_empty(len(uniform), 2)
        if dims.pipeline.size() > 1:
            dist.broadcast(drawn, group=dims.pipeline, group_src=dims.pipeline.size() - 1)
        return drawn[:, 0].long(), drawn[:, 1].float()

    def _forward(self, *inputs: Any) -> Tensor:
        self._model.agree(1)
        return self._run(*inputs)

    def _run(
        self, ids: Tensor, positions: Tensor, cache: Any, rows: Any = None, visual: Any = None
    ) -> Tensor:
        """The final hidden states; before the last stage, rows of no width."""
        model, pipeline, count = self._model, self._dims.pipeline, len(ids)
        ranks = self._dims.tensor.size() if model.config.sequence_parallel else 1
        if padding := -count % ranks:
            ids, positions = functional.pad(ids, (0, padding)), functional.pad(positions, (0, padding))
        if not model.pre_process:
            shape = len(ids) // ranks, 1, model.config.hidden_size
            received = torch.empty(shape, dtype=model.config.params_dtype, device=self._device)
            dist.recv(received, group=pipeline, group_src=pipeline.rank() - 1)
            model.set_input_tensor([received])
        output = model(ids, positions, cache, rows, visual)
        if model.post_process:
            return output[:count]
        dist.send(output.contiguous(), group=pipeline, group_dst=pipeline.rank() + 1)
        return output.new_empty(count, 0)

    def _logprobs(self, hidden: Tensor) -> Tensor:
        """From float32 logits, as the loss has them."""
        weight, group = self._model.head_weight, self._dims.tensor
        logits = write_logits(hidden.new_empty(len(hidden), len(weight), dtype=torch.float32), hidden, weight)
        if group.size() > 1:
            shards = [torch.empty_like(logits) for _ in range(group.size())]
            dist.all_gather(shards, logits, group=group)
            logits = torch.cat(shards, dim=1)
        return logits[:, : self._model.family.text.vocab_size].log_softmax(-1)

    def _choose(self, logprobs: Tensor, uniform: Tensor, sampling: Sampling) -> Tensor:
        scores = logprobs.index_fill(1, self._banned, -torch.inf)
        if sampling.temperature == 0:
            tokens = scores.argmax(-1, keepdim=True)
        else:
            scores = scores.div_(sampling.temperature).softmax(-1)
            if sampling.top_p < 1:
                falling = scores.sort(descending=True).values
                beyond = (falling.cumsum(-1)[:, :-1] < sampling.top_p).sum(-1, keepdim=True)
                scores.masked_fill_(scores < falling.gather(1, beyond), 0)
            mass = scores.cumsum(-1, dtype=torch.float64)
            tokens = torch.searchsorted(mass, uniform[:, None] * mass[:, -1:], right=True)
            # Weights that are not finite must show as such a gradient, not as an index out of range.
            tokens.clamp_(max=mass.shape[1] - 1)
        return torch.cat([tokens.double(), logprobs.gather(1, tokens).double()], dim=1)


def _chunks(prompts: list[Prompt]) -> Iterator[list[Prompt]]:
    chunk: list[Prompt] = []
    for prompt in prompts:
        if chunk and sum(len(each.token_ids) for each in (*chunk, prompt)) > PREFILL_TOKENS:
            yield chunk
            chunk = []
        chunk.append(prompt)
    yield chunk
