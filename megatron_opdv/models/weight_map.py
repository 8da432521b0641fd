"""The reversible map between a family's Megatron parameters and its Hugging Face tensors.

Every tensor counts as a matrix, [first dimension, all others]. Loading, checkpoints, export and the push to
a rollout engine all go through `Rule.blocks`.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor

type Shape = tuple[int, ...]


@dataclass(frozen=True)
class Part:
    """The rows of a Hugging Face tensor that go into a parameter: `length` from `start`, or else all."""

    name: str
    shape: Shape
    start: int = 0
    length: int | None = None
    every: int | None = None  # where set, `length` rows come again at this interval, to the tensor's end

    @property
    def matrix(self) -> tuple[int, int]:
        return self.shape[0], math.prod(self.shape[1:])

    def runs(self, dim: int, group: int, groups: int) -> list[tuple[int, int]]:
        length = self.length or self.matrix[dim]
        if self.every is None:
            return [(self.start + group * (length // groups), length // groups)]
        count = self.shape[0] // self.every // groups
        return [(self.start + (group * count + index) * self.every, length) for index in range(count)]


@dataclass(frozen=True)
class Block:
    """A rectangle of a Hugging Face tensor, and the view of local memory that holds it."""

    part: Part
    row: int
    column: int
    data: Tensor

    @property
    def region(self) -> tuple[slice, slice]:
        rows, columns = self.data.shape
        return slice(self.row, self.row + rows), slice(self.column, self.column + columns)


@dataclass(frozen=True)
class Rule:
    """Builds a parameter: each part is cut into groups, which are interleaved and split evenly over ranks."""

    name: str  # Megatron's, with local layers; layers count through the whole model
    parts: tuple[Part, ...]
    dim: int | None = None  # along which ranks divide it; None where each has it all
    groups: int | None = None  # by default, one a rank

    @property
    def is_expert(self) -> bool:
        """Whether its ranks are the expert-parallel ones, not the tensor-parallel ones."""
        return ".mlp.experts." in self.name

    def local_matrix(self, ranks: int) -> tuple[int, int]:
        size = list(self.parts[0].matrix)
        size[self.dim or 0] = sum(length for _, _, length in self._runs(0, ranks))
        return size[0], size[1]

    def blocks(self, flat: Tensor, rank: int, ranks: int, start: int = 0) -> Iterator[Block]:
        """Where `flat`, this rank's parameter from element `start` on, lies in Hugging Face's tensors."""
        dim, width = self.dim or 0, self.local_matrix(ranks)[1]
        for corner, box in _rectangles(flat, start, width):
            offset = 0
            for part, source, length in self._runs(rank, ranks):
                # A padded vocabulary's last rows are in no Hugging Face tensor.
                end = offset + min(length, part.matrix[dim] - source)
                low, high = max(offset, corner[dim]), min(end, corner[dim] + box.shape[dim])
                if low < high:
                    place = list(corner)
                    place[dim] = source + low - offset
                    yield Block(part, place[0], place[1], box.narrow(dim, low - corner[dim], high - low))
                offset += length

    def _runs(self, rank: int, ranks: int) -> Iterator[tuple[Part, int, int]]:
        if self.dim is None:
            rank, ranks = 0, 1
        groups = self.groups or ranks
        for group in range(rank * groups // ranks, (rank + 1) * groups // ranks):
            for part in self.parts:
                for source, length in part.runs(self.dim or 0, group, groups):
                    yield part, source, length


def _rectangles(flat: Tensor, start: int, width: int) -> Iterator[tuple[tuple[int, int], Tensor]]:
    """A flat stretch of a matrix is the end of a row, some whole rows, and the start of a row."""
    head = min(-start % width, len(flat))
    body = (len(flat) - head) // width * width
    for piece in flat.split([head, body, len(flat) - head - body]):
        if len(piece):
            yield divmod(start, width), piece.view(-1, min(width, len(piece)))
        start += len(piece)


def whole(name: str, source: str, *shape: int) -> Rule:
    return Rule(name, (Part(source, shape),))


def norm(name: str, source: str, size: int, bias: bool = False) -> list[Rule]:
    return [whole(f"{name}.{kind}", f"{source}.{kind}", size) for kind in ["weight", "bias"][: 1 + bias]]


def column_linear(name: str, parts: list[Part], groups: int | None = None, bias: bool = False) -> list[Rule]:
    """Each part has the name of a Hugging Face module and the shape of that module's weight."""
    weights = tuple(replace(part, name=f"{part.name}.weight") for part in parts)
    biases = tuple(replace(part, name=f"{part.name}.bias", shape=part.shape[:1]) for part in parts)
    return [Rule(f"{name}.weight", weights, 0, groups), Rule(f"{name}.bias", biases, 0, groups)][: 1 + bias]


def row_linear(name: str, source: str, rows: int, columns: int, bias: bool = False) -> list[Rule]:
    weight = Rule(f"{name}.weight", (Part(f"{source}.weight", (rows, columns)),), dim=1)
    return [weight, whole(f"{name}.bias", f"{source}.bias", rows)][: 1 + bias]


def gated_mlp(name: str, source: str, hidden: int, width: int) -> list[Rule]:
    gate_and_up = [Part(f"{source}.{each}_proj", (width, hidden)) for each in ("gate", "up")]
    return [
        *column_linear(f"{name}.linear_fc1", gate_and_up),
        *row_linear(f"{name}.linear_fc2", f"{source}.down_proj", hidden, width),
    ]


def local_name(name: str) -> str:
    """A parameter's name with local layers, given its name with those or with Transformer Engine's."""
    name = re.sub(r"self_attention\.(linear_qkv|in_proj)\.layer_norm_", "input_layernorm.", name)
    return name.replace("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm.")
