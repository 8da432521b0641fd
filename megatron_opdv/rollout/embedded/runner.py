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
    """Draws the responses to prefilled prompts. They are numbered prompt by prompt, `sampling.n` for each.

    It starts with the first token of each drawn. `keep` then forms the batch, and `step` draws the next
    token of every row. A response that has ended stays in the batch until the next `keep`: it draws tokens
    that nobody reads, and no other row sees them.

    Args:
        seeds: For each prompt, the seed of its responses' random numbers.

    Attributes:
        length: The tokens drawn so far for each response in the batch.
        responses: The number of the response in each row of the batch.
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
        self._pass: Pass | None = None  # runs one token's device work, maybe as a CUDA graph; `keep` sets it
        self.length = 1
        self.responses = list(range(len(seeds) * sampling.n))
        # The cache row that each response reads: its prompt's, until `keep` gives each one of its own.
        self._cache_rows = [response // sampling.n for response in self.responses]

        # Tables of [max tokens, all responses]. The random numbers are fixed here, so that no response
        # depends on what shares its batch.
        uniforms = torch.cat([_uniforms(seed, sampling) for seed in seeds], dim=1)
        self._uniforms = upload(uniforms, model.device)
        self._token_ids = torch.zeros_like(self._uniforms, dtype=torch.long)
        self._logprobs = torch.zeros_like(self._uniforms, dtype=torch.float32)

        # The state of each row of the batch, [rows].
        self._table_indices = upload(self.responses, model.device)  # of its next token, in a flat table
        self._positions = prefilled.next_positions.repeat_interleave(sampling.n)
        self._last_tokens = torch.zeros_like(self._positions)
        self._ended = torch.zeros_like(self._positions, dtype=torch.bool)
        self._draw(prefilled.last_hidden.repeat_interleave(sampling.n, dim=0))

    @property
    def is_full(self) -> bool:
        """Whether the cache lacks the capacity for another pass."""
        return self.length > self._cache.capacity

    def running(self) -> list[int]:
        """Return the responses in the batch that have not ended. This is a host sync."""
        flags = self._ended.tolist()
        return [response for response, ended in zip(self.responses, flags, strict=True) if not ended]

    def keep(self, responses: list[int], capacity: int) -> None:
        """Rebuild the batch with only these responses, and resize the cache to `capacity` tokens for each.

        The buffers move, so any CUDA graph is dropped, and the next steps capture a new one.
        """
        self._pass = None
        row_of = {response: row for row, response in enumerate(self.responses)}
        rows = [row_of[response] for response in responses]
        cache_rows = [self._cache_rows[row] for row in rows]
        cached_tokens = self.length - 1  # the newest token has not been through the model
        self._cache.keep(cache_rows, cached_tokens, capacity)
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
        """Run the model on each row's last token, and draw the next.

        It must change no state on the host, because a CUDA graph's replay would skip that.
        """
        self._cache.advance()
        positions = self._positions.expand(3, -1)  # a text token has one position on all three M-RoPE axes
        hidden = stages.forward(self._model, self._last_tokens, positions, self._cache)
        self._positions += 1
        self._draw(hidden)

    def tables(self) -> tuple[Tensor, Tensor]:
        """Return the token ids and their log-probabilities, each [all responses, length], on the host.

        What follows a response's first end token has no meaning.
        """
        token_ids = self._token_ids[: self.length].T.cpu()
        logprobs = self._logprobs[: self.length].T.cpu()
        return token_ids, logprobs

    def close(self) -> None:
        """Drop the pass and its CUDA graph.

        The pass refers back to this runner, and that reference cycle would keep the cache's memory alive.
        """
        self._pass = None

    def _draw(self, hidden: Tensor) -> None:
        """Draw each row's next token from its hidden state, [rows, hidden], and record it and its logprob.

        The random numbers, token ids and log-probabilities are tables of [max tokens, all responses].
        `_table_indices` holds each row's current entry in the flattened tables.
        """
        indices = self._table_indices
        uniforms = self._uniforms.view(-1).index_select(0, indices)
        tokens, logprobs = self._sampler.draw(hidden, uniforms, self._sampling)
        self._token_ids.view(-1).index_copy_(0, indices, tokens)
        self._logprobs.view(-1).index_copy_(0, indices, logprobs)
        self._last_tokens.copy_(tokens)
        self._ended |= self._sampler.is_end(tokens)
        self._table_indices += self._uniforms.shape[1]  # one line down the tables


def _uniforms(seed: int, sampling: Sampling) -> Tensor:
    """Return the random number of every token of one prompt's responses, [max tokens, n], in float64."""
    generator = torch.Generator().manual_seed(seed)
    return torch.rand(sampling.max_tokens, sampling.n, generator=generator, dtype=torch.float64)
