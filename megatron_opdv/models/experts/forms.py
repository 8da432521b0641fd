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

_STACK = re.compile(r"(?P<module>model\..*\.experts)\.(?P<projections>gate_up|down)_proj")


class StoredTensor(NamedTuple):
    """A tensor of a file, and where it lies in one of ours."""

    name: str  # in the file
    shape: Shape  # in the file
    within: str  # the name of our tensor that holds it
    transposed: bool = False  # whether it is all of ours, with outputs and inputs swapped
    expert: int | None = None  # if it is one expert's projection, that expert's index
    row: int = 0  # its first row within that expert: an up projection follows the gate's rows

    def cut_from(self, whole: Tensor) -> Tensor:
        """Return a view of this tensor, given our tensor that holds it."""
        if self.expert is not None:
            return whole[self.expert, self.row : self.row + self.shape[0]]
        if self.transposed:
            return whole.transpose(1, 2)
        return whole


def form_of(shapes: Mapping[str, Shape], hidden: int) -> Form:
    """Return the form of a model's experts, given the shapes in its files and its hidden size."""
    stacks: dict[str, Shape] = {}
    for name, shape in shapes.items():
        match = _STACK.fullmatch(name)
        if match:
            stacks[match["projections"]] = shape
    if not stacks:
        return "separate"
    # One of a layer's two stacks may be square, which looks the same transposed. So both are checked.
    gate_up_inputs = stacks.get("gate_up", ())[2:]
    down_outputs = stacks.get("down", ())[1:2]
    if gate_up_inputs == down_outputs == (hidden,):
        return "stacked"
    return "transposed"


def stored_as(part: Part, form: Form) -> list[StoredTensor]:
    """Return the tensors in which files of this form hold one of ours. Only stacks of experts differ."""
    match = _STACK.fullmatch(part.name)
    if form == "stacked" or not match:
        return [StoredTensor(part.name, part.shape, within=part.name)]
    num_experts, outputs, inputs = part.shape
    if form == "transposed":
        return [StoredTensor(part.name, (num_experts, inputs, outputs), within=part.name, transposed=True)]

    projections = match["projections"].split("_")
    rows = outputs // len(projections)
    tensors = []
    for expert in range(num_experts):
        for index, projection in enumerate(projections):
            name = f"{match['module']}.{expert}.{projection}_proj.weight"
            tensors.append(
                StoredTensor(name, (rows, inputs), within=part.name, expert=expert, row=index * rows)
            )
    return tensors


def read_rows(part: Part, rows: slice, form: Form, open_slice: Callable[[str], Any]) -> Tensor:
    """Return some rows of one of our tensors, and read no others.

    Args:
        part: Names the tensor, and has its shape in our form.
        rows: A range of its first dimension, which in a stack counts experts.
        form: The form of the files.
        open_slice: Gives a stored tensor's lazy slice, by its name.
    """
    stored = stored_as(part, form)
    if stored[0].expert is None:
        return stored[0].cut_from(open_slice(part.name)[rows])
    experts = range(rows.start, rows.stop)
    projections = [open_slice(tensor.name)[:] for tensor in stored if tensor.expert in experts]
    return torch.cat(projections).view(-1, *part.shape[1:])


def in_form(weights: Iterable[tuple[str, Tensor]], form: Form) -> Iterator[tuple[str, Tensor]]:
    """Yield named tensors of ours as files of this form would name and hold them."""
    for name, tensor in weights:
        for stored in stored_as(Part(name, tuple(tensor.shape)), form):
            yield stored.name, stored.cut_from(tensor).contiguous()
