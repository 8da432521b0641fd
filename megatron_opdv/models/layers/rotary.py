"""RoPE's cosines and sines, made once for a pass through all the layers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Rope:
    """A rotary position embedding. In M-RoPE, each pair of channels follows time, row or column."""

    theta: float
    size: int  # the channels of a head that are rotated, which are twice its pairs
    axes: tuple[int, ...] = ()  # for each pair: 0 for time, 1 for row, 2 for column. By default all are 0
    position_divisor: float = 1.0  # linear scaling, which stretches the context
    moving_pairs: int | None = None  # if set, only the first so many pairs turn

    def frequencies(self) -> Tensor:
        """Return the radians per position of each pair of channels, [pairs]."""
        exponents = torch.arange(0, self.size, 2, dtype=torch.float32) / self.size
        frequencies = 1.0 / self.theta**exponents / self.position_divisor
        if self.moving_pairs is not None:
            frequencies[self.moving_pairs :] = 0
        return frequencies


def interleaved_axes(sections: Sequence[int], size: int) -> tuple[int, ...]:
    """Return `Rope.axes` for interleaved M-RoPE, in which time, row and column take turns.

    Args:
        sections: The config's `mrope_section`: how many pairs follow each axis. The rest follow time.
        size: The rotated channels of a head.
    """
    axes = []
    for pair in range(size // 2):
        turn, axis = divmod(pair, 3)
        axes.append(axis if turn < sections[axis] else 0)
    return tuple(axes)


def cos_and_sin(angles: Tensor) -> Tensor:
    """From angles, [tokens, pairs], to their cosines and sines, [tokens, 2, pairs]."""
    return torch.stack([angles.cos(), angles.sin()], dim=1)


class TextRotary(nn.Module):
    """The language model's rotary embeddings.

    Megatron hands one tensor to all layers. Where their RoPEs differ, it has the pairs of each in turn.

    Args:
        ropes: The RoPE of each layer, or None for a layer that has none.
    """

    frequencies: Tensor  # [pairs]
    axes: Tensor  # [pairs]

    def __init__(self, ropes: Iterable[Rope | None]) -> None:
        super().__init__()
        self._pairs: dict[Rope, slice] = {}
        frequencies = torch.empty(0)
        axes: list[int] = []
        for rope in ropes:
            if rope is None or rope in self._pairs:
                continue
            num_pairs = rope.size // 2
            self._pairs[rope] = slice(len(axes), len(axes) + num_pairs)
            frequencies = torch.cat([frequencies, rope.frequencies()])
            axes += rope.axes or [0] * num_pairs
        self.register_buffer("frequencies", frequencies, persistent=False)
        self.register_buffer("axes", torch.tensor(axes, dtype=torch.long), persistent=False)

    def pairs_of(self, rope: Rope | None) -> slice | None:
        """Return which pairs of the output belong to `rope`, or None if there is nothing to choose."""
        if rope is None or len(self._pairs) == 1:
            return None
        return self._pairs[rope]

    def forward(self, positions: Tensor) -> Tensor:
        """From positions, [3, tokens], to cosines and sines, [tokens, 2, pairs]."""
        position_of_pair = positions.T.index_select(1, self.axes)
        return cos_and_sin(position_of_pair * self.frequencies)
