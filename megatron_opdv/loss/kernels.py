"""The operations of ops.py as CUDA kernels, called through ctypes."""

import ctypes
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_opdv.loss.ops import LossTerms, Ops

# The enum in csrc/library.cu.
_TYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


class Kernels(Ops):
    """`Ops` on the compiled `library`. What a kernel does not take runs in PyTorch, with the same results."""

    def __init__(self, library: Path) -> None:
        self._library = ctypes.CDLL(str(library))

    def scan(self, logits: Tensor, vocab_start: int, token_ids: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Return each row's log-sum-exp, entropy and top k, as `Ops.scan` does, from one kernel.

        PyTorch does it instead if the shard is empty or too wide, or k is too large.
        """
        rows, width = logits.shape
        if not self._library.opdv_can_scan(width, k):
            return super().scan(logits, vocab_start, token_ids, k)
        summary = logits.new_empty(rows, 4)
        keys = token_ids.new_empty(rows, k)
        self._launch("scan", rows, logits, width, vocab_start, token_ids, k, summary, keys)
        return summary, keys

    def merge(self, summaries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Join the vocabulary shards' statistics and top k, as `Ops.merge` does, in one kernel."""
        shards, rows, k = keys.shape
        statistics = summaries.new_empty(rows, 3)
        top_ids = keys.new_empty(rows, k)
        buckets = summaries.new_empty(rows, k + 1)
        self._launch("merge", rows, summaries, keys, shards, k, statistics, top_ids, buckets)
        return statistics, top_ids, buckets

    def dot(self, hidden: Tensor, weight: Tensor, vocab_start: int, ids: Tensor) -> Tensor:
        """Compute only the logits at `ids` [rows, k], as `Ops.dot` does, in one kernel.

        PyTorch does it instead unless the LM head's `weight` is contiguous and has the dtype of `hidden`.
        """
        if weight.dtype not in _TYPE_CODES or hidden.dtype != weight.dtype or not weight.is_contiguous():
            return super().dot(hidden, weight, vocab_start, ids)
        rows, k = ids.shape
        width, hidden_size = weight.shape
        type_code = _TYPE_CODES[weight.dtype]
        logits = hidden.new_empty(rows, k, dtype=torch.float32)
        self._launch("dot", rows, type_code, hidden, weight, hidden_size, width, vocab_start, ids, k, logits)
        return logits

    def divergence(
        self, student: Tensor, teacher: Tensor, teacher_lse: Tensor | None, weights: Tensor, alpha: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Compute each row's weighted JSD and its gradient, as `Ops.divergence` does, in one kernel."""
        rows = len(student)
        k = student.shape[1] - 1
        losses = student.new_empty(rows)
        tail_scale = student.new_empty(rows)
        top_gradients = student.new_empty(rows, k)
        outputs = (losses, tail_scale, top_gradients)
        self._launch("divergence", rows, student, teacher, teacher_lse, weights, k, float(alpha), *outputs)
        return outputs

    def write_gradient(
        self, logits: Tensor, vocab_start: int, lse: Tensor, terms: LossTerms, dtype: torch.dtype
    ) -> Tensor:
        """Overwrite `logits` [rows, width] with their gradient, as `Ops.write_gradient` does, in one kernel.

        The kernel writes values of `dtype` at the start of each float32 row. The result is a view of those,
        so a 16-bit gradient needs no buffer of its own.
        """
        logits = logits.contiguous()
        rows, width = logits.shape
        self._launch(
            "write_gradient",
            rows,
            _TYPE_CODES[dtype],
            logits,
            width,
            vocab_start,
            lse,
            terms.tail_scale,
            terms.ids,
            terms.top_gradients,
            terms.ids.shape[1],
        )
        return logits.view(dtype)[:, :width]

    def _launch(self, name: str, rows: int, *arguments: Tensor | float | None) -> None:
        """Queue the kernel `name` on the current stream, with one block for each of `rows`.

        `arguments` are the kernel's own, in the order of its function in csrc/library.cu. That function
        returns an error message, or a null pointer.
        """
        # A copy made here may be freed while the kernel is queued: torch reuses it only on this stream.
        contiguous = [value.contiguous() if isinstance(value, Tensor) else value for value in arguments]
        c_arguments = [_to_c(value) for value in contiguous]
        device = next(value.device for value in contiguous if isinstance(value, Tensor))
        on_gpu = device.type == "cuda"  # tests run the same source on the CPU
        stream = torch.cuda.current_stream(device).cuda_stream if on_gpu else None

        function = getattr(self._library, f"opdv_{name}")
        function.restype = ctypes.c_char_p
        with torch.cuda.device(device) if on_gpu else nullcontext():
            error = function(ctypes.c_void_p(stream), ctypes.c_int(rows), *c_arguments)
        if error:
            raise RuntimeError(f"the {name} kernel did not start: {error.decode()}")


def _to_c(argument: Tensor | float | None) -> Any:
    """A kernel's argument as a C value. A tensor becomes its address, and None a null pointer."""
    if argument is None:
        return ctypes.c_void_p(None)
    if isinstance(argument, int):
        return ctypes.c_int(argument)
    if isinstance(argument, float):
        return ctypes.c_float(argument)
    return ctypes.c_void_p(argument.data_ptr())
