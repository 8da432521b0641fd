"""Draws the next token of each response from the model's logits."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_opdv.loss.products import cap_logits_, write_logits
from megatron_opdv.models.vlm import VisionLanguageModel
from megatron_opdv.rollout.embedded.stages import upload
from megatron_opdv.rollout.protocol import Sampling

LOGIT_ROWS = 128  # responses whose logits exist at a time


class TokenSampler:
    """Turns final hidden states into tokens. Every tensor and pipeline rank calls it, and all get the same.

    Args:
        banned_ids: Tokens that are never drawn, such as image placeholders.
        end_ids: Tokens that end a response.
    """

    def __init__(self, model: VisionLanguageModel, banned_ids: Sequence[int], end_ids: Sequence[int]) -> None:
        self._model = model
        self._banned_ids = upload(banned_ids, model.device)
        self._end_ids = upload(end_ids, model.device)

    def draw(self, hidden: Tensor, uniforms: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
        """Sample one token for each response, by inverting its cumulative distribution at `uniforms`.

        Args:
            hidden: The final hidden states, [responses, hidden].
            uniforms: A number between 0 and 1 for each response, [responses], in float64.

        Returns:
            The tokens, and their log-probabilities before any ban, temperature or top-p. Both [responses].
        """
        dims = self._model.dims
        if dims.last_stage:
            chunks = zip(hidden.split(LOGIT_ROWS), uniforms.split(LOGIT_ROWS), strict=True)
            drawn_chunks = []
            for hidden_chunk, uniforms_chunk in chunks:
                # Inline, so that one chunk's log-probabilities are freed before the next's are made.
                drawn_chunks.append(self._choose(self._logprobs(hidden_chunk), uniforms_chunk, sampling))
            drawn = torch.cat(drawn_chunks)
            if dims.tensor.size() > 1:  # a GPU's running sums may round differently on each rank
                dist.broadcast(drawn, group=dims.tensor, group_src=0)
        else:
            drawn = uniforms.new_empty(len(uniforms), 2)  # receives each token and its log-probability
        if dims.pipeline.size() > 1:
            dist.broadcast(drawn, group=dims.pipeline, group_src=dims.pipeline.size() - 1)
        return drawn[:, 0].long(), drawn[:, 1].float()

    def is_end(self, tokens: Tensor) -> Tensor:
        """Return whether each of the tokens, [responses], ends a response."""
        return (tokens[:, None] == self._end_ids).any(1)

    def _logprobs(self, hidden: Tensor) -> Tensor:
        """Return the log-softmax of float32 logits, as the loss has them, [responses, vocabulary]."""
        weight = self._model.head_weight
        group = self._model.dims.tensor
        logits = hidden.new_empty(len(hidden), len(weight), dtype=torch.float32)
        logits = cap_logits_(write_logits(logits, hidden, weight), self._model.logit_cap)
        if group.size() > 1:
            shards = [torch.empty_like(logits) for _ in range(group.size())]
            dist.all_gather(shards, logits, group=group)
            logits = torch.cat(shards, dim=1)
        unpadded = logits[:, : self._model.family.text.vocab_size]
        return unpadded.log_softmax(-1)

    def _choose(self, logprobs: Tensor, uniforms: Tensor, sampling: Sampling) -> Tensor:
        """Choose a token from each row of `logprobs`, [responses, vocabulary].

        Returns:
            Each token and its log-probability, [responses, 2] in float64, so that one broadcast takes both.
        """
        scores = logprobs.index_fill(1, self._banned_ids, -torch.inf)
        if sampling.temperature == 0:
            tokens = scores.argmax(-1, keepdim=True)
        else:
            # Reusing the name `scores` for the probabilities frees the tensor that it held.
            scores = scores.div_(sampling.temperature).softmax(-1)
            if sampling.top_p < 1:
                _keep_nucleus_(scores, sampling.top_p)
            tokens = _invert_cumulative(scores, uniforms)
        token_logprobs = logprobs.gather(1, tokens)
        return torch.cat([tokens.double(), token_logprobs.double()], dim=1)


def _keep_nucleus_(probabilities: Tensor, top_p: float) -> None:
    """Zero, in place, all but the likeliest tokens of each row that together reach `top_p`. Ties stay."""
    descending = probabilities.sort(descending=True).values
    is_short_of_top_p = descending.cumsum(-1)[:, :-1] < top_p
    last_kept = is_short_of_top_p.sum(-1, keepdim=True)
    threshold = descending.gather(1, last_kept)
    probabilities.masked_fill_(probabilities < threshold, 0)


def _invert_cumulative(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    """Return the token at which each row's running sum passes its random share of the total, [responses, 1].

    Args:
        probabilities: [responses, vocabulary]. A row need not add up to 1.
        uniforms: Numbers between 0 and 1, [responses].
    """
    cumulative = probabilities.cumsum(-1, dtype=torch.float64)
    thresholds = uniforms[:, None] * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, thresholds, right=True)
    # NaN logits would give an index out of range. Clamp it, so that training reports the NaN gradient.
    return tokens.clamp_(max=cumulative.shape[1] - 1)
