"""Counts the operations that a decoding pass launches for each layer. The count is the same on any device."""

from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_opdv.models.kernels.compiled import Compiled
from megatron_opdv.rollout.embedded.engine import EmbeddedEngine
from megatron_opdv.rollout.protocol import Request, Sampling


class OperationCounter(TorchDispatchMode):
    """Counts the calls of PyTorch that write a tensor. Views and bare allocations are free."""

    def __init__(self) -> None:
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run the operator `op`, and count it if it writes in place or fills a newly allocated tensor."""
        result = op(*args, **(kwargs or {}))
        new_storages = _storage_addresses(result) - _storage_addresses((args, kwargs))
        fills_new_tensor = bool(new_storages) and "empty" not in op.__name__
        if op._schema.is_mutable or fills_new_tensor:
            self.count += 1
        return result


def operations_per_layer(engine: EmbeddedEngine, request: Request) -> float:
    """Return the mean operations a layer in one decoding pass, over one token of eight responses.

    A function that a GPU compiles counts as one operation.
    """
    counter = OperationCounter()
    counts = []  # the counter's value before and after the layers, in each pass

    def count_as_one(function: Compiled, *rows: Tensor, **constants: Any) -> tuple[Tensor, ...]:
        """Run a compiled function in its uncompiled form, and count all its operators as one."""
        before = counter.count
        results = function.plain(*rows, **constants)
        counter.count = before + 1
        return results

    layers = engine.model.decoder.layers
    with (
        layers[0].register_forward_pre_hook(lambda *_: counts.append(counter.count)),
        layers[-1].register_forward_hook(lambda *_: counts.append(counter.count)),
        mock.patch.object(Compiled, "__call__", count_as_one),
        mock.patch.object(engine.graphs, "enabled", False),  # a CUDA graph's replay would hide its operators
        torch.inference_mode(),  # in which a norm or a linear layer arrives whole, as a GPU runs it
        counter,
    ):
        engine.generate([request], Sampling(n=8, max_tokens=4))
    before_layers, after_layers = counts[-2:]  # of the last pass
    return (after_layers - before_layers) / len(layers)


def _storage_addresses(values: Any) -> set[int]:
    """Return the addresses of the storages of all tensors in a nested structure."""
    return {leaf.untyped_storage().data_ptr() for leaf in tree_leaves(values) if isinstance(leaf, Tensor)}
