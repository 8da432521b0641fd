"""How a packed row is divided: all its prompts first, then all their responses."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, chain

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from megatron_opdv.distributed.context import NO_CONTEXT_PARALLEL, ContextParallel


class Spans:
    """Consecutive stretches of a row, in the forms that loops and variable-length kernels want."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths = list(lengths)
        self.total = sum(lengths)
        self.longest = max(lengths, default=0)
        self._device = device

    # Each is made once for a row, not in every layer, and never read back.
    @cached_property
    def host_offsets(self) -> Tensor:
        return torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32)

    @cached_property
    def offsets(self) -> Tensor:
        return self.host_offsets.to(self._device, non_blocking=True)

    def part(self, start: int, stop: int) -> tuple["Spans", slice]:
        """The spans from `start` up to `stop` as a row of their own, and the tokens that they cover here."""
        if stop - start == len(self.lengths):
            return self, slice(None)
        part = spans_of(tuple(self.lengths[start:stop]), self._device)
        first_token = sum(self.lengths[:start])
        return part, slice(first_token, first_token + part.total)


@lru_cache(maxsize=256)
def spans_of(lengths: tuple[int, ...], device: torch.device) -> Spans:
    """Spans that are remembered, so that each layer does not upload their offsets again."""
    return Spans(lengths, device)


class Segments(PackedSeqParams):
    """Megatron hands this to every attention module, recomputed or not, in place of a mask.

    Either every prompt has responses or none has, and no length is zero. They cover the whole row, even where
    a layer gets only this rank's stretch of the `context`.
    """

    # For routers: which tokens of that stretch are no padding, and the pack's weight in the balancing loss.
    real: Tensor | None = None
    balance_weight = 0.0

    def __init__(
        self,
        prompts: Sequence[int],
        responses: Sequence[Sequence[int]],
        device: torch.device,
        context: ContextParallel = NO_CONTEXT_PARALLEL,
    ) -> None:
        super().__init__(qkv_format="sbhd")
        self.context = context
        self.prompts = Spans(prompts, device)
        self.responses = Spans(list(chain(*responses)), device)
        self.groups = Spans([sum(group) for group in responses], device)
        self.all = Spans(self.prompts.lengths + self.responses.lengths, device)
        self.parents = [prompt for prompt, group in enumerate(responses) for _ in group]
        self.parent_rows = torch.tensor(self.parents, dtype=torch.long).to(device, non_blocking=True)
