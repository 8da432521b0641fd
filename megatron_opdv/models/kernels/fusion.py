"""Turns a small function of tensors into one step of autograd, with a compiled forward and backward pass.

Only the function's inputs are kept for the backward pass, which computes the rest again. So a layer keeps the
same tensors whether or not anything is compiled, and the memory estimate holds for both.

"Rows" are a function's positional tensors, which have one row per token, and "weights" are the tensors
among its keyword arguments. The "plain" form of a function is its uncompiled one.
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
    constants: tuple[tuple[str, Any], ...]  # the keyword arguments that are not tensors


class FusedFunction:
    """What `fused` makes of a function. It is called as the function is.

    Attributes:
        function: The plain function.
        forward: Its compiled form.
        backward: The compiled form of its gradient, which takes the arguments of `_gradients`.
    """

    def __init__(self, function: Callable[..., Any], switch: str, linear: bool) -> None:
        self.function = function
        self.linear = linear
        self.__doc__ = function.__doc__
        name = function.__name__.strip("_")
        self.forward = Compiled(name, partial(_outputs, function), switch=switch)
        self.backward = Compiled(
            f"the gradient of {name}",
            plain=partial(_gradients, _vjp_by_autograd, function),
            traced=partial(_gradients, _vjp_by_transform, function),
            switch=switch,
        )

    def __call__(self, *rows: Tensor, **keywords: Any) -> Tensor | tuple[Tensor, ...]:
        """Apply the function: as one step of autograd if any tensor needs a gradient, and else directly."""
        weights = {name: value for name, value in keywords.items() if isinstance(value, Tensor)}
        tensors = (*rows, *weights.values())
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            constants = tuple((name, value) for name, value in keywords.items() if name not in weights)
            call = _Call(len(rows), tuple(weights), constants)
            outputs = _FusedStep.apply(self, call, *tensors)
        else:
            outputs = self.forward(*rows, **keywords)
        return outputs[0] if len(outputs) == 1 else outputs


class _FusedStep(torch.autograd.Function):
    """One call of a `FusedFunction` in the autograd graph. It saves only the inputs."""

    @staticmethod
    def forward(ctx: Any, function: FusedFunction, call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Run the compiled function on `tensors`, which are its rows and then its weights."""
        ctx.function = function
        ctx.call = call
        rows, keywords = _arguments(call, tensors)
        kept = list(tensors)
        if function.linear:
            # A linear function's gradients do not depend on these inputs. Save an expanded zero in place of
            # each, which has its shape and takes no memory.
            for index, tensor in enumerate(rows):
                if tensor.requires_grad:
                    kept[index] = tensor.new_zeros(()).expand_as(tensor)
        ctx.save_for_backward(*kept)
        return function.forward(*rows, **keywords)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        """Run the compiled gradient on the saved inputs, for those of them that need one."""
        needs_grad = ctx.needs_input_grad[2:]  # after `function` and `call`
        wanted = tuple(index for index, is_needed in enumerate(needs_grad) if is_needed)
        rows, keywords = _arguments(ctx.call, ctx.saved_tensors)
        wanted_grads = ctx.function.backward(
            *rows,
            *(grad.contiguous() for grad in output_grads),
            row_count=len(rows),
            weight_names=ctx.call.weight_names,
            wanted=wanted,
            **keywords,
        )
        grads: list[Tensor | None] = [None] * len(needs_grad)
        for index, grad in zip(wanted, wanted_grads, strict=True):
            grads[index] = grad
        return None, None, *grads


def _arguments(call: _Call, tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], dict[str, Any]]:
    """The function's positional and keyword arguments, from the flat list of a call's tensors."""
    weights = dict(zip(call.weight_names, tensors[call.row_count :], strict=True))
    return tensors[: call.row_count], weights | dict(call.constants)


def _outputs(function: Callable[..., Any], *rows: Tensor, **keywords: Any) -> tuple[Tensor, ...]:
    """Call `function`, and return a tuple even if it returns one tensor."""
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
    """Run `function` again, and return the gradients of some of its inputs.

    Args:
        differentiate: `_vjp_by_autograd` or `_vjp_by_transform`.
        function: The plain function.
        rows_and_grads: Its positional arguments, and then the gradients of its outputs.
        row_count: How many positional arguments it has.
        weight_names: Those of `keywords` that are tensors.
        wanted: The indices of the inputs whose gradients to return, counted over rows and then weights.
        keywords: Its keyword arguments.
    """
    rows = rows_and_grads[:row_count]
    output_grads = rows_and_grads[row_count:]
    inputs = [*rows, *(keywords[name] for name in weight_names)]

    def function_of_wanted(*variables: Tensor) -> tuple[Tensor, ...]:
        tensors = list(inputs)
        for index, variable in zip(wanted, variables, strict=True):
            tensors[index] = variable
        weights = dict(zip(weight_names, tensors[row_count:], strict=True))
        return _outputs(function, *tensors[:row_count], **{**keywords, **weights})

    return differentiate(function_of_wanted, [inputs[index] for index in wanted], output_grads)


def _vjp_by_autograd(
    function: Callable[..., tuple[Tensor, ...]], variables: list[Tensor], output_grads: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    """The gradients of `variables`, given those of the outputs of `function(*variables)`."""
    with torch.enable_grad():
        leaves = [variable.detach().requires_grad_() for variable in variables]
        outputs = function(*leaves)
    # Autograd refuses an output that depends on none of the variables.
    dependent_outputs = []
    dependent_grads = []
    for output, grad in zip(outputs, output_grads, strict=True):
        if output.requires_grad:
            dependent_outputs.append(output)
            dependent_grads.append(grad)
    return torch.autograd.grad(dependent_outputs, leaves, dependent_grads)


def _vjp_by_transform(
    function: Callable[..., tuple[Tensor, ...]], variables: list[Tensor], output_grads: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    """`_vjp_by_autograd` in a form that the compiler can trace. It then drops what no gradient needs."""
    pull_back = torch.func.vjp(function, *variables)[1]
    return pull_back(output_grads)
