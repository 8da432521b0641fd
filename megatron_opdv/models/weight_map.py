"""The reversible map between a family's Megatron parameters and its Hugging Face tensors.

Every tensor counts as a matrix, [first dimension, all others]. Loading, checkpoints, export and the weights
sent to vLLM all go through `Rule.blocks`.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from torch import Tensor

type Shape = tuple[int, ...]
# "linear" is a linear layer's weight, which a converter may change; "lookup", a table that is only indexed.
# A "constant" is a buffer in transformers' model: it is loaded, and never trained.
type Role = Literal["linear", "lookup", "constant", "other"]


class Run(NamedTuple):
    """Consecutive rows, or columns, of a Hugging Face tensor."""

    start: int
    length: int


@dataclass(frozen=True)
class Part:
    """The rows of a Hugging Face tensor that go into a parameter: `length` from `start`, or else all."""

    name: str  # of the tensor, in Hugging Face's files
    shape: Shape  # of the whole tensor
    start: int = 0
    length: int | None = None
    stride: int | None = None  # where set, `length` rows come again at this interval, to the tensor's end
    adaptable: bool = True  # False for a linear layer's part that must take no adapter

    @property
    def matrix(self) -> tuple[int, int]:
        """The tensor's rows and columns as a matrix."""
        return math.prod(self.shape[:1]), math.prod(self.shape[1:])

    def runs(self, dim: int, group: int, groups: int) -> list[Run]:
        """Cut this part into `groups` equal pieces, and return the row or column ranges of piece `group`.

        Args:
            dim: 0 to cut its rows, or 1 to cut its columns.
            group: Counts from 0.
            groups: The number of pieces.
        """
        length = self.length or self.matrix[dim]
        if self.stride is None:
            group_length = length // groups
            return [Run(self.start + group * group_length, group_length)]
        runs_per_group = self.shape[0] // self.stride // groups
        repeats = range(group * runs_per_group, (group + 1) * runs_per_group)
        return [Run(self.start + repeat * self.stride, length) for repeat in repeats]


@dataclass(frozen=True)
class Block:
    """A rectangle of a Hugging Face tensor, and the view of local memory that holds it."""

    part: Part  # names the tensor
    row: int  # of the rectangle's first element, in the tensor as a matrix
    column: int
    data: Tensor  # [rows, columns]

    @property
    def region(self) -> tuple[slice, slice]:
        """The index that selects this rectangle from the tensor as a matrix."""
        rows, columns = self.data.shape
        return slice(self.row, self.row + rows), slice(self.column, self.column + columns)


