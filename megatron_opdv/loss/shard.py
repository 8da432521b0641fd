"""One rank's rows of the output layer, and the collectives that join them.

A "chunk" is a run of tokens whose logits exist at one time. In the shapes of logits, `rows` counts a
chunk's tokens and `width` this rank's part of the vocabulary.
"""

import math
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_opdv.loss.ops import Ops
from megatron_opdv.loss.products import cap_logits_, write_logits

# The most logits in a chunk, by the device's type: enough rows for the products to run at full speed.
CHUNK_LOGITS = {"cuda": 2**28, "cpu": 2**25}


class Scan(NamedTuple):
    """What the losses need from a chunk's logits, over the whole vocabulary."""

    lse: Tensor  # the log-sum-exp, [rows]
    entropy: Tensor  # [rows]
    logprobs: Tensor  # of each row's own token, [rows]
    top_ids: Tensor  # [rows, k], best first
    buckets: Tensor  # [rows, k + 1]: the logits at top_ids, then the log-sum-exp of the rest


class VocabShard:
    """This rank's rows of the output layer. It lives for one call, and reuses one buffer for all logits.

    Args:
        weight: This rank's rows, [padded vocabulary / ranks, hidden size].
        vocab_size: The size of the whole vocabulary without padding, or None if it has none.
        group: The tensor-parallel group, or None if the weight is whole.
        ops: The operations on logits, in PyTorch or as CUDA kernels.
        logit_cap: If set, each logit is cap * tanh(the product / cap).

    Attributes:
        weight: The given rows, detached and without padding. There may be none.
        vocab_start: The token id of the first of them.
    """

    def __init__(
        self,
        weight: Tensor,
        vocab_size: int | None,
        group: dist.ProcessGroup | None,
        ops: Ops,
        logit_cap: float | None = None,
    ) -> None:
        """Take this rank's rows of the LM head's `weight`, and cut off those beyond `vocab_size`.

        `group` is the tensor-parallel group, or None. `ops` has the operations on logits. With `logit_cap`,
        every logit is soft-capped to cap * tanh(logit / cap).
        """
        if weight.ndim != 2 or not weight.is_floating_point():
            found = f"{weight.dtype} {list(weight.shape)}"
            raise ValueError(f"the weight must be floating-point [V, H], not {found}")
        if logit_cap is not None and not 0 < logit_cap < math.inf:
            raise ValueError(f"a cap on logits must be a number above 0, not {logit_cap}")
        self.logit_cap = logit_cap
        self.group = group
        self.ops = ops
        self.rank = 0 if group is None else group.rank()
        self.ranks = 1 if group is None else group.size()

        self.padded_rows = len(weight)  # of each rank, with the padding
        padded_size = self.padded_rows * self.ranks
        self.vocab_size = padded_size if vocab_size is None else vocab_size
        if not 0 < self.vocab_size <= padded_size:
            raise ValueError(
                f"vocab_size is {self.vocab_size}, but {self.ranks} rank(s) hold {padded_size} rows; "
                "if the weight is sharded, pass its tensor-parallel group"
            )

        self.vocab_start = self.rank * self.padded_rows
        # Padding is cut off, not masked, so whatever it holds cannot reach a result.
        padding_start = max(0, self.vocab_size - self.vocab_start)
        self.weight = weight.detach()[:padding_start]
        self._logits_buffer = weight.new_empty(0, dtype=torch.float32)  # grows at first use

    def chunks(self, rows: int) -> list[slice]:
        """Split `rows` tokens into even chunks within CHUNK_LOGITS. They are the same on every rank.

        No chunk is larger than the first, so the buffer for logits is allocated once.
        """
        if not rows:
            return []
        max_logits = CHUNK_LOGITS.get(self.weight.device.type, 2**25)
        if self.logit_cap:
            max_logits //= 2  # `cap_slopes` makes a second tensor of the logits' size
        max_rows = max(1, max_logits // self.padded_rows)
        chunk_count = math.ceil(rows / max_rows)
        chunk_rows = math.ceil(rows / chunk_count)
        return [slice(start, start + chunk_rows) for start in range(0, rows, chunk_rows)]

    def logits(self, hidden: Tensor) -> Tensor:
        """Compute this shard's logits [rows, width] of `hidden` [rows, hidden size].

        The next call overwrites them. They are always float32, so that they match those of `Ops.dot`.
        """
        rows = len(hidden)
        if len(self._logits_buffer) < rows:
            self._logits_buffer = self._logits_buffer.new_empty(rows, len(self.weight))
        return cap_logits_(write_logits(self._logits_buffer[:rows], hidden, self.weight), self.logit_cap)

    def cap_slopes(self, logits: Tensor) -> Tensor | None:
        """Return the derivative of the soft cap, 1 - (logit / cap)**2, at each of the capped `logits`.

        The result is None if there is no cap.
        """
        if self.logit_cap is None:
            return None
        return logits.square().div_(-(self.logit_cap**2)).add_(1)

    def scan(self, logits: Tensor, token_ids: Tensor, k: int = 0) -> Scan:
        """Compute each token's log-sum-exp, entropy, log-probability and top k over the whole vocabulary.

        It joins all tensor-parallel ranks' logits, so every rank of the group must call it.

        Args:
            logits: [rows, width], over this rank's shard of the vocabulary.
            token_ids: [rows], the token whose log-probability is wanted from each row.
            k: How many of the best ids to find.
        """
        summary, keys = self.ops.scan(logits, self.vocab_start, token_ids, k)
        statistics, top_ids, buckets = self.ops.merge(self.all_gather(summary), self.all_gather(keys))
        lse, entropy, logprobs = statistics.unbind(1)
        return Scan(lse, entropy, logprobs, top_ids, buckets)

    def all_gather(self, local: Tensor) -> Tensor:
        """Return every rank's `local`, stacked along a new first axis."""
        if self.ranks == 1:
            return local[None]
        gathered = local.new_empty(self.ranks, *local.shape)
        if local.numel():
            dist.all_gather(list(gathered), local.contiguous(), group=self.group)
        return gathered

    def all_reduce_sum(self, local: Tensor) -> Tensor:
        """Sum `local` over the ranks in place, and return it."""
        if self.ranks > 1 and local.numel():
            dist.all_reduce(local, group=self.group)
        return local

    def gather_hidden(
        self, name: str, hidden: Tensor, tokens: int, sequence_parallel: bool = False
    ) -> Tensor:
        """Return the hidden states of all tokens, [tokens, hidden size], detached and in the weight's type.

        Args:
            name: What an error message calls `hidden`.
            hidden: [tokens, hidden size], or with `sequence_parallel` this rank's equal part of the tokens.
            tokens: The number of tokens on all ranks together.
            sequence_parallel: Whether the parts must be gathered from the ranks.

        Raises:
            ValueError: If `hidden` has the wrong shape or device.
        """
        local_tokens = tokens // self.ranks if sequence_parallel else tokens
        expected = [local_tokens, self.weight.shape[1]]
        shape = list(hidden.shape)
        splits_unevenly = sequence_parallel and tokens % self.ranks != 0
        if shape != expected or splits_unevenly:
            split = f" split evenly over {self.ranks} ranks" if sequence_parallel else ""
            raise ValueError(f"{name} is {shape}, but must be {expected} for {tokens} tokens{split}")
        if hidden.device != self.weight.device:
            raise ValueError(f"{name} is on {hidden.device}, but its weight is on {self.weight.device}")

        hidden = hidden.detach().to(self.weight.dtype)
        if sequence_parallel:
            return self.all_gather(hidden).flatten(0, 1)
        return hidden

    def checked_ids(self, token_ids: Tensor) -> Tensor:
        """Return `token_ids` as int64, or raise ValueError if one is not an id. It waits for the GPU."""
        if token_ids.is_floating_point():
            raise ValueError(f"token_ids must be integers, not {token_ids.dtype}")
        out_of_range = (token_ids < 0) | (token_ids >= self.vocab_size)
        if out_of_range.any():
            wrong_id = int(token_ids[out_of_range][0])
            raise ValueError(f"token id {wrong_id} is outside 0 to {self.vocab_size - 1}")
        return token_ids.long()
