"""The three forms in which files hold a layer's experts.

Ours is transformers' own: stacked as [experts, outputs, inputs]. Files may also have that transposed, as
Qwen3-VL's do, or a tensor for each expert's gate, up and down projection.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from megatron_opdv.models.weight_map import Part, Shape

type Form = Literal["stacked", "transposed", "separate"]

_STACKED = re.compile(r"(model\..*\.experts)\.(gate_up|down)_proj")


class Stored(NamedTuple):
    """A tensor of a file, and where it lies in one of ours."""

    name: str
    shape: Shape
    within: str
    transposed: bool = False
    expert: int | None = None
    row: int = 0

    def cut_from(self, whole: Tensor) -> Tensor:
        if self.expert is not None:
            return whole[self.expert, self.row : self.row + self.shape[0]]
        return whole.transpose(1, 2) if self.transposed else whole


def form_of(shapes: Mapping[str, Shape], hidden: int) -> Form:
    """One of a layer's two stacks may be square, so both are asked."""
    stacks = {found[2]: shape for name, shape in shapes.items() if (found := _STACKED.fullmatch(name))}
    if not stacks:
        return "separate"
    ours = stacks.get("gate_up", ())[2:] == stacks.get("down", ())[1:2] == (hidden,)
    return "stacked" if ours else "transposed"


def stored_as(part: Part, form: Form) -> list[Stored]:
    if form == "stacked" or not (found := _STACKED.fullmatch(part.name)):
        return [Stored(part.name, part.shape, part.name)]
    (count, rows, columns), names = part.shape, found[2].split("_")
    if form == "transposed":
        return [Stored(part.name, (count, columns, rows), part.name, transposed=True)]
    rows //= len(names)
    return [
        Stored(
            f"{found[1]}.{expert}.{name}_proj.weight", (rows, columns), part.name, False, expert, index * rows
        )
        for expert in range(count)
        for index, name in enumerate(names)
    ]


def read_rows(part: Part, rows: slice, form: Form, open_slice: Callable[[str], Any]) -> Tensor:
    """These rows of one of our tensors. Only they are read."""
    pieces = stored_as(part, form)
    if pieces[0].expert is None:
        return pieces[0].cut_from(open_slice(part.name)[rows])
    own = (each for each in pieces if each.expert in range(rows.start, rows.stop))
    return torch.cat([open_slice(each.name)[:] for each in own]).view(-1, *part.shape[1:])


def in_form(weights: Iterable[tuple[str, Tensor]], form: Form) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in weights:
        for each in stored_as(Part(name, tuple(tensor.shape)), form):
            yield each.name, each.cut_from(tensor).contiguous()
