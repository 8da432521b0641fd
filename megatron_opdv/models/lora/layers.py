"""Adapters on Megatron's tensor-parallel linear layers. The frozen weights are never changed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor, nn
from torch.nn import functional

from megatron_opdv.models.experts.layer import Experts
from megatron_opdv.models.lora.spec import Lora
from megatron_opdv.models.lora.targets import adapter_rules, module_of
from megatron_opdv.models.weight_map import Rule


class Adapter(nn.Module):
    """The pairs of one linear layer, applied as two products however many modules it fuses."""

    def __init__(self, linear: Any, rule: Rule, lora: Lora, ranks: int) -> None:
        super().__init__()
        self._dim, self._scale = rule.dim, lora.scale
        self._sequence_parallel = getattr(linear, "sequence_parallel", False)
        self.a, self.b = nn.ParameterList(), nn.ParameterList()
        for pair in adapter_rules(rule, lora):
            for own, each in zip((self.a, self.b), pair, strict=True):
                own.append(nn.Parameter(linear.weight.new_empty(each.local_matrix(ranks))))
                if each.dim is None:  # with sequence parallelism, each rank sees only its own tokens
                    vars(own[-1])["sequence_parallel"] = self._sequence_parallel
                else:
                    tensor_parallel.set_tensor_model_parallel_attributes(own[-1], True, each.dim, 1)
        self._groups, self._margins = _places(rule, lora, ranks)
        self.held: tuple[Tensor, Tensor] | None = None

    def fused(self) -> tuple[Tensor, Tensor]:
        """All the A's as one matrix; and the B's as one, with zeros in the other modules' rows."""
        if self._margins == [(0, 0)]:
            return self.a[0], self.b[0]
        padded = [
            functional.pad(b.view(self._groups, -1, b.shape[1]), (0, 0, *margins))
            for b, margins in zip(self.b, self._margins, strict=True)
        ]
        return torch.cat([*self.a]), torch.cat(padded, dim=2).flatten(0, 1)

    def forward(self, x: Tensor, out: Tensor) -> Tensor:
        """Add the adapter's output for `x` into `out`, the frozen layer's output, and return that."""
        a, b = self.held or self.fused()
        low_rank = self._share(functional.linear(x, a))
        return _AddProduct.apply(out, low_rank.flatten(0, -2), b, self._scale)

    def _share(self, low: Tensor) -> Tensor:
        """The layer's own collective, on the narrow tensor between A and B."""
        if self._dim == 0 and self._sequence_parallel:
            return tensor_parallel.gather_from_sequence_parallel_region(low, tensor_parallel_output_grad=True)
        if self._dim == 0:
            return tensor_parallel.copy_to_tensor_model_parallel_region(low)
        if self._dim == 1 and self._sequence_parallel:
            return tensor_parallel.reduce_scatter_to_sequence_parallel_region(low)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(low) if self._dim == 1 else low


class _AddProduct(torch.autograd.Function):
    """out + scale * low_rank @ b.T, written over `out`, which no backward pass reads."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, low_rank: Tensor, b: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(low_rank, b)
        ctx.scale = scale
        # Autograd refuses to see a view changed that came from another Function, as Megatron's outputs do.
        total = out.data
        rows = total.view(-1, total.shape[-1])
        torch.addmm(rows, low_rank, b.T, alpha=scale, out=rows)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        low_rank, b = ctx.saved_tensors
        rows = grad.reshape(-1, grad.shape[-1])
        return grad, (rows @ b).mul_(ctx.scale), (rows.T @ low_rank).mul_(ctx.scale), None


def adapt(linear: nn.Module, rule: Rule, lora: Lora, ranks: int) -> None:
    def add(_: nn.Module, inputs: tuple[Tensor], output: Any) -> Any:
        if isinstance(output, Tensor):
            return adapter(inputs[0], output)
        return adapter(inputs[0], output[0]), output[1]  # Megatron's layers return their bias too

    if adapter_rules(rule, lora):
        linear.adapter = adapter = Adapter(linear, rule, lora, ranks)
        linear.register_forward_hook(add)


def let_gradients_in(block: nn.Module) -> None:
    """A recomputed layer runs no backward pass unless its input wants a gradient, and ours may be frozen.

    Ranks that share experts must all run it, even those whose pack met no adapter before.
    """

    def want(_: nn.Module, inputs: tuple[Tensor | None, ...]) -> None:
        if inputs[0] is not None and torch.is_grad_enabled():
            inputs[0].requires_grad_()

    if any(isinstance(module, Adapter | Experts) for module in block.modules()):
        block.register_forward_pre_hook(want)


@contextmanager
def holding_adapters(model: nn.Module) -> Iterator[None]:
    """Fuse each layer's pairs once, for many passes between which they do not change."""
    adapters = [module for module in model.modules() if isinstance(module, Adapter)]
    try:
        for adapter in adapters:
            adapter.held = adapter.fused()
        yield
    finally:
        for adapter in adapters:
            adapter.held = None


def _places(rule: Rule, lora: Lora, ranks: int) -> tuple[int, list[tuple[int, int]]]:
    """This rank's groups of rows, and in each how many rows lie before and after each adapted module's."""
    if rule.dim != 0:
        return 1, [(0, 0)]
    groups, widths = rule.groups or ranks, dict.fromkeys(map(module_of, rule.parts), 0)
    for part in rule.parts:
        widths[module_of(part)] += sum(length for _, length in part.runs(0, 0, groups))
    sizes = [*widths.values()]
    margins = [
        (sum(sizes[:i]), sum(sizes[i + 1 :])) for i, module in enumerate(widths) if module in lora.modules
    ]
    return groups // ranks, margins
