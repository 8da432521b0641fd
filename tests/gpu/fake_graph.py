"""A CUDA graph for the fake GPU. Like a real one, it keeps addresses and numbers, and runs no Python."""

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves


def tensors_in(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class FakeGraph:
    def __init__(self, gpu):
        self._gpu = gpu
        self._launches = []
        self._before = {}  # each storage that the capture met, and a copy of it

    def capture_begin(self, capture_error_mode):
        self._gpu.capturing = self

    def record(self, kernel, args, kwargs):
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
        self._gpu.calls["graph"] += 1
        with _disable_current_modes():
            for kernel, args, kwargs, captured in self._launches:
                for target, value in zip(
                    tensors_in(captured), tensors_in(kernel(*args, **kwargs)), strict=True
                ):
                    if target is not value:
                        target.copy_(value)
