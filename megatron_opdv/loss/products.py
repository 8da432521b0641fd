"""The head's matrix products. Their results are float32 whatever goes in.

On a GPU each is one cuBLAS call. Where one call cannot do it, the vocabulary is taken a block at a time,
so that no temporary is as large as the weight.
"""

import functools
import os

import torch
from torch import Tensor

_AVX = torch.backends.cpu.get_cpu_capability().startswith("AVX")
# For float32 on AMD processors oneDNN is twice as fast as MKL, which torch.mm would call.
_ONEDNN = _AVX and hasattr(torch.ops.mkldnn, "_linear_pointwise")


@functools.cache
def _widens(device: torch.device, dtype: torch.dtype, adding: bool = False) -> bool:
    """Whether torch multiplies 16-bit matrices into a float32 one here. Some releases lack it for addmm."""
    if dtype not in (torch.bfloat16, torch.float16):
        return False
    ones, out = (torch.ones(8, 8, device=device, dtype=kind) for kind in (dtype, torch.float32))
    try:
        if adding:
            torch.addmm(out, ones.T, ones, out_dtype=torch.float32, out=out)
        else:
            torch.mm(ones, ones.T, out_dtype=torch.float32, out=out)
    except (RuntimeError, TypeError):
        return False
    return bool((out == 8 + adding).all())


def operand_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """The type in which a weight of `dtype` is multiplied: its own if possible, else float32."""
    return dtype if _widens(device, dtype) else torch.float32


def _product(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    if left.dtype != torch.float32:
        return torch.mm(left, right, out_dtype=torch.float32, out=out)
    if left.is_cpu and _ONEDNN and torch.backends.mkldnn.enabled and os.environ.get("OPDV_ONEDNN") != "0":
        right = right.T if right.T.is_contiguous() else right.contiguous().T
        product = torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
        return product if out is None else out.copy_(product)
    return torch.mm(left, right, out=out)


def _adds_in_place(out: Tensor, dtype: torch.dtype) -> bool:
    if out.dtype == dtype:
        return not out.is_cpu
    return out.dtype == torch.float32 and _widens(out.device, dtype, adding=True)


def _add_product(out: Tensor, left: Tensor, right: Tensor, factor: float) -> None:
    if not _adds_in_place(out, left.dtype):
        out.add_(_product(left, right), alpha=factor)
    elif out.dtype == left.dtype:
        out.addmm_(left, right, alpha=factor)
    else:
        torch.addmm(out, left, right, out_dtype=torch.float32, alpha=factor, out=out)


def _blocks(weight: Tensor, whole: bool) -> list[slice]:
    size = 2048 if weight.is_cpu else max(1, len(weight)) if whole else 16384
    return [slice(start, start + size) for start in range(0, len(weight), size)]


def write_logits(out: Tensor, hidden: Tensor, weight: Tensor) -> Tensor:
    hidden = hidden.to(operand_dtype(weight.device, weight.dtype)).contiguous()
    for block in _blocks(weight, weight.dtype == hidden.dtype):
        _product(hidden, weight[block].to(hidden.dtype).T, out[:, block])
    return out


def add_hidden_gradient(out: Tensor, gradient: Tensor, weight: Tensor, factor: float) -> None:
    for block in _blocks(weight, weight.dtype == gradient.dtype):
        _add_product(out, gradient[:, block], weight[block].to(gradient.dtype), factor)


def add_weight_gradient(out: Tensor, gradient: Tensor, hidden: Tensor, factor: float) -> None:
    hidden = hidden.to(gradient.dtype)
    for block in _blocks(out, _adds_in_place(out, gradient.dtype)):
        _add_product(out[block], gradient[:, block].T, hidden, factor)


def accumulate_product(out: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right` to the float32 `out`, with no temporary where the device can do that."""
    if left.dtype == out.dtype:
        torch.addmm(out, left, right, out=out)
    elif _widens(out.device, left.dtype, adding=True):
        torch.addmm(out, left, right, out_dtype=torch.float32, out=out)
    else:
        out.add_(left @ right)
