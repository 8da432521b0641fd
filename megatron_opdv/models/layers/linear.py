"""Converters, which change a built model's linear layers: to add adapters, or to store weights otherwise.

The "weight map" has a `Rule` for each parameter, by name, which says which Hugging Face tensors it holds.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Protocol

from torch import nn

from megatron_opdv.models.weight_map import Rule


class LinearConverter(Protocol):
    """Changes linear layers while a model is built. `LoraConverter` is one."""

    def convert(self, linear: nn.Module, rule: Rule) -> nn.Module:
        """Return the module that takes the place of `linear`, which may be `linear` itself.

        The result is called as `linear` was, and its parameters keep their names, so that the weight map
        still finds them. No weights have been loaded yet.

        Args:
            linear: An `nn.Linear`, one of Megatron's parallel layers, or an earlier converter's result.
            rule: The rule of its weight, which says how that is sharded and which modules it fuses.
        """


def convert_linear_layers(
    model: nn.Module, converters: Sequence[LinearConverter], rule_of: Callable[[str], Rule]
) -> None:
    """Pass each linear layer of `model` through the converters, in order, and put the result in its place.

    Args:
        model: Is changed in place.
        converters: Those that change how the weight is stored must come before those that add to its output.
        rule_of: Gives the rule of a parameter, by its name in `model`.
    """
    parameter_names = [name for name, _ in model.named_parameters()]
    for parameter_name in parameter_names:
        module_name, _, attribute = parameter_name.rpartition(".")
        rule = rule_of(parameter_name)
        if attribute != "weight" or rule.role != "linear":
            continue
        linear = model.get_submodule(module_name)
        for converter in converters:
            linear = converter.convert(linear, rule)
        model.set_submodule(module_name, linear)


def mix_in(linear: nn.Module, mixin: type) -> None:
    """Give `linear` a subclass of its class, in which the methods of `mixin` come first.

    Unlike a wrapper, a subclass keeps the layer's parameter names and all that Megatron reads of it.
    """
    linear_class: type = type(linear)
    linear.__class__ = _mixed_class(mixin, linear_class)


@cache
def _mixed_class(mixin: type, linear_class: type) -> type:
    """Return the subclass of both, with a name such as AdaptedRowParallelLinear."""
    name = mixin.__name__.removesuffix("Linear") + linear_class.__name__
    return type(name, (mixin, linear_class), {})
