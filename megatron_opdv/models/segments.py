"""How a packed row is divided: all its prompts first, then all their responses."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, chain

import torch
from megatron.core.packed_seq_params import PackedSeqParams


class Spans:
    """Consecutive stretches of a row, in the forms that loops and variable-length kernels want."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths = list(lengths)
        self.total = sum(lengths)
        self.longest = max(lengths, default=0)
        self.offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


class Segments(PackedSeqParams):
    """Megatron hands this to every attention module, recomputed or not, in place of a mask.

    Either every prompt has responses or none has, and no length is zero.
    """

    def __init__(
        self, prompts: Sequence[int], responses: Sequence[Sequence[int]], device: torch.device
    ) -> None:
        super().__init__(qkv_format="sbhd")
        self.prompts = Spans(prompts, device)
        self.responses = Spans(list(chain(*responses)), device)
        self.groups = Spans([sum(group) for group in responses], device)
        self.all = Spans(self.prompts.lengths + self.responses.lengths, device)
        self.parents = [prompt for prompt, group in enumerate(responses) for _ in group]
