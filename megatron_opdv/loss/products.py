"""The head's matrix products. Their results are float32 whatever goes in.

On a GPU each is one cuBLAS call. Where one call cannot do it, the vocabulary is taken a block at a time,
so that no temporary is as large as the weight.
"""

import functools
import os

import torch
from torch import Tensor

_HAS_AVX = torch.backends.cpu.get_cpu_capability().startswith("AVX")
# For float32 on AMD processors oneDNN is twice as fast as MKL, which torch.mm would call.
_HAS_ONEDNN = _HAS_AVX and hasattr(torch.ops.mkldnn, "_linear_pointwise")

# The rows of the weight in a block.
_CPU_BLOCK_ROWS = 2048
_GPU_BLOCK_ROWS = 16384


def operand_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of the LM head's matrix products' inputs, whose outputs must be float32.

    That is `dtype` if the device can multiply it into float32, and else float32.
    """
    return dtype if _supports_float32_output(device, dtype) else torch.float32


def write_logits(out: Tensor, hidden: Tensor, weight: Tensor) -> Tensor:
    """Write `hidden @ weight.T` into `out`, and return `out`.

    Args:
        out: Float32 [tokens, vocabulary].
        hidden: [tokens, hidden size].
        weight: [vocabulary, hidden size].
    """
    dtype = operand_dtype(weight.device, weight.dtype)
    hidden = hidden.to(dtype).contiguous()
    # If the LM head's weight must be converted, blocks keep that copy small.
    converts_weight = weight.dtype != dtype
    for block in _vocab_blocks(weight, needs_temporary=converts_weight):
        _product(hidden, weight[block].to(dtype).T, out[:, block])
    return out


def cap_logits_(logits: Tensor, cap: float | None) -> Tensor:
    """Turn `logits` into cap * tanh(logits / cap) in place, unless `cap` is None, and return them."""
    if cap is None:
        return logits
    return logits.div_(cap).tanh_().mul_(cap)


def add_hidden_gradient(out: Tensor, gradient: Tensor, weight: Tensor, factor: float) -> None:
    """Add `factor * gradient @ weight`, the hidden states' gradient, to `out`.

    Args:
        out: Float32 [tokens, hidden size].
        gradient: The logits' gradient, [tokens, vocabulary].
        weight: [vocabulary, hidden size].
        factor: Scales the product.
    """
    # If the LM head's weight must be converted, blocks keep that copy small.
    converts_weight = weight.dtype != gradient.dtype
    for block in _vocab_blocks(weight, needs_temporary=converts_weight):
        _add_product(out, gradient[:, block], weight[block].to(gradient.dtype), factor)


def add_weight_gradient(out: Tensor, gradient: Tensor, hidden: Tensor, factor: float) -> None:
    """Add `factor * gradient.T @ hidden`, the gradient of the LM head's weight, to `out`.

    Args:
        out: [vocabulary, hidden size].
        gradient: The logits' gradient, [tokens, vocabulary].
        hidden: [tokens, hidden size].
        factor: Scales the product.
    """
    hidden = hidden.to(gradient.dtype)
    # Where addmm cannot accumulate into `out`, the product is a temporary as large as `out`. Taking the
    # vocabulary a block at a time keeps that temporary small.
    product_is_temporary = not _adds_in_place(out, gradient.dtype)
    for block in _vocab_blocks(out, needs_temporary=product_is_temporary):
        _add_product(out[block], gradient[:, block].T, hidden, factor)


def accumulate_product(out: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right` to the float32 `out`, with no temporary where the device can do that.

    The decoder's linear layers use it for their weight gradients. Unlike `_add_product`, its fallback
    rounds the product to the inputs' dtype.
    """
    if left.dtype == out.dtype:
        torch.addmm(out, left, right, out=out)
    elif _supports_float32_output(out.device, left.dtype, addmm=True):
        torch.addmm(out, left, right, out_dtype=torch.float32, out=out)
    else:
        out.add_(left @ right)


@functools.cache
def _supports_float32_output(device: torch.device, dtype: torch.dtype, addmm: bool = False) -> bool:
    """Whether torch.mm, or torch.addmm, multiplies 16-bit matrices into a float32 one on this device.

    It is tried on a small matrix. Some releases of torch have it for mm and lack it for addmm.
    """
    if dtype not in (torch.bfloat16, torch.float16):
        return False
    ones = torch.ones(8, 8, device=device, dtype=dtype)
    out = torch.ones(8, 8, device=device, dtype=torch.float32)
    try:
        if addmm:
            torch.addmm(out, ones.T, ones, out_dtype=torch.float32, out=out)
        else:
            torch.mm(ones, ones.T, out_dtype=torch.float32, out=out)
    except (RuntimeError, TypeError):
        return False
    expected = 9 if addmm else 8  # a sum of eight ones, and addmm adds the 1 in `out`
    return bool((out == expected).all())


def _uses_onednn() -> bool:
    """Whether float32 products on the CPU go to oneDNN."""
    is_enabled = bool(torch.backends.mkldnn.enabled) and os.environ.get("OPDV_ONEDNN") != "0"
    return _HAS_ONEDNN and is_enabled


def _product(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """`left @ right` in float32, written into `out` if that is given."""
    if left.dtype != torch.float32:
        return torch.mm(left, right, out_dtype=torch.float32, out=out)
    if left.is_cpu and _uses_onednn():
        # oneDNN's linear layer computes left @ weight.T. It gets no bias (None) and no activation ("none").
        weight = right.T if right.T.is_contiguous() else right.contiguous().T
        product = torch.ops.mkldnn._linear_pointwise(left, weight, None, "none", [], "")
        return product if out is None else out.copy_(product)
    return torch.mm(left, right, out=out)


def _adds_in_place(out: Tensor, dtype: torch.dtype) -> bool:
    """Whether a product of two matrices of `dtype` is added to `out` by one addmm, with no temporary."""
    if out.dtype == dtype:
        return not out.is_cpu
    return out.dtype == torch.float32 and _supports_float32_output(out.device, dtype, addmm=True)


def _add_product(out: Tensor, left: Tensor, right: Tensor, factor: float) -> None:
    """Add `factor * left @ right` to `out`."""
    if not _adds_in_place(out, left.dtype):
        out.add_(_product(left, right), alpha=factor)
    elif out.dtype == left.dtype:
        out.addmm_(left, right, alpha=factor)
    else:
        torch.addmm(out, left, right, out_dtype=torch.float32, alpha=factor, out=out)


def _vocab_blocks(weight: Tensor, needs_temporary: bool) -> list[slice]:
    """Split the vocabulary, which is the first axis of `weight`, into slices to process one at a time.

    `needs_temporary` says whether the caller makes a temporary as large as its slice. Without one, a GPU
    takes the whole vocabulary at once. A CPU always takes small slices.
    """
    if weight.is_cpu:
        block_rows = _CPU_BLOCK_ROWS
    elif needs_temporary:
        block_rows = _GPU_BLOCK_ROWS
    else:
        block_rows = max(1, len(weight))
    return [slice(start, start + block_rows) for start in range(0, len(weight), block_rows)]
