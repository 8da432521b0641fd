"""Context parallelism, as in Ulysses.

Each rank holds an equal, contiguous shard of a packed sequence. Before an attention or recurrent layer, ranks
exchange their token shards for shards of the heads, so that the layer sees whole segments.

A segment is one prompt or one response within that sequence.
"""

import math
from dataclasses import dataclass

from megatron.core import tensor_parallel
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import functional


@dataclass(frozen=True)
class ContextParallel:
    """The context-parallel ranks, and their differentiable collectives.

    Attributes:
        group: Their process group. With None, one rank has all the tokens, and nothing here does any work.
    """

    group: ProcessGroup | None = None

    @property
    def size(self) -> int:
        """The number of context-parallel ranks."""
        return self.group.size() if self.group else 1

    @property
    def rank(self) -> int:
        """This rank's index among the context-parallel ranks."""
        return self.group.rank() if self.group else 0

    def shard_length(self, count: int) -> int:
        """Return the length of each rank's shard of `count` items, rounded up."""
        return (count + self.size - 1) // self.size

    def shard(self, x: Tensor, unit: int = 1) -> Tensor:
        """Return this rank's shard of the first dimension of `x`, padded with zeros past the end of `x`.

        Args:
            unit: Each run of this many items stays on one rank, as the patches of one visual token must.
        """
        length = self.shard_length(len(x) // unit) * unit
        local = x[self.rank * length : (self.rank + 1) * length] if self.group else x
        if len(local) == length:
            return local
        return _pad_with_zeros(local, dim=0, count=length - len(local))

    def all_gather(self, local: Tensor) -> Tensor:
        """Concatenate all ranks' shards along the first dimension.

        The backward pass sums the ranks' gradients, so each may use another part of the result.
        """
        if not self.group:
            return local
        return tensor_parallel.gather_from_sequence_parallel_region(local.contiguous(), group=self.group)

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum `x` over the ranks.

        The backward pass sums the ranks' gradients too, so each may use another part of the result.
        """
        if not self.group:
            return x
        # The first call all-reduces in the forward pass, and the second in the backward pass.
        total = tensor_parallel.reduce_from_tensor_model_parallel_region(x, self.group)
        return tensor_parallel.copy_to_tensor_model_parallel_region(total, self.group)

    def to_heads(self, x: Tensor, served: int) -> Tensor:
        """Exchange [local tokens, heads, ...] for [all tokens, local heads, ...].

        Args:
            served: The number of query (or value) heads that the heads of `x` serve. It is a multiple of
                their own number, as one key head may serve several.
        """
        if not self.group:
            return x
        return tensor_parallel.all_to_all(self.group, self._split_heads(x, served)).flatten(0, 1)

    def to_tokens(self, x: Tensor, heads: int) -> Tensor:
        """Exchange [all tokens, local heads, ...] for [local tokens, `heads`, ...]: undo `to_heads`.

        The heads of zeros that `to_heads` added as padding are cut off.
        """
        if not self.group:
            return x
        by_rank = tensor_parallel.all_to_all(self.group, x.unflatten(0, (self.size, -1)))
        return by_rank.transpose(0, 1).flatten(1, 2)[:, :heads]

    def local_heads(self, weight: Tensor, served: int) -> Tensor:
        """Of a weight [heads, ...], return the [local heads, ...] that `to_heads` gives this rank."""
        if not self.group:
            return weight
        return self._split_heads(weight[None], served)[self.rank, 0]

    def _split_heads(self, x: Tensor, served: int) -> Tensor:
        """Reshape [tokens, heads, ...] to [ranks, tokens, local heads, ...].

        `served` is the number of query (or value) heads that the heads of `x` serve. Where the ranks do
        not divide the heads, shared heads are repeated, and zeros fill the last ranks.
        """
        heads = x.shape[1]
        repeats = self.size // math.gcd(heads, self.size)  # the fewest copies that divide over the ranks
        if served % self.size:
            repeats = served // heads  # one for each served head, so that both are padded alike
        if repeats > 1:
            x = x.repeat_interleave(repeats, dim=1)
        missing = -x.shape[1] % self.size
        if missing:
            x = _pad_with_zeros(x, dim=1, count=missing)
        return x.unflatten(1, (self.size, -1)).transpose(0, 1)


NO_CONTEXT_PARALLEL = ContextParallel()


def _pad_with_zeros(x: Tensor, dim: int, count: int) -> Tensor:
    """Append `count` zeros along `dim`."""
    later_dims = x.dim() - dim - 1
    return functional.pad(x, (0, 0) * later_dims + (0, count))
