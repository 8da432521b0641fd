"""Turns a small function of tensors into one step of autograd, with a compiled forward and backward pass.

Only the function's inputs are kept for the backward pass, which computes the rest again. So a layer keeps the
same tensors whether or not anything is compiled, and the memory estimate holds for both.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from megatron_opdv.models.kernels.compiled import Compiled


def fused[F: Callable[..., Any]](switch: str = "", linear: bool = False) -> Callable[[F], F]:
    """Decorate a function whose positional arguments are tensors with one row per token.

    Its keyword arguments are weights and constants. It returns a tensor or a tuple of them.

    Args:
        switch: NAME of the --no-NAME-fusion flag that keeps it uncompiled.
        linear: True if it is linear in the positional arguments that get gradients. They are then not kept.
    """

    def decorate(function: F) -> F:
        return cast(F, FusedFunction(function, switch, linear))

    return decorate


class _Call(NamedTuple):
    """How a call's tensors, as one flat list, become the function's arguments."""

    row_count: int  # the positional arguments, which come first
    weight_names: tuple[str, ...]  # of the tensors after them
    constants: tuple[tuple[str, Any], ...]


class FusedFunction:
    def __init__(self, function: Callable[..., Any], switch: str, linear: bool) -> None:
        self.function = function
        self.linear = linear
        self.__doc__ = function.__doc__
        name = function.__name__.strip("_")
        self.forward = Compiled(name, partial(_outputs, function), switch=switch)
        self.backward = Compiled(
            f"the gradient of {name}",
            plain=partial(_gradients, _by_autograd, function),
            traced=partial(_gradients, _by_transform, function),
            switch=switch,
        )

    def __call__(self, *rows: Tensor, **keywords: Any) -> Tensor | tuple[Tensor, ...]:
        weights = {name: value for name, value in keywords.items() if isinstance(value, Tensor)}
        tensors = (*rows, *weights.values())
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            constants = tuple(item for item in keywords.items() if item[0] not in weights)
            outputs = _FusedStep.apply(self, _Call(len(rows), tuple(weights), constants), *tensors)
        else:
            outputs = self.forward(*rows, **keywords)
        return outputs[0] if len(outputs) == 1 else outputs


class _FusedStep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: FusedFunction, call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.function = function
        ctx.call = call
        rows, keywords = _arguments(call, tensors)
        kept = list(tensors)
        if function.linear:
            for index, tensor in enumerate(rows):
                if tensor.requires_grad:
                    kept[index] = tensor.new_zeros(()).expand_as(tensor)
        ctx.save_for_backward(*kept)
        return function.forward(*rows, **keywords)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[2:]
        rows, keywords = _arguments(ctx.call, ctx.saved_tensors)
        grads = iter(
            ctx.function.backward(
                *rows,
                *(grad.contiguous() for grad in output_grads),
                row_count=len(rows),
                weight_names=ctx.call.weight_names,
                wanted=tuple(index for index, is_needed in enumerate(needed) if is_needed),
                **keywords,
            )
        )
        return None, None, *(next(grads) if is_needed else None for is_needed in needed)


def _arguments(call: _Call, tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], dict[str, Any]]:
    weights = dict(zip(call.weight_names, tensors[call.row_count :], strict=True))
    return tensors[: call.row_count], weights | dict(call.constants)


def _outputs(function: Callable[..., Any], *rows: Tensor, **keywords: Any) -> tuple[Tensor, ...]:
    result = function(*rows, **keywords)
    return (result,) if isinstance(result, Tensor) else result


def _gradients(
    differentiate: Callable[..., tuple[Tensor, ...]],
    function: Callable[..., Any],
    *rows_and_grads: Tensor,
    row_count: int,
    weight_names: tuple[str, ...],
    wanted: tuple[int, ...],
    **keywords: Any,
) -> tuple[Tensor, ...]:
    """The gradients of the inputs at the indices `wanted`, counted over the rows and then the weights."""
    inputs = [*rows_and_grads[:row_count], *(keywords[name] for name in weight_names)]

    def of_wanted(*variables: Tensor) -> tuple[Tensor, ...]:
        tensors = list(inputs)
        for index, variable in zip(wanted, variables, strict=True):
            tensors[index] = variable
        weights = dict(zip(weight_names, tensors[row_count:], strict=True))
        return _outputs(function, *tensors[:row_count], **{**keywords, **weights})

    return differentiate(of_wanted, [inputs[index] for index in wanted], rows_and_grads[row_count:])


def _by_autograd(
    function: Callable[..., tuple[Tensor, ...]], variables: list[Tensor], output_grads: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    with torch.enable_grad():
        leaves = [variable.detach().requires_grad_() for variable in variables]
        outputs = function(*leaves)
    reached = [index for index, output in enumerate(outputs) if output.requires_grad]
    return torch.autograd.grad(
        [outputs[index] for index in reached], leaves, [output_grads[index] for index in reached]
    )


def _by_transform(
    function: Callable[..., tuple[Tensor, ...]], variables: list[Tensor], output_grads: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    """The same in a form that the compiler can follow. It then drops whatever no gradient needs."""
    pull_back = torch.func.vjp(function, *variables)[1]
    return pull_back(output_grads)
