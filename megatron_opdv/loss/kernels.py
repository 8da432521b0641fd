"""The operations of ops.py as CUDA kernels, called through ctypes."""

import ctypes
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_opdv.loss.ops import Ops, Terms

_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


class Kernels(Ops):
    """Shapes and types that a kernel does not take fall back to the PyTorch form, with the same results."""

    def __init__(self, library: Path) -> None:
        self._library = ctypes.CDLL(str(library))

    def _launch(self, name: str, rows: int, *arguments: Tensor | float | None) -> None:
        # A copy made here may be freed while the kernel is queued: torch reuses it only on this stream.
        held = [a.contiguous() if isinstance(a, Tensor) else a for a in arguments]
        device = next(a.device for a in held if isinstance(a, Tensor))
        on_gpu = device.type == "cuda"  # tests run the same source on the CPU
        stream = torch.cuda.current_stream(device).cuda_stream if on_gpu else None
        function = getattr(self._library, f"opdv_{name}")
        function.restype = ctypes.c_char_p
        with torch.cuda.device(device) if on_gpu else nullcontext():
            error = function(ctypes.c_void_p(stream), ctypes.c_int(rows), *map(_to_c, held))
        if error:
            raise RuntimeError(f"the {name} kernel did not start: {error.decode()}")

    def scan(self, logits: Tensor, first: int, token_ids: Tensor, k: int) -> tuple[Tensor, Tensor]:
        rows, width = logits.shape
        if not self._library.opdv_can_scan(width, k):
            return super().scan(logits, first, token_ids, k)
        out = logits.new_empty(rows, 4), token_ids.new_empty(rows, k)
        self._launch("scan", rows, logits, width, first, token_ids, k, *out)
        return out

    def merge(self, summaries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        shards, rows, k = keys.shape
        out = summaries.new_empty(rows, 3), keys.new_empty(rows, k), summaries.new_empty(rows, k + 1)
        self._launch("merge", rows, summaries, keys, shards, k, *out)
        return out

    def dot(self, hidden: Tensor, weight: Tensor, first: int, ids: Tensor) -> Tensor:
        if weight.dtype not in _TYPES or hidden.dtype != weight.dtype or not weight.is_contiguous():
            return super().dot(hidden, weight, first, ids)
        (rows, k), (width, size) = ids.shape, weight.shape
        out = hidden.new_empty(rows, k, dtype=torch.float32)
        self._launch("dot", rows, _TYPES[weight.dtype], hidden, weight, size, width, first, ids, k, out)
        return out

    def divergence(
        self, student: Tensor, teacher: Tensor, teacher_lse: Tensor | None, weights: Tensor, alpha: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows, k = len(student), student.shape[1] - 1
        out = student.new_empty(rows), student.new_empty(rows), student.new_empty(rows, k)
        self._launch("divergence", rows, student, teacher, teacher_lse, weights, k, float(alpha), *out)
        return out

    def write_gradient(
        self, logits: Tensor, first: int, lse: Tensor, terms: Terms, dtype: torch.dtype
    ) -> Tensor:
        logits = logits.contiguous()
        rows, width = logits.shape
        gradient = lse, terms.outside, terms.ids, terms.inside, terms.ids.shape[1]
        self._launch("write_gradient", rows, _TYPES[dtype], logits, width, first, *gradient)
        return logits.view(dtype)[:, :width]


def _to_c(argument: Tensor | float | None) -> Any:
    if isinstance(argument, int):
        return ctypes.c_int(argument)
    if isinstance(argument, float):
        return ctypes.c_float(argument)
    return ctypes.c_void_p(None if argument is None else argument.data_ptr())