@dataclass(frozen=True)
class Rule:
    """Says how one of our parameters is made of Hugging Face tensors.

    Each part is cut into groups, the parts' groups are interleaved, and ranks get equally many groups. For
    example, a fused QKV weight has the parts q, k and v, and a group for each key head.
    """

    name: str  # as in Megatron without Transformer Engine; layers count through the whole model
    parts: tuple[Part, ...]
    dim: int | None = None  # along which ranks shard it; None where each has it all
    groups: int | None = None  # by default, one a rank
    role: Role = "other"

    @property
    def is_expert(self) -> bool:
        """Whether it is sharded over the expert-parallel ranks, not the tensor-parallel ones."""
        return ".mlp.experts." in self.name

    @property
    def in_encoder(self) -> bool:
        """Whether it belongs to the vision encoder. The projector does not."""
        return self.name.startswith("encoder.")

    def local_matrix(self, ranks: int) -> tuple[int, int]:
        """Return the rows and columns of one rank's shard, where there are `ranks` of them."""
        rows, columns = self.parts[0].matrix
        length = sum(run.length for _, run in self._runs(rank=0, ranks=ranks))
        if self.dim == 1:
            return rows, length
        return length, columns

    def blocks(self, flat: Tensor, rank: int, ranks: int, start: int = 0) -> Iterator[Block]:
        """Yield the rectangles of Hugging Face's tensors that a piece of a rank's shard holds.

        Args:
            flat: [elements], consecutive elements of the flattened shard. The blocks' `data` are views of it.
            rank: Whose shard it is.
            ranks: The number of shards.
            start: The index of `flat[0]` in the flattened shard.
        """
        _, width = self.local_matrix(ranks)
        for corner, rectangle in _rectangles(flat, start, width):
            yield from self._blocks_in(rectangle, corner, rank, ranks)

    def _blocks_in(
        self, rectangle: Tensor, corner: tuple[int, int], rank: int, ranks: int
    ) -> Iterator[Block]:
        """Split a rectangle of a rank's shard into the parts of Hugging Face tensors that it holds.

        `corner` is the rectangle's first row and column in the shard. Along its sharded dimension, the shard
        is a series of runs: consecutive rows, or columns, of one Hugging Face tensor each.
        """
        dim = self.dim or 0
        rectangle_start = corner[dim]
        rectangle_end = rectangle_start + rectangle.shape[dim]
        run_start = 0  # like the two above, it counts along `dim` in the shard
        for part, run in self._runs(rank, ranks):
            # A padded vocabulary's last rows are in no Hugging Face tensor.
            stored_length = min(run.length, part.matrix[dim] - run.start)
            overlap_start = max(run_start, rectangle_start)
            overlap_end = min(run_start + stored_length, rectangle_end)
            if overlap_start < overlap_end:
                hf_corner = list(corner)
                hf_corner[dim] = run.start + overlap_start - run_start
                data = rectangle.narrow(dim, overlap_start - rectangle_start, overlap_end - overlap_start)
                yield Block(part, hf_corner[0], hf_corner[1], data)
            run_start += run.length

    def _runs(self, rank: int, ranks: int) -> Iterator[tuple[Part, Run]]:
        """Yield the pieces of a rank's shard in order: each a Hugging Face tensor's rows or columns."""
        if self.dim is None:
            rank = 0
            ranks = 1
        groups = self.groups or ranks
        for group in range(rank * groups // ranks, (rank + 1) * groups // ranks):
            for part in self.parts:
                for run in part.runs(self.dim or 0, group, groups):
                    yield part, run


def _rectangles(flat: Tensor, start: int, width: int) -> Iterator[tuple[tuple[int, int], Tensor]]:
    """Split consecutive elements of a matrix into the end of a row, some whole rows, and the start of a row.

    Args:
        flat: [elements].
        start: The index of `flat[0]` in the flattened matrix.
        width: The matrix's columns.

    Yields:
        For each piece that is not empty: its first element's row and column, and a view of it as a matrix.
    """
    head = min(-start % width, len(flat))
    body = (len(flat) - head) // width * width
    tail = len(flat) - head - body
    for piece in flat.split([head, body, tail]):
        if len(piece):
            yield divmod(start, width), piece.view(-1, min(width, len(piece)))
        start += len(piece)


def replicated_rule(name: str, hf_name: str, shape: Shape, role: Role = "other") -> Rule:
    """Return the rule of a parameter that is one Hugging Face tensor, and that every rank holds whole."""
    return Rule(name, (Part(hf_name, shape),), role=role)


def norm_rules(name: str, hf_name: str, size: int, bias: bool = False) -> list[Rule]:
    """Return the rules of a norm over `size` channels, given the module's name here and in Hugging Face."""
    rules = [replicated_rule(f"{name}.weight", f"{hf_name}.weight", (size,))]
    if bias:
        rules.append(replicated_rule(f"{name}.bias", f"{hf_name}.bias", (size,)))
    return rules


def column_linear_rules(
    name: str, parts: Sequence[Part], groups: int | None = None, bias: bool = False
) -> list[Rule]:
    """Return the rules of a column-parallel layer, which may fuse several Hugging Face modules.

    Args:
        name: The layer's name in our model.
        parts: Each has the name of a Hugging Face module and the shape of that module's weight.
        groups: As in `Rule`.
        bias: Whether the layer has one.
    """
    weights = tuple(replace(part, name=f"{part.name}.weight") for part in parts)
    rules = [Rule(f"{name}.weight", weights, dim=0, groups=groups, role="linear")]
    if bias:
        biases = tuple(replace(part, name=f"{part.name}.bias", shape=part.shape[:1]) for part in parts)
        rules.append(Rule(f"{name}.bias", biases, dim=0, groups=groups))
    return rules


def row_linear_rules(name: str, hf_name: str, outputs: int, inputs: int, bias: bool = False) -> list[Rule]:
    """Return the rules of a row-parallel layer, whose whole weight is [outputs, inputs]."""
    weight = Part(f"{hf_name}.weight", (outputs, inputs))
    rules = [Rule(f"{name}.weight", (weight,), dim=1, role="linear")]
    if bias:
        rules.append(replicated_rule(f"{name}.bias", f"{hf_name}.bias", (outputs,)))
    return rules


def gated_mlp_rules(name: str, hf_name: str, hidden_size: int, width: int) -> list[Rule]:
    """Return the rules of a gated MLP with no bias, whose first layer fuses `gate_proj` and `up_proj`."""
    gate = Part(f"{hf_name}.gate_proj", (width, hidden_size))
    up = Part(f"{hf_name}.up_proj", (width, hidden_size))
    return [
        *column_linear_rules(f"{name}.linear_fc1", [gate, up]),
        *row_linear_rules(f"{name}.linear_fc2", f"{hf_name}.down_proj", hidden_size, width),
    ]


def local_name(name: str) -> str:
    """Return a parameter's name as Megatron's local layers have it. The weight map uses those names.

    Transformer Engine holds a norm inside the linear layer after it, so such a norm's name is changed. Any
    other name is returned as it is.
    """
    name = re.sub(r"self_attention\.(linear_qkv|in_proj)\.layer_norm_", "input_layernorm.", name)
    return name.replace("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm.")
