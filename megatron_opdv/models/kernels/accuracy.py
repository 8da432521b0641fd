"""How far a kernel is from its reference, and how far it may be."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from megatron_opdv.errors import first_line

type Kernel = Callable[..., Tensor]


def tolerance(dtype: torch.dtype) -> float:
    """Return the relative error above which a kernel is wrong, and not just rounded another way."""
    return 0.005 if dtype == torch.float32 else 0.05


def largest_error(results: Sequence[Tensor], references: Sequence[Tensor]) -> float:
    """Return the largest ‖result − reference‖ / ‖reference‖ of any pair, or NaN if a result holds one."""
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
    reference_dtype: torch.dtype = torch.float32,
) -> float:
    """Return the largest relative error in the output of `kernel` and in its inputs' gradients.

    Args:
        kernel: Gets the inputs on `device`.
        reference: Gets them on the CPU, as `reference_dtype`.
        inputs: Floating-point tensors on the CPU.
        device: Where `kernel` runs.
        reference_dtype: The precision of the reference.
    """

    @torch.enable_grad()
    def run(function: Kernel, tensors: list[Tensor]) -> list[Tensor]:
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        output = function(*leaves)
        loss = output.float().square().sum()
        return [output, *torch.autograd.grad(loss, leaves)]

    results = run(kernel, [tensor.to(device) for tensor in inputs])
    references = run(reference, [tensor.to(reference_dtype) for tensor in inputs])
    return largest_error(results, references)


def find_fault(measure_error: Callable[[], float], dtype: torch.dtype) -> str | None:
    """Try a kernel by calling `measure_error`, which returns its relative error in `dtype`.

    Returns:
        None if it is right. Else the words to follow its name in a message, such as "is wrong by 0.4".
    """
    try:
        error = measure_error()
    except Exception as failure:  # an optional kernel may raise anything
        return f"failed ({first_line(failure)})"
    if error < tolerance(dtype):
        return None
    return f"is wrong by {error:.2g}"
