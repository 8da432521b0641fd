"""One rank's rows of the output layer, and the collectives that join them."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_opdv.loss.ops import Ops
from megatron_opdv.loss.products import write_logits

# Logits in a chunk: enough rows for the products to run at full speed.
CHUNK_LOGITS = {"cuda": 2**28, "cpu": 2**25}


class Scan(NamedTuple):
    """A chunk's rows, over the whole vocabulary."""

    lse: Tensor
    entropy: Tensor
    logprobs: Tensor
    top_ids: Tensor
    buckets: Tensor  # the logits at top_ids, then the log-sum-exp of the rest


class VocabShard:
    """Lives for one call, and reuses one buffer for every chunk's logits."""

    def __init__(
        self, weight: Tensor, vocab_size: int | None, group: dist.ProcessGroup | None, ops: Ops
    ) -> None:
        if weight.ndim != 2 or not weight.is_floating_point():
            found = f"{weight.dtype} {[*weight.shape]}"
            raise ValueError(f"the weight must be floating-point [V, H], not {found}")
        self.group, self.ops = group, ops
        self.rank, self.ranks = (0, 1) if group is None else (group.rank(), group.size())
        self.padded_rows = len(weight)
        padded_size = self.padded_rows * self.ranks
        self.vocab_size = padded_size if vocab_size is None else vocab_size
        if not 0 < self.vocab_size <= padded_size:
            raise ValueError(
                f"vocab_size is {self.vocab_size}, but {self.ranks} rank(s) hold {padded_size} rows; "
                "if the weight is sharded, pass its tensor-parallel group"
            )
        self.first = self.rank * self.padded_rows
        # Padding is cut off, not masked, so whatever it holds cannot reach a result.
        self.weight = weight.detach()[: max(0, self.vocab_size - self.first)]
        self._buffer = weight.new_empty(0, dtype=torch.float32)

    def chunks(self, rows: int) -> list[slice]:
        """Even chunks, largest first; the same on every rank."""
        most = max(1, CHUNK_LOGITS.get(self.weight.device.type, 2**25) // self.padded_rows)
        size = -(-rows // -(-rows // most)) if rows else 1
        return [slice(start, start + size) for start in range(0, rows, size)]

    def logits(self, hidden: Tensor) -> Tensor:
        """Valid until the next call. Always float32, so that they agree with `Ops.dot`."""
        if len(self._buffer) < len(hidden):
            self._buffer = self._buffer.new_empty(len(hidden), len(self.weight))
        return write_logits(self._buffer[: len(hidden)], hidden, self.weight)

    def scan(self, logits: Tensor, token_ids: Tensor, k: int = 0) -> Scan:
        summary, keys = self.ops.scan(logits, self.first, token_ids, k)
        figures, top_ids, buckets = self.ops.merge(self.stack(summary), self.stack(keys))
        return Scan(figures[:, 0], figures[:, 1], figures[:, 2], top_ids, buckets)

    def stack(self, local: Tensor) -> Tensor:
        """Every rank's tensor, along a new first axis."""
        if self.ranks == 1:
            return local[None]
        out = local.new_empty(self.ranks, *local.shape)
        if local.numel():
            dist.all_gather(list(out), local.contiguous(), group=self.group)
        return out

    def add_up(self, local: Tensor) -> Tensor:
        if self.ranks > 1 and local.numel():
            dist.all_reduce(local, group=self.group)
        return local

    def states(self, name: str, hidden: Tensor, tokens: int, sequence_parallel: bool = False) -> Tensor:
        """The hidden states of all tokens, detached and in the weight's type."""
        expected = [tokens // self.ranks if sequence_parallel else tokens, self.weight.shape[1]]
        shape = [*hidden.shape]
        if shape != expected or (sequence_parallel and tokens % self.ranks):
            split = f" split evenly over {self.ranks} ranks" if sequence_parallel else ""
            raise ValueError(f"{name} is {shape}, but must be {expected} for {tokens} tokens{split}")
        if hidden.device != self.weight.device:
            raise ValueError(f"{name} is on {hidden.device}, but its weight is on {self.weight.device}")
        hidden = hidden.detach().to(self.weight.dtype)
        return self.stack(hidden).flatten(0, 1) if sequence_parallel else hidden

    def checked_ids(self, token_ids: Tensor) -> Tensor:
        if token_ids.is_floating_point():
            raise ValueError(f"token_ids must be integers, not {token_ids.dtype}")
        wrong = (token_ids < 0) | (token_ids >= self.vocab_size)
        if wrong.any():
            raise ValueError(f"token id {int(token_ids[wrong][0])} is outside 0 to {self.vocab_size - 1}")
        return token_ids.long()
