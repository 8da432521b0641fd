"""The attention context, which tells the layers what kind of pass they are in.

| context          | the pass                                                    |
| ---------------- | ----------------------------------------------------------- |
| `Segments`       | trains on or scores a pack of prompts and their responses   |
| `PrefillContext` | runs whole prompts, and fills each layer's cache            |
| `DecodeContext`  | runs one token of each response, and extends those caches   |

Megatron hands it to every layer, recomputed or not, as `packed_seq_params`.

A "pack" is a training micro-batch. A "row" is one sequence of the decoding batch. To "fork" a row is to
copy it, so that several responses continue one prompt.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from megatron_opdv.models.kernels.decode_attention import DecodeSpans
from megatron_opdv.models.kernels.segments import Segments


class LayerCache(ABC):
    """What one layer remembers while responses are drawn. Each kind of layer has a subclass.

    Its methods replace one tensor at a time, so that the whole cache is never held twice.
    """

    @abstractmethod
    def finish_prefill(self, num_prompts: int) -> None:
        """Join what the prefill passes stored. The cache then has one row for each prompt."""

    @abstractmethod
    def keep_prompts(self, lengths: list[int], kept: list[int]) -> None:
        """Free what belongs to prompts that have no row any more.

        Args:
            lengths: The tokens of each prompt that the cache holds.
            kept: The indices, in `lengths`, of the prompts that stay.
        """

    @abstractmethod
    def keep_rows(self, rows: Tensor, length: int, capacity: int) -> None:
        """Form a new batch from rows of the old one.

        Args:
            rows: [new rows], each one's index in the old batch. An index that repeats forks that row.
            length: The response tokens that each row holds.
            capacity: The response tokens that each new row must be able to hold.
        """


class PrefillContext:
    """The context of passes over whole prompts. In each, the tokens after the prompts are padding."""

    segments: Segments  # the prompts of the current pass

    def __init__(self) -> None:
        self.caches: dict[Hashable, LayerCache] = {}

    def start_pass(
        self, prompt_lengths: Sequence[int], device: torch.device, is_visual: Tensor | None = None
    ) -> None:
        """Begin a prefill pass over prompts of these lengths. The caches append it to the earlier passes."""
        self.segments = Segments(prompt_lengths, responses=[], device=device, is_visual=is_visual)

    def cache_of[Cache: LayerCache](self, layer: Hashable, new_cache: Callable[[], Cache]) -> Cache:
        """Return the cache of a layer, which its module or any other key names. `new_cache` starts it."""
        if layer not in self.caches:
            self.caches[layer] = new_cache()
        return cast(Cache, self.caches[layer])


class DecodeContext:
    """The context of passes over one token of each response. Tokens after `num_rows` are padding.

    Its rows are the prompts until `keep` forks them. Between two calls of `keep`, a pass changes only the
    contents of its tensors, so a CUDA graph can replay it.

    Args:
        prefill: The context of the prompts' passes. This one takes its caches over.
        prompt_lengths: The tokens of each prompt, over all those passes.
        device: Where the caches lie.
    """

    newest_index: Tensor  # [1]: the index, within each response, of the token in this pass
    lengths: Tensor  # [rows], int32: the tokens of each response, with the one in this pass

    def __init__(self, prefill: PrefillContext, prompt_lengths: Sequence[int], device: torch.device) -> None:
        self.capacity = 0  # the tokens that each response can hold
        self._device = device
        self._prompt_lengths = dict(enumerate(prompt_lengths))  # of the prompts that still have a row
        self._prompt_of_row = list(self._prompt_lengths)  # the prompt index of each row, ascending
        self._spans: dict[tuple[int, int | None], DecodeSpans] = {}  # by the arguments of `spans`

        self._caches = prefill.caches
        prefill.caches = {}
        for cache in self._caches.values():
            cache.finish_prefill(len(prompt_lengths))

    @property
    def num_rows(self) -> int:
        """The number of sequences in the batch."""
        return len(self._prompt_of_row)

    def cache_of[Cache: LayerCache](self, layer: Hashable, _new_cache: Callable[[], Cache]) -> Cache:
        """Return the cache that a layer filled during prefill."""
        return cast(Cache, self._caches[layer])

    def keep(self, rows: list[int], length: int, capacity: int) -> None:
        """Form a new batch from rows of the current one. The caches' tensors move.

        Args:
            rows: Each new row's index in the current batch, ascending. One that repeats forks that row.
            length: The response tokens that each row holds.
            capacity: The response tokens that each row must be able to hold from now on.
        """
        self._prompt_of_row = [self._prompt_of_row[row] for row in rows]
        self._drop_unused_prompts()

        indices = torch.tensor(rows).to(self._device, non_blocking=True)
        for cache in self._caches.values():
            cache.keep_rows(indices, length, capacity)

        self.capacity = capacity
        self.newest_index = torch.full((1,), length - 1, device=self._device)
        self.lengths = torch.full((len(rows),), length, dtype=torch.int32, device=self._device)
        self._spans = {}

    def advance(self) -> None:
        """Count one more token in every response. Call it before each pass."""
        self.newest_index += 1
        self.lengths += 1

    def spans(self, group_size: int, window: int | None = None) -> DecodeSpans:
        """Return which keys each query attends to, in layers with `group_size` query heads per key head.

        With a `window`, those layers hold at most so many tokens of each prompt and of each response.
        """
        if (group_size, window) not in self._spans:
            responses_per_prompt = Counter(self._prompt_of_row)
            self._spans[group_size, window] = DecodeSpans(
                [min(length, window or length) for length in self._prompt_lengths.values()],
                list(responses_per_prompt.values()),
                min(self.capacity, window or self.capacity),
                group_size,
                self._device,
            )
        return self._spans[group_size, window]

    def _drop_unused_prompts(self) -> None:
        """Have each cache free the prompts that no row continues."""
        used = set(self._prompt_of_row)
        if len(used) == len(self._prompt_lengths):
            return
        lengths = list(self._prompt_lengths.values())
        kept = [index for index, prompt in enumerate(self._prompt_lengths) if prompt in used]
        for cache in self._caches.values():
            cache.keep_prompts(lengths, kept)
        self._prompt_lengths = {prompt: self._prompt_lengths[prompt] for prompt in sorted(used)}


type AttentionContext = Segments | PrefillContext | DecodeContext


def pad_tokens(x: Tensor, num_tokens: int) -> Tensor:
    """Return `x`, [tokens, ...], with rows of zeros added so that it has `num_tokens` of them."""
    if len(x) == num_tokens:
        return x
    other_dims = (0, 0) * (x.dim() - 1)
    return functional.pad(x, (*other_dims, 0, num_tokens - len(x)))
