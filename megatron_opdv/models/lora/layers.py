"""Adapters on Megatron's tensor-parallel linear layers. The frozen weights are never changed.

A `Rule` says which Hugging Face tensors (its `parts`) one parameter holds, and along which `dim` it is
sharded. A "module" is one Hugging Face linear layer; Megatron fuses several into one weight, such as q, k
and v.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from megatron.core import tensor_parallel
from torch import Tensor, nn
from torch.nn import functional

from megatron_opdv.models.experts.layer import Experts
from megatron_opdv.models.layers.linear import mix_in
from megatron_opdv.models.lora.spec import Lora
from megatron_opdv.models.lora.targets import adapter_rules, module_of
from megatron_opdv.models.weight_map import Rule


@dataclass(frozen=True)
class LoraConverter:
    """The LinearConverter that adds an adapter to each linear layer that holds one of `lora.modules`."""

    lora: Lora
    ranks: int  # the tensor-parallel size
    dtype: torch.dtype  # of the adapters

    def convert(self, linear: nn.Module, rule: Rule) -> nn.Module:
        """Return `linear`, which has become an AdaptedLinear if it holds an adapted module."""
        if not adapter_rules(rule, self.lora):
            return linear
        sequence_parallel = getattr(linear, "sequence_parallel", False)  # nn.Linear has no such attribute
        linear.adapter = Adapter(rule, self.lora, self.ranks, self.dtype, sequence_parallel)
        mix_in(linear, AdaptedLinear)
        return linear


class AdaptedLinear(nn.Module):
    """A mixin that comes before a linear layer's own class, and adds the adapter's output to its output."""

    adapter: "Adapter"

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor | tuple[Tensor, Tensor | None]:
        """Return what the layer's own class returns for `x`, with the adapter's output added."""
        result = super().forward(x, *args, **kwargs)
        if isinstance(result, Tensor):
            return self.adapter(x, result)
        output, bias = result  # Megatron's layers return their bias too
        return self.adapter(x, output), bias


class _Margins(NamedTuple):
    """In one group of a fused weight's rows, how many lie before and after those of one module."""

    before: int
    after: int


class Adapter(nn.Module):
    """The A and B of each adapted module in one linear layer, applied as two products however many there are.

    Args:
        rule: The rule of the layer's weight.
        lora: Says which of the modules that it fuses are adapted.
        ranks: The tensor-parallel size.
        dtype: Of A and B.
        sequence_parallel: Whether the layer is sequence-parallel.

    Attributes:
        held: The result of `fused`, while `holding_adapters` keeps it.
    """

    def __init__(
        self, rule: Rule, lora: Lora, ranks: int, dtype: torch.dtype, sequence_parallel: bool
    ) -> None:
        super().__init__()
        self._sharded_dim = rule.dim
        self._scale = lora.scale
        self._sequence_parallel = sequence_parallel
        self._local_groups, self._margins = _row_layout(rule, lora, ranks)
        self.held: tuple[Tensor, Tensor] | None = None
        self.a = nn.ParameterList()
        self.b = nn.ParameterList()
        for a_rule, b_rule in adapter_rules(rule, lora):
            self.a.append(self._new_parameter(a_rule, ranks, dtype))
            self.b.append(self._new_parameter(b_rule, ranks, dtype))

    def fused(self) -> tuple[Tensor, Tensor]:
        """Return all the A's as one matrix; and the B's as one, with zeros in the other modules' rows.

        Their shapes on this rank are [modules * rank, inputs] and [outputs, modules * rank].
        """
        one_module_fills_layer = self._margins == [_Margins(before=0, after=0)]
        if one_module_fills_layer:
            return self.a[0], self.b[0]
        padded = []
        for b, margins in zip(self.b, self._margins, strict=True):
            by_group = b.view(self._local_groups, -1, b.shape[1])
            padded.append(functional.pad(by_group, (0, 0, margins.before, margins.after)))
        return torch.cat(list(self.a)), torch.cat(padded, dim=2).flatten(0, 1)

    def forward(self, x: Tensor, out: Tensor) -> Tensor:
        """Add the adapter's output for `x` into `out`, the frozen layer's output, and return that."""
        a, b = self.held or self.fused()  # `held` is `fused()`, cached while the weights do not change
        low_rank = self._communicate(functional.linear(x, a))
        return _AddProduct.apply(out, low_rank.flatten(0, -2), b, self._scale)

    def _new_parameter(self, rule: Rule, ranks: int, dtype: torch.dtype) -> nn.Parameter:
        """Return this rank's shard of an A or a B, marked so that Megatron reduces its gradient rightly."""
        parameter = nn.Parameter(torch.empty(rule.local_matrix(ranks), dtype=dtype))
        if rule.dim is None:
            # With sequence parallelism, each rank sees only its own tokens.
            vars(parameter)["sequence_parallel"] = self._sequence_parallel
        else:
            tensor_parallel.set_tensor_model_parallel_attributes(
                parameter, is_parallel=True, dim=rule.dim, stride=1
            )
        return parameter

    def _communicate(self, low_rank: Tensor) -> Tensor:
        """Run the layer's own collective on the narrow tensor between A and B."""
        if self._sharded_dim == 0:  # a column-parallel layer
            if self._sequence_parallel:
                return tensor_parallel.gather_from_sequence_parallel_region(
                    low_rank, tensor_parallel_output_grad=True
                )
            return tensor_parallel.copy_to_tensor_model_parallel_region(low_rank)
        if self._sharded_dim == 1:  # a row-parallel layer
            if self._sequence_parallel:
                return tensor_parallel.reduce_scatter_to_sequence_parallel_region(low_rank)
            return tensor_parallel.reduce_from_tensor_model_parallel_region(low_rank)
        return low_rank


