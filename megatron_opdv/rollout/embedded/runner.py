"""Decodes one batch of responses, a token at a time, over buffers that stay where they are.

All that changes from one token to the next lies in tensors on the device, the responses' length too. So a
GPU can capture one pass and replay it, and a CPU simply calls the same pass again.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_opdv.models.vlm import VisionLanguageModel
from megatron_opdv.rollout.embedded import stages
from megatron_opdv.rollout.embedded.graphs import Graphs, Pass
from megatron_opdv.rollout.embedded.stages import Prefilled, upload
from megatron_opdv.rollout.embedded.tokens import TokenSampler
from megatron_opdv.rollout.protocol import Sampling


class Runner:
    """Responses are numbered prompt by prompt, `sampling.n` for each.

    It starts with the first token of each drawn. `keep` then forms the batch, and `step` draws the next
    token of every row. A response that has ended stays in the batch until the next `keep`: it draws tokens
    that nobody reads, and no other row sees them.
    """

    def __init__(
        self,
        model: VisionLanguageModel,
        sampler: TokenSampler,
        graphs: Graphs,
        prefilled: Prefilled,
        seeds: Sequence[int],
        sampling: Sampling,
    ) -> None:
        self._model = model
        self._sampler = sampler
        self._graphs = graphs
        self._sampling = sampling
        self._cache = prefilled.cache
        self._pass: Pass | None = None
        self.length = 1  # tokens drawn for each response in the batch
        self.responses = list(range(len(seeds) * sampling.n))  # the response in each row of the batch
        self._cache_rows = [response // sampling.n for response in self.responses]

        # [max tokens, all responses]. Random numbers are fixed here, so none depends on what shares a batch.
        uniforms = torch.cat([_uniforms(seed, sampling) for seed in seeds], dim=1)
        self._uniforms = upload(uniforms, model.device)
        self._token_ids = torch.zeros_like(self._uniforms, dtype=torch.long)
        self._logprobs = torch.zeros_like(self._uniforms, dtype=torch.float32)

        # [rows of the batch]
        self._table_indices = upload(self.responses, model.device)  # of the next token, in the tables above
        self._positions = prefilled.next_positions.repeat_interleave(sampling.n)
        self._last_tokens = torch.zeros_like(self._positions)
        self._ended = torch.zeros_like(self._positions, dtype=torch.bool)
        self._draw(prefilled.last_hidden.repeat_interleave(sampling.n, dim=0))

    @property
    def is_full(self) -> bool:
        """Whether the cache has no room for another pass."""
        return self.length > self._cache.capacity

    def running(self) -> list[int]:
        """The responses in the batch that have not ended. The host waits for the device."""
        flags = self._ended.tolist()
        return [response for response, ended in zip(self.responses, flags, strict=True) if not ended]

    def keep(self, responses: list[int], capacity: int) -> None:
        """Go on with these responses alone, with room for `capacity` tokens in each. The buffers move."""
        self._pass = None
        row_of = {response: row for row, response in enumerate(self.responses)}
        rows = [row_of[response] for response in responses]
        self._cache.keep([self._cache_rows[row] for row in rows], self.length - 1, capacity)
        self._cache_rows = list(range(len(rows)))
        self.responses = responses

        index = upload(rows, self._model.device)
        self._table_indices = self._table_indices.index_select(0, index)
        self._positions = self._positions.index_select(0, index)
        self._last_tokens = self._last_tokens.index_select(0, index)
        self._ended = self._ended.index_select(0, index)
        self._pass = self._graphs.replaying(self.run_pass)

    def step(self) -> None:
        """Draw one more token for every row."""
        assert self._pass, "`keep` forms the batch"
        self._pass()
        self.length += 1

    def run_pass(self) -> None:
        """The device's work for one token. It changes nothing on the host, as a replay would not."""
        self._cache.advance()
        hidden = stages.forward(self._model, self._last_tokens, self._positions.expand(3, -1), self._cache)
        self._positions += 1
        self._draw(hidden)

    def tables(self) -> tuple[Tensor, Tensor]:
        """Token ids and log-probabilities on the host, [all responses, length]. They go on past an end."""
        return self._token_ids[: self.length].T.cpu(), self._logprobs[: self.length].T.cpu()

    def close(self) -> None:
        """Drop the graph. The pass refers back to this runner, which would keep the cache alive."""
        self._pass = None

    def _draw(self, hidden: Tensor) -> None:
        indices = self._table_indices
        uniforms = self._uniforms.view(-1).index_select(0, indices)
        tokens, logprobs = self._sampler.draw(hidden, uniforms, self._sampling)
        self._token_ids.view(-1).index_copy_(0, indices, tokens)
        self._logprobs.view(-1).index_copy_(0, indices, logprobs)
        self._last_tokens.copy_(tokens)
        self._ended |= self._sampler.is_end(tokens)
        self._table_indices += self._uniforms.shape[1]


def _uniforms(seed: int, sampling: Sampling) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.rand(sampling.max_tokens, sampling.n, generator=generator, dtype=torch.float64)
