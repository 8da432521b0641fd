"""How a pack's tokens are divided into sequences: all its prompts first, then all their responses.

A pack is a micro-batch, as one long sequence in which each prompt comes once. A segment is one prompt or
response in it. Context ranks are those of context parallelism, and routers those of mixture-of-experts
layers.
"""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import accumulate

import torch
from torch import Tensor

from megatron_opdv.distributed.context import NO_CONTEXT_PARALLEL, ContextParallel


class Spans:
    """Consecutive spans of tokens, in the forms that loops and variable-length kernels want.

    Attributes:
        lengths: The tokens of each span.
        total: Their sum.
        longest: Their maximum, or 0 if there is no span.
    """

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths = list(lengths)
        self.total = sum(lengths)
        self.longest = max(lengths, default=0)
        self._device = device

    @cached_property
    def host_offsets(self) -> Tensor:
        """Where each span starts, and where the last one ends: [spans + 1], int32, on the host."""
        return torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32)

    @cached_property
    def offsets(self) -> Tensor:
        """`host_offsets` on the device, as `cu_seqlens`. It is uploaded once, and never read back."""
        return self.host_offsets.to(self._device, non_blocking=True)

    def part(self, start: int, stop: int) -> tuple["Spans", slice]:
        """Return the spans from `start` up to `stop` on their own, and the tokens that they cover here."""
        if stop - start == len(self.lengths):
            return self, slice(None)
        part = spans_of(tuple(self.lengths[start:stop]), self._device)
        first_token = sum(self.lengths[:start])
        return part, slice(first_token, first_token + part.total)


@lru_cache(maxsize=256)
def spans_of(lengths: tuple[int, ...], device: torch.device) -> Spans:
    """Return spans of these lengths from a cache, so that each layer does not upload their offsets again."""
    return Spans(lengths, device)


class Segments:
    """The prompts and responses of a pack. It is the attention context of training, in place of a mask.

    Either every prompt has responses or none has, and no length is zero. The segments cover the whole pack,
    even where a layer gets only this context rank's shard of it.

    Args:
        prompts: The tokens of each prompt.
        responses: For each prompt, the tokens of each of its responses.
        device: Where kernels will read the offsets.
        context: The context-parallel ranks that share the pack.
        is_visual: [tokens of all prompts] on the host, True for an image's tokens. By default none is.

    Attributes:
        prompts: A span for each prompt.
        responses: A span for each response.
        groups: A span for each prompt, over all of its responses.
        all: The prompts' spans, then the responses'.
        parents: The prompt index of each response, ascending.
        parent_rows: `parents` as a tensor on the device.
        real: For routers: [this rank's tokens], True for those that are not padding.
        balance_weight: For routers: the pack's weight in the load-balancing loss.
    """

    def __init__(
        self,
        prompts: Sequence[int],
        responses: Sequence[Sequence[int]],
        device: torch.device,
        context: ContextParallel = NO_CONTEXT_PARALLEL,
        is_visual: Tensor | None = None,
    ) -> None:
        response_lengths: list[int] = []
        self.parents: list[int] = []
        for prompt, group in enumerate(responses):
            response_lengths += group
            self.parents += [prompt] * len(group)
        self.parent_rows = torch.tensor(self.parents, dtype=torch.long).to(device, non_blocking=True)

        self.context = context
        self.prompts = Spans(prompts, device)
        self.responses = Spans(response_lengths, device)
        self.groups = Spans([sum(group) for group in responses], device)
        self.all = Spans([*prompts, *response_lengths], device)
        self.real: Tensor | None = None
        self.balance_weight = 0.0
        self._is_visual = is_visual

    @cached_property
    def images(self) -> list[range]:
        """The rows of each run of visual tokens. A chat template puts other tokens around every image."""
        if self._is_visual is None:
            return []
        not_visual = self._is_visual.new_zeros(1)
        changes = self._is_visual.diff(prepend=not_visual, append=not_visual)
        bounds = changes.nonzero().view(-1, 2)
        return [range(start, stop) for start, stop in bounds.tolist()]