class _AddProduct(torch.autograd.Function):
    """out + scale * low_rank @ b.T, written over `out`, which no backward pass reads."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, low_rank: Tensor, b: Tensor, scale: float) -> Tensor:
        """Take `out` as [..., outputs], `low_rank` as [tokens, rank] and `b` as [outputs, rank]."""
        ctx.save_for_backward(low_rank, b)
        ctx.scale = scale
        # Autograd forbids changing in place a view that a custom Function returned, and Megatron's outputs
        # are such views. `.data` is the same memory without that check.
        total = out.data
        rows = total.view(-1, total.shape[-1])
        torch.addmm(rows, low_rank, b.T, alpha=scale, out=rows)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of `out`, `low_rank` and `b`, and None for `scale`."""
        low_rank, b = ctx.saved_tensors
        rows = grad.reshape(-1, grad.shape[-1])
        low_rank_grad = (rows @ b).mul_(ctx.scale)
        b_grad = (rows.T @ low_rank).mul_(ctx.scale)
        return grad, low_rank_grad, b_grad, None


def require_input_gradients(block: nn.Module) -> None:
    """Make the input of a block that has adapters or experts require a gradient, by a forward pre-hook.

    Under activation recomputation, a layer runs no backward pass unless its input requires a gradient, and
    all that comes before the block may be frozen. With experts, the backward pass has collectives, so
    every rank that shares them must run it, even one whose micro-batch has passed through no adapter so
    far.
    """

    def require_gradient(_block: nn.Module, inputs: tuple[Tensor | None, ...]) -> None:
        hidden = inputs[0]
        if hidden is not None and torch.is_grad_enabled():
            hidden.requires_grad_()

    if any(isinstance(module, Adapter | Experts) for module in block.modules()):
        block.register_forward_pre_hook(require_gradient)


@contextmanager
def holding_adapters(model: nn.Module) -> Iterator[None]:
    """Fuse each layer's A's and B's once, for many passes between which they do not change."""
    adapters = [module for module in model.modules() if isinstance(module, Adapter)]
    try:
        for adapter in adapters:
            adapter.held = adapter.fused()
        yield
    finally:
        for adapter in adapters:
            adapter.held = None


def _row_layout(rule: Rule, lora: Lora, ranks: int) -> tuple[int, list[_Margins]]:
    """Find where each adapted module's rows lie in a fused weight, such as Megatron's QKV.

    Such a weight repeats a group of rows, for example q, k and v for each key head.

    Returns:
        The number of groups on one rank; and for each adapted module, how many rows of a group come
        before its own and after them.
    """
    if rule.dim != 0:
        return 1, [_Margins(before=0, after=0)]  # only a column-parallel layer fuses modules
    groups = rule.groups or ranks
    rows_per_group: dict[str, int] = {}  # by module, in their order within a group
    for part in rule.parts:
        module = module_of(part)
        rows = sum(run.length for run in part.runs(dim=0, group=0, groups=groups))
        rows_per_group[module] = rows_per_group.get(module, 0) + rows

    margins = []
    before = 0
    after = sum(rows_per_group.values())
    for module, rows in rows_per_group.items():
        after -= rows
        if module in lora.modules:
            margins.append(_Margins(before, after))
        before += rows
    return groups // ranks, margins
