"""Context parallelism, as in Ulysses.

Each rank holds an equal stretch of a row's tokens. Where tokens mix, ranks exchange those for a share of the
heads, so that attention and recurrence see whole segments.
"""

import math
from dataclasses import dataclass

from megatron.core import tensor_parallel
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import functional


@dataclass(frozen=True)
class ContextParallel:
    """With no group, one rank has all the tokens, and nothing here does any work."""

    group: ProcessGroup | None = None

    @property
    def size(self) -> int:
        return self.group.size() if self.group else 1

    @property
    def rank(self) -> int:
        return self.group.rank() if self.group else 0

    def shard_length(self, count: int) -> int:
        return -(-count // self.size)

    def shard(self, x: Tensor, unit: int = 1) -> Tensor:
        """This rank's stretch of the first dimension, in whole units, with zeros past its end."""
        length = self.shard_length(len(x) // unit) * unit
        own = x[self.rank * length : (self.rank + 1) * length] if self.group else x
        return (
            own
            if len(own) == length
            else functional.pad(own, (0, 0) * (x.dim() - 1) + (0, length - len(own)))
        )

    def all_gather(self, own: Tensor) -> Tensor:
        """All ranks' stretches, of which each rank may use another part."""
        if not self.group:
            return own
        return tensor_parallel.gather_from_sequence_parallel_region(own.contiguous(), group=self.group)

    def all_reduce(self, x: Tensor) -> Tensor:
        """The ranks' sum, of which each may use another part."""
        if not self.group:
            return x
        total = tensor_parallel.reduce_from_tensor_model_parallel_region(x, self.group)
        return tensor_parallel.copy_to_tensor_model_parallel_region(total, self.group)

    def to_heads(self, x: Tensor, served: int) -> Tensor:
        """From [own tokens, heads, ...] to [all tokens, own heads, ...].

        Each head may serve several of `served` others, as a key head does query heads.
        """
        if not self.group:
            return x
        return tensor_parallel.all_to_all(self.group, self._by_rank(x, served)).flatten(0, 1)

    def to_tokens(self, x: Tensor, heads: int) -> Tensor:
        """And back."""
        if not self.group:
            return x
        by_rank = tensor_parallel.all_to_all(self.group, x.unflatten(0, (self.size, -1)))
        return by_rank.transpose(0, 1).flatten(1, 2)[:, :heads]

    def local_heads(self, weight: Tensor, served: int) -> Tensor:
        """Of [heads, ...], those that `to_heads` gives this rank."""
        return self._by_rank(weight[None], served)[self.rank, 0] if self.group else weight

    def _by_rank(self, x: Tensor, served: int) -> Tensor:
        """Where heads do not divide, shared ones are repeated, and heads of zeros fill the last ranks."""
        heads = x.shape[1]
        repeats = served // heads if served % self.size else self.size // math.gcd(heads, self.size)
        if repeats > 1:
            x = x.repeat_interleave(repeats, dim=1)
        if spare := -x.shape[1] % self.size:
            x = functional.pad(x, (0, 0) * (x.dim() - 2) + (0, spare))
        return x.unflatten(1, (self.size, -1)).transpose(0, 1)


NO_CONTEXT_PARALLEL = ContextParallel()
