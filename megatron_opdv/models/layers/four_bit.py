"""Holds the frozen weights of the language model's blocks in 4 bits, as bitsandbytes' NF4.

A layer dequantises its weight for each product, forward or backward, and frees it after. That launches one
kernel and reads nothing back, so a CUDA graph can replay it.

A `Rule` describes one parameter: its name, its role, and the `dim` along which tensor ranks shard it.
"""

import logging
import math
import sys
from functools import cache, lru_cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from megatron_opdv.errors import UserError
from megatron_opdv.models.families.base import Family
from megatron_opdv.models.layers.linear import mix_in
from megatron_opdv.models.precision import FLOAT32_BYTES
from megatron_opdv.models.weight_map import Rule

BLOCK_SIZE = 64  # consecutive weights that share one float32 scale
BYTES_PER_WEIGHT = 0.5 + FLOAT32_BYTES / BLOCK_SIZE


def is_quantised(rule: Rule) -> bool:
    """Return whether a parameter is held in 4 bits: a parallel linear layer's weight in the decoder."""
    return rule.role == "linear" and rule.name.startswith("decoder.layers.") and rule.dim is not None


@lru_cache(maxsize=16)  # the search for flags that fit asks many times
def quantised_shapes(family: Family, tensor_ranks: int) -> set[tuple[int, int]]:
    """Return the shapes, [outputs, inputs], of the weights that one tensor rank holds in 4 bits."""
    rules = family.rules(tensor_ranks).values()
    return {rule.local_matrix(tensor_ranks) for rule in rules if is_quantised(rule)}


def blocks_stay_whole(family: Family, tensor_ranks: int) -> bool:
    """Return whether sharding over `tensor_ranks` cuts no quantisation block, which would change values."""
    if tensor_ranks == 1:
        return True
    return all(inputs % BLOCK_SIZE == 0 for _, inputs in quantised_shapes(family, tensor_ranks))


def check_four_bit(family: Family, tensor_ranks: int) -> None:
    """Raise a UserError if a model cannot be held in 4 bits at this tensor-parallel size."""
    if family.experts:
        raise UserError(
            "--load-in-4bit does not take a model with experts, which hold nearly all of its weights. "
            "Remove the flag, and spread them with --expert-model-parallel-size."
        )
    if blocks_stay_whole(family, tensor_ranks):
        return
    divisors = [size for size in range(1, tensor_ranks) if tensor_ranks % size == 0]
    nearest = max(size for size in divisors if blocks_stay_whole(family, size))
    raise UserError(
        f"--load-in-4bit: --tensor-model-parallel-size {tensor_ranks} would cut this model's blocks of "
        f"{BLOCK_SIZE} weights, which changes their values. Use --tensor-model-parallel-size {nearest}, "
        "and give the other GPUs to --pipeline-model-parallel-size."
    )


class FourBitConverter:
    """The LinearConverter that replaces each weight for which `is_quantised` holds by its packed form."""

    def convert(self, linear: nn.Module, rule: Rule) -> nn.Module:
        """Return `linear`, which has become a FourBitLinear if `rule` is one of those."""
        if not is_quantised(rule):
            return linear
        mix_in(linear, FourBitLinear)
        assert isinstance(linear, FourBitLinear)
        linear.allocate_packed()
        return linear


class FourBitLinear(nn.Module):
    """A mixin for Megatron's column-parallel and row-parallel layers, whose collectives stay as they are.

    Attributes:
        weight: Two weights in each byte, [weights / 2, 1].
        scales: The largest magnitude in each block, [blocks], in float32.
        dense_shape: The shape of this rank's dequantised weight, [outputs, inputs].
    """

    weight: nn.Parameter
    scales: Tensor
    dense_shape: torch.Size

    def allocate_packed(self) -> None:
        """Drop the layer's dense weight, which has no values yet, for an empty packed one and its scales."""
        dense = self.weight
        self.dense_shape = dense.shape
        self._dense_dtype = dense.dtype
        packed = dense.new_empty(math.ceil(dense.numel() / 2), 1, dtype=torch.uint8)
        self.weight = nn.Parameter(packed, requires_grad=False)
        blocks = math.ceil(dense.numel() / BLOCK_SIZE)
        self.register_buffer("scales", dense.new_empty(blocks, dtype=torch.float32))

    def quantise(self, dense: Tensor) -> None:
        """Set the weight from its values, `dense`, which has `dense_shape`."""
        packed, state = bitsandbytes_functions().quantize_4bit(dense, blocksize=BLOCK_SIZE, quant_type="nf4")
        self.weight.copy_(packed)
        self.scales.copy_(state.absmax)

    def dequantised(self) -> Tensor:
        """Return the weight as a new tensor of `dense_shape`, in the model's dtype."""
        functions = bitsandbytes_functions()
        state = functions.QuantState(
            self.scales, self.dense_shape, blocksize=BLOCK_SIZE, quant_type="nf4", dtype=self._dense_dtype
        )
        return functions.dequantize_4bit(self.weight, state)

    def _forward_impl(self, *, weight: Tensor, **arguments: Any) -> Tensor:
        """Run Megatron's product with a frozen weight, on the dequantised form of `weight`.

        That product saves its weight for the backward pass. The hooks drop it, and dequantise it again there.
        """
        dense = self.dequantised()
        dense_address = dense.data_ptr()  # autograd keeps the hooks, so they must not refer to `dense`

        def save(tensor: Tensor) -> Tensor | None:
            return None if tensor.data_ptr() == dense_address else tensor

        def restore(saved: Tensor | None) -> Tensor:
            return self.dequantised() if saved is None else saved

        with torch.autograd.graph.saved_tensors_hooks(save, restore):
            return super()._forward_impl(weight=dense, **arguments)  # type: ignore[misc]


@cache
def bitsandbytes_functions() -> ModuleType:
    """Import and return `bitsandbytes.functional`.

    On some CPUs that import has the `kernels` package download and load code from the Hugging Face Hub, for a
    product that we do not use. So `kernels` is hidden meanwhile, and the warning about that is dropped.
    """
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        from bitsandbytes import functional
    finally:
        del sys.modules["kernels"]
        if kernels is not None:
            sys.modules["kernels"] = kernels
    return functional
