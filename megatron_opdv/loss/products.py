"""The head's matrix products. Their results are float32 whatever goes in."""

import functools

import torch
from torch import Tensor

_BLOCK = 4096  # vocabulary rows widened at a time where the backend has no mixed product


@functools.cache
def operand_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """`dtype` if this device multiplies it into float32 results, as cuBLAS does; else float32."""
    if device.type != "cuda" or dtype not in (torch.bfloat16, torch.float16):
        return torch.float32
    ones, out = (torch.ones(8, 8, device=device, dtype=kind) for kind in (dtype, torch.float32))
    try:
        torch.addmm(out, ones, ones.T, out_dtype=torch.float32, out=out)
    except (RuntimeError, TypeError):
        return torch.float32
    return dtype if bool((out == 9).all()) else torch.float32


def _add_product(out: Tensor, left: Tensor, right: Tensor, beta: int = 1, alpha: float = 1) -> None:
    if out.dtype == left.dtype:
        out.addmm_(left, right, beta=beta, alpha=alpha)
    elif out.dtype == torch.float32:
        torch.addmm(out, left, right, out_dtype=torch.float32, beta=beta, alpha=alpha, out=out)
    else:
        out.add_(left @ right, alpha=alpha)


def _blocks(weight: Tensor, dtype: torch.dtype) -> list[slice]:
    size = max(1, len(weight)) if weight.dtype == dtype else _BLOCK
    return [slice(start, start + size) for start in range(0, len(weight), size)]


def write_logits(out: Tensor, hidden: Tensor, weight: Tensor) -> Tensor:
    dtype = operand_dtype(weight.device, weight.dtype)
    hidden = hidden.to(dtype)
    for block in _blocks(weight, dtype):
        _add_product(out[:, block], hidden, weight[block].to(dtype).T, beta=0)
    return out


def add_hidden_gradient(out: Tensor, gradient: Tensor, weight: Tensor, factor: float) -> None:
    for block in _blocks(weight, gradient.dtype):
        _add_product(out, gradient[:, block], weight[block].to(gradient.dtype), alpha=factor)


def add_weight_gradient(out: Tensor, gradient: Tensor, hidden: Tensor, factor: float) -> None:
    hidden = hidden.to(gradient.dtype)
    whole = out.dtype == torch.float32
    for block in _blocks(out, out.dtype if whole else gradient.dtype):
        _add_product(out[block], gradient[:, block].T, hidden, alpha=factor)
