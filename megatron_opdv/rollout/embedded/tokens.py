"""Draws the next token of each response from the model's logits."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_opdv.loss.products import write_logits
from megatron_opdv.models.vlm import VisionLanguageModel
from megatron_opdv.rollout.embedded.stages import upload
from megatron_opdv.rollout.protocol import Sampling

LOGIT_ROWS = 128  # responses whose logits exist at a time


class TokenSampler:
    """Every tensor and pipeline rank calls it, and all get the same tokens."""

    def __init__(self, model: VisionLanguageModel, banned_ids: Sequence[int], end_ids: Sequence[int]) -> None:
        self._model = model
        self._banned_ids = upload(banned_ids, model.device)
        self._end_ids = upload(end_ids, model.device)

    def draw(self, hidden: Tensor, uniforms: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
        """Draw by inverting the cumulative distribution.

        Args:
            hidden: The final hidden states, [responses, hidden].
            uniforms: A number between 0 and 1 for each response, in float64.

        Returns:
            The tokens, and their log-probabilities before any ban, temperature or top-p.
        """
        dims = self._model.dims
        if dims.last_stage:
            chunks = zip(hidden.split(LOGIT_ROWS), uniforms.split(LOGIT_ROWS), strict=True)
            drawn = torch.cat([self._choose(self._logprobs(rows), own, sampling) for rows, own in chunks])
            if dims.tensor.size() > 1:  # a GPU's running sums may round differently on each rank
                dist.broadcast(drawn, group=dims.tensor, group_src=0)
        else:
            drawn = uniforms.new_empty(len(uniforms), 2)
        if dims.pipeline.size() > 1:
            dist.broadcast(drawn, group=dims.pipeline, group_src=dims.pipeline.size() - 1)
        return drawn[:, 0].long(), drawn[:, 1].float()

    def is_end(self, tokens: Tensor) -> Tensor:
        return (tokens[:, None] == self._end_ids).any(1)

    def _logprobs(self, hidden: Tensor) -> Tensor:
        """From float32 logits, as the loss has them."""
        weight = self._model.head_weight
        group = self._model.dims.tensor
        logits = write_logits(hidden.new_empty(len(hidden), len(weight), dtype=torch.float32), hidden, weight)
        if group.size() > 1:
            shards = [torch.empty_like(logits) for _ in range(group.size())]
            dist.all_gather(shards, logits, group=group)
            logits = torch.cat(shards, dim=1)
        return logits[:, : self._model.family.text.vocab_size].log_softmax(-1)

    def _choose(self, logprobs: Tensor, uniforms: Tensor, sampling: Sampling) -> Tensor:
        """[responses, 2] in float64: each token and its log-probability, so that one broadcast takes both."""
        scores = logprobs.index_fill(1, self._banned_ids, -torch.inf)
        if sampling.temperature == 0:
            tokens = scores.argmax(-1, keepdim=True)
        else:
            scores = scores.div_(sampling.temperature).softmax(-1)
            if sampling.top_p < 1:
                descending = scores.sort(descending=True).values
                last_kept = (descending.cumsum(-1)[:, :-1] < sampling.top_p).sum(-1, keepdim=True)
                scores.masked_fill_(scores < descending.gather(1, last_kept), 0)
            cumulative = scores.cumsum(-1, dtype=torch.float64)
            tokens = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
            # Weights that are not finite must show as such a gradient, not as an index out of range.
            tokens.clamp_(max=cumulative.shape[1] - 1)
        return torch.cat([tokens.double(), logprobs.gather(1, tokens).double()], dim=1)
