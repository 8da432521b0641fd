"""Sliding windows, and images whose tokens attend both ways, as calls of kernels that take no mask.

A kernel computes two shapes of scores: a rectangle, and the causal half of a square. Every pattern here is
cut into those. Where a query sees the later keys of a square, and not the earlier ones, both are reversed.

A "pack" is one long sequence of all its prompts, then all their responses. A "segment" is one prompt or
response, and a response's "parent" is its prompt. "Rows" are token indices in the pack. A "block" is one
rectangle or causal square of scores, and a "span" is a block's queries, or its keys, within a call.
"""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from megatron_opdv.models.kernels.segments import Segments, Spans


@dataclass(frozen=True)
class Pattern:
    """How the keys that a token sees differ from all those up to itself. A response continues its prompt."""

    window: int | None = None  # a token sees only so many of those, itself included; at least 2
    images_both_ways: bool = False  # an image's token also sees the later tokens of that image

    def pairs(self, segments: Segments) -> float:
        """Return the number of pairs of a query and a key that it sees, in a pack."""
        prompt_lengths = segments.prompts.lengths
        pairs = sum(map(self._pairs_in_sequence, prompt_lengths))
        for parent, length in zip(segments.parents, segments.responses.lengths, strict=True):
            prompt_length = prompt_lengths[parent]
            pairs += self._pairs_in_sequence(prompt_length + length) - self._pairs_in_sequence(prompt_length)
        if self.images_both_ways:
            pairs += sum(len(image) * (len(image) - 1) / 2 for image in segments.images)
        return pairs

    def _pairs_in_sequence(self, length: int) -> float:
        """Count the query-key pairs of one causal sequence: a triangle, then a full window a token."""
        widest = min(length, self.window or length)
        return widest * (widest + 1) / 2 + (length - widest) * widest


CAUSAL = Pattern()


class Call(NamedTuple):
    """One call of a kernel on rows gathered from a pack. Query span i attends to key span i."""

    query_rows: Tensor  # [queries]; no row comes twice
    key_rows: Tensor  # [keys]
    queries: Spans
    keys: Spans
    causal: bool


class Calls(NamedTuple):
    """The calls that together give each query of a pack each of its keys once."""

    chunks: Spans  # the segments, cut at each window's length. A chunk attends causally to itself
    others: list[Call]


# All layers with one pattern share a pack's calls, so that their rows are uploaded once.
_planned: WeakKeyDictionary[Segments, dict[Pattern, Calls]] = WeakKeyDictionary()


def calls_for(segments: Segments, pattern: Pattern, device: torch.device) -> Calls:
    """Return the kernel calls that compute attention with this pattern over a pack."""
    by_pattern = _planned.setdefault(segments, {})
    if pattern not in by_pattern:
        by_pattern[pattern] = _Planner(segments, pattern).calls(device)
    return by_pattern[pattern]


class _Blocks:
    """Collects the rectangles, or the causal squares, of one call."""

    def __init__(self, causal: bool) -> None:
        self._causal = causal
        self._queries: list[Tensor] = []  # the rows of each block
        self._keys: list[Tensor] = []

    def __len__(self) -> int:
        return len(self._queries)

    def add(self, queries: list[range], keys: range) -> None:
        """Let the rows in all of `queries` attend to the rows `keys`, unless either has none."""
        if keys and any(queries):
            self._queries.append(torch.cat([_as_tensor(rows) for rows in queries]))
            self._keys.append(_as_tensor(keys))

    def call(self, device: torch.device) -> Call:
        """Return the blocks as one call, with their rows on `device`."""
        queries = Spans([len(rows) for rows in self._queries], device)
        keys = queries if self._causal else Spans([len(rows) for rows in self._keys], device)
        query_rows = torch.cat(self._queries).to(device, non_blocking=True)
        key_rows = torch.cat(self._keys).to(device, non_blocking=True)
        return Call(query_rows, key_rows, queries, keys, self._causal)


class _Planner:
    """Cuts one pack's pattern into blocks. A query is in at most one block of each kind."""

    def __init__(self, segments: Segments, pattern: Pattern) -> None:
        self._window = pattern.window or segments.all.total + 1
        self._chunk_lengths: list[int] = []
        self._shared = _Blocks(causal=False)  # the end of a prompt, as far as all its responses see it
        self._rectangles = _Blocks(causal=False)  # earlier keys that all of a block's queries see
        self._window_edges = _Blocks(causal=True)  # keys that leave the window one by one, reversed
        self._images = _Blocks(causal=True)  # the later tokens of an image, reversed

        ends = accumulate(segments.all.lengths, initial=0)
        rows = [range(start, stop) for start, stop in pairwise(ends)]
        for segment in rows:
            self._add_segment(segment)

        num_prompts = len(segments.prompts.lengths)
        groups: dict[int, list[range]] = {}
        for parent, response in zip(segments.parents, rows[num_prompts:], strict=True):
            groups.setdefault(parent, []).append(response)
        for parent, responses in groups.items():
            self._add_group(rows[parent], responses)

        if pattern.images_both_ways:
            for image in segments.images:
                # Each token also sees the later tokens of its image. In reverse order, that is causal.
                self._images.add([image[:-1][::-1]], image[1:][::-1])

    def calls(self, device: torch.device) -> Calls:
        """Return a call for each kind of block that the pack has."""
        kinds = (self._shared, self._rectangles, self._window_edges, self._images)
        others = [blocks.call(device) for blocks in kinds if blocks]
        return Calls(Spans(self._chunk_lengths, device), others)

    def _add_segment(self, segment: range) -> None:
        """Cut a prompt or a response into chunks, and let each see into the one before it."""
        for start in range(0, len(segment), self._window):
            chunk = segment[start : start + self._window]
            self._chunk_lengths.append(len(chunk))
            self._add_earlier_keys(chunk, segment[:start], reach=self._window - 1)

    def _add_group(self, prompt: range, responses: list[range]) -> None:
        """Add the blocks by which each response's first tokens see their prompt, through the window.

        The ranges are token indices. The last keys of the prompt, which all those tokens see, form one block
        for all the responses.
        """
        reach = self._window - 1
        openings = [response[:reach] for response in responses]
        shared_keys = min(len(prompt), self._window - max(map(len, openings)))
        self._shared.add(openings, prompt[-shared_keys:])
        for opening in openings:
            self._add_earlier_keys(opening, prompt[:-shared_keys], reach - shared_keys)

    def _add_earlier_keys(self, queries: range, keys: range, reach: int) -> None:
        """Add the blocks by which `queries` see the `keys` before them, through a sliding window.

        Both are ranges of token indices. The first query sees the last `reach` keys, and each later query
        one fewer. That shape is cut into rectangles and a triangle, which is causal once it is reversed.
        """
        if not reach or not keys:
            return
        queries = queries[:reach]
        keys = keys[-reach:]
        spare_reach = reach - len(keys)  # the window's edge has not reached `keys` for so many queries
        self._rectangles.add([queries[:spare_reach]], keys)

        at_edge = queries[spare_reach:]
        self._window_edges.add([at_edge[::-1]], keys[: len(at_edge)][::-1])
        self._rectangles.add([at_edge], keys[len(at_edge) :])


def _as_tensor(rows: range) -> Tensor:
    return rows.start + rows.step * torch.arange(len(rows))
