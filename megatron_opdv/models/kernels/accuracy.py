"""How far a kernel is from its reference, and how far it may be."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from megatron_opdv.errors import first_line

type Kernel = Callable[..., Tensor]


def tolerance(dtype: torch.dtype) -> float:
    """The relative error above which a kernel is wrong, and not just rounded another way."""
    return 0.005 if dtype == torch.float32 else 0.05


def largest_error(results: Sequence[Tensor], references: Sequence[Tensor]) -> float:
    """The largest relative error of any result. It is NaN if a result holds one."""
    errors = []
    for result, reference in zip(results, references, strict=True):
        exact = reference.detach().cpu().double()
        distance = (result.detach().cpu().double() - exact).norm()
        errors.append(distance / exact.norm().clamp(min=1e-30))
    return float(torch.stack(errors).max())


def error_with_gradients(
    kernel: Kernel,
    reference: Kernel,
    inputs: list[Tensor],
    device: torch.device,
    exact: torch.dtype = torch.float32,
) -> float:
    """The largest relative error in the output of `kernel` and in its inputs' gradients.

    `kernel` gets the inputs on `device`. `reference` gets them on the CPU, in the type `exact`.
    """

    @torch.enable_grad()
    def run(function: Kernel, tensors: list[Tensor]) -> list[Tensor]:
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        output = function(*leaves)
        return [output, *torch.autograd.grad(output.float().square().sum(), leaves)]

    results = run(kernel, [tensor.to(device) for tensor in inputs])
    references = run(reference, [tensor.to(exact) for tensor in inputs])
    return largest_error(results, references)


def find_fault(measure_error: Callable[[], float], dtype: torch.dtype) -> str | None:
    """Try an optional kernel. Return None if it is right, else words such as "is wrong by 0.4"."""
    try:
        error = measure_error()
    except Exception as failure:  # an optional kernel may raise anything
        return f"failed ({first_line(failure)})"
    return None if error < tolerance(dtype) else f"is wrong by {error:.2g}"
