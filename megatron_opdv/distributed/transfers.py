"""Copies between the host and a GPU that neither has to wait for."""

import logging
from functools import cache

import torch
from torch import Tensor

log = logging.getLogger(__name__)


def host_copy(tensor: Tensor, device: torch.device) -> Tensor:
    """Return the tensor in host memory, pinned if `device` is a GPU, which can then read it by itself.

    A copy from the GPU is asynchronous, so the host must not read the result: only upload it again.

    If no more memory can be pinned, it warns once and makes an ordinary copy.
    """
    if device.type != "cuda":
        return tensor
    try:
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    except RuntimeError:
        _warn_of_no_pinned_memory()
        return tensor.cpu()
    return pinned.copy_(tensor, non_blocking=True)


class Upload:
    """Copies host tensors to a GPU on a side stream, so that the copies overlap with later kernels."""

    def __init__(self, tensors: dict[str, Tensor], device: torch.device) -> None:
        # The targets belong to the main stream, so the copies must wait for their memory's earlier uses.
        self._targets = {name: torch.empty_like(tensor, device=device) for name, tensor in tensors.items()}
        stream = _copy_stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for name, tensor in tensors.items():
                self._targets[name].copy_(tensor, non_blocking=True)
        self._copied = stream.record_event()

    def result(self) -> dict[str, Tensor]:
        """Return the tensors on the GPU, for kernels that are queued from now on.

        Call it before dropping the upload, or their memory could be reused while the copies still run.
        """
        torch.cuda.current_stream().wait_event(self._copied)
        return self._targets


@cache
def _copy_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


@cache
def _warn_of_no_pinned_memory() -> None:
    """Warn once in a process."""
    log.warning("This machine can pin no more memory, so the GPU will wait for some of its images.")
