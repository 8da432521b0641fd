"""What an attention layer remembers while responses are drawn.

A "row" is one sequence of the decoding batch, and its "capacity" the response tokens that it can hold. A
`Pattern` gives the layer's sliding window, if any. Prompts are prefilled in one or more "passes". Inputs
may end in padding for sequence parallelism, which is cut off, and given back as zeros by `pad_tokens`.
"""

import torch
from torch import Tensor

from megatron_opdv.models.kernels.decode_attention import KeysAndValues, decode_attention
from megatron_opdv.models.kernels.pattern_attention import pattern_attention
from megatron_opdv.models.kernels.patterns import Pattern
from megatron_opdv.models.kernels.segments import Segments
from megatron_opdv.models.layers.context import DecodeContext, LayerCache, pad_tokens


class KeyValueCache(LayerCache):
    """One layer's keys and values. A prompt's are held once, and each response holds only its own.

    Layers that have the same keys and values may share one.
    """

    def __init__(self, pattern: Pattern) -> None:
        self._pattern = pattern
        self._stored_pass: Segments | None = None  # the last prefill pass whose keys are stored
        # Each dict has "keys" and "values".
        self._prefilled: dict[str, list[Tensor]] = {"keys": [], "values": []}  # a tensor from each pass
        self._prompts: dict[str, Tensor] = {}  # [tokens of all prompts, key heads, size]
        self._responses: dict[str, Tensor] = {}  # [rows, capacity, key heads, size]

    def prefill(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments) -> Tensor:
        """Attend within whole prompts, and store their keys and values. All are [tokens, heads, size]."""
        num_tokens = segments.prompts.total
        k = k[:num_tokens]
        v = v[:num_tokens]
        if segments is not self._stored_pass:  # of the layers that share this cache, only the first stores
            self._stored_pass = segments
            self._store_prompts(k, v, segments)
        out = pattern_attention(q[:num_tokens], k, v, segments, self._pattern)
        return pad_tokens(out, len(q))

    def decode(self, q: Tensor, k: Tensor, v: Tensor, context: DecodeContext) -> Tensor:
        """Store each row's new key and value, and attend to the cache. All are [rows, heads, size]."""
        num_rows = context.num_rows
        prompts = KeysAndValues(**self._prompts)
        responses = KeysAndValues(**self._responses)
        index, lengths, reach = self._extent(context)
        responses.keys.index_copy_(1, index, k[:num_rows, None])
        responses.values.index_copy_(1, index, v[:num_rows, None])
        queries_per_key = q.shape[1] // k.shape[1]
        spans = context.spans(queries_per_key, self._pattern.window)
        out = decode_attention(q[:num_rows], prompts, responses, lengths, spans, reach)
        return pad_tokens(out, len(q))

    def finish_prefill(self, num_prompts: int) -> None:
        """Join the passes' keys and values, and give each prompt an empty row for responses."""
        self._stored_pass = None
        for name in list(self._prefilled):
            joined = torch.cat(self._prefilled.pop(name))
            self._prompts[name] = joined
            self._responses[name] = joined.new_empty(num_prompts, 0, *joined.shape[1:])

    def keep_prompts(self, lengths: list[int], kept: list[int]) -> None:
        """Keep the keys and values of the prompts with the indices `kept`, given each one's length."""
        for name in self._prompts:
            by_prompt = self._prompts[name].split(lengths)
            self._prompts[name] = torch.cat([by_prompt[index] for index in kept])

    def keep_rows(self, rows: Tensor, length: int, capacity: int) -> None:
        """Copy the first `length` tokens of these rows into new tensors that hold `capacity` tokens."""
        for name in self._responses:
            used = self._responses[name][:, :length].index_select(0, rows)
            allocate = used.new_empty if used.is_cpu else used.new_zeros  # a GPU may read the unused part
            self._responses[name] = allocate(len(rows), capacity, *used.shape[2:])
            self._responses[name][:, :length] = used

    def _store_prompts(self, k: Tensor, v: Tensor, segments: Segments) -> None:
        """Keep one prefill pass's keys and values, [tokens, key heads, size], until all are joined."""
        self._prefilled["keys"].append(k)
        self._prefilled["values"].append(v)

    def _extent(self, context: DecodeContext) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return which part of the cache this decoding pass uses.

        Returns:
            The index at which each response stores its new token, [1]; the keys that each response then
            holds, [rows]; and how many of each prompt's keys count, [1], or None for all.
        """
        return context.newest_index, context.lengths, None


class SlidingCache(KeyValueCache):
    """Holds a window of each prompt and of each response. Keys are rotated already, so any order will do.

    A prompt's tokens lie last first, so those still in reach are always the first so many. A response's
    newest token takes the place of the one that has just left the window.
    """

    def __init__(self, pattern: Pattern) -> None:
        super().__init__(pattern)
        assert pattern.window
        self._window = pattern.window

    def keep_prompts(self, lengths: list[int], kept: list[int]) -> None:
        """Keep these prompts, given their whole lengths."""
        super().keep_prompts([min(length, self._window) for length in lengths], kept)

    def keep_rows(self, rows: Tensor, length: int, capacity: int) -> None:
        """Copy these rows into new tensors of at most a window's tokens.

        The copy keeps the order right, as a ring buffer wraps round only once it has its full size.
        """
        super().keep_rows(rows, min(length, self._window), min(capacity, self._window))

    def _store_prompts(self, k: Tensor, v: Tensor, segments: Segments) -> None:
        """Keep only the last window of each prompt's keys and values, with the last token first."""
        by_prompt = torch.arange(len(k)).split(segments.prompts.lengths)
        last_first = torch.cat([rows.flip(0)[: self._window] for rows in by_prompt])
        last_first = last_first.to(k.device, non_blocking=True)
        super()._store_prompts(k.index_select(0, last_first), v.index_select(0, last_first), segments)

    def _extent(self, context: DecodeContext) -> tuple[Tensor, Tensor, Tensor | None]:
        """As in the base class, for a ring buffer. The prompt gets what the response leaves of the window."""
        index = context.newest_index % self._window
        lengths = context.lengths.clamp(max=self._window)
        return index, lengths, self._window - lengths[:1]
