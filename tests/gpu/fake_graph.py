"""A CUDA graph for the fake GPU. Like a real one, it keeps addresses and numbers, and runs no Python."""

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves


def tensors_in(values):
    """Return the tensors in nested lists, tuples and dictionaries, in order."""
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class FakeGraph:
    """Stands in for torch.cuda.CUDAGraph on the FakeCuda `gpu`."""

    def __init__(self, gpu):
        self._gpu = gpu
        self._launches = []
        self._before = {}  # each storage that the capture met, and a copy of it

    def capture_begin(self, capture_error_mode):
        """Have the GPU pass each launch to `record`."""
        self._gpu.capturing = self

    def record(self, kernel, args, kwargs):
        """Run a launch, and keep it with its arguments and its result for `replay`."""
        for tensor in tensors_in((args, kwargs)):
            storage = tensor.untyped_storage()
            if storage not in self._before:
                self._before[storage] = storage.clone()
        result = kernel(*args, **kwargs)
        self._launches.append((kernel, args, kwargs, result))
        return result

    def capture_end(self):
        """A real capture runs nothing, so undo what this one wrote."""
        self._gpu.capturing = None
        with _disable_current_modes():
            for storage, copy in self._before.items():
                storage.copy_(copy)
        self._before.clear()

    def replay(self):
        """Run the kept launches again, and write their results over those of the capture."""
        self._gpu.calls["graph"] += 1
        with _disable_current_modes():
            for kernel, args, kwargs, captured in self._launches:
                result = kernel(*args, **kwargs)
                for target, value in zip(tensors_in(captured), tensors_in(result), strict=True):
                    if target is not value:
                        target.copy_(value)
