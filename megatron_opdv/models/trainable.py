"""Which parameters train, and so are optimized, averaged by the teacher, saved and sent to vLLM.

A `Rule` describes one of our parameters, and says which Hugging Face tensors (its `parts`) it holds.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from megatron_opdv.config.settings import Settings
from megatron_opdv.models.families.base import Family
from megatron_opdv.models.lora.spec import Lora
from megatron_opdv.models.lora.targets import choose_lora, is_adapter, linear_modules, with_adapters
from megatron_opdv.models.weight_map import Rule, Shape


@dataclass(frozen=True)
class Trainable:
    """The set of a model's trained parameters: `rule in trainable` says whether one trains."""

    family: Family
    encoder: bool = False  # whether the vision encoder trains, or has adapters
    lora: Lora | None = None  # if set, only these adapters train

    @staticmethod
    def of(settings: Settings, family: Family) -> "Trainable":
        """Return what a run's flags train in a model.

        Raises:
            UserError: If the adapters that they ask for do not fit the model.
        """
        rules = family.rules(ranks=1)
        lora = choose_lora(settings, rules)
        if lora is None:
            return Trainable(family, encoder=settings.vision_encoder == "trained")
        encoder_modules = set(linear_modules(rules.values(), "encoder"))
        adapts_encoder = any(module in encoder_modules for module in lora.modules)
        return Trainable(family, adapts_encoder, lora)

    def __contains__(self, rule: Rule) -> bool:
        """Return whether the parameter with this rule trains."""
        if self.lora:
            return is_adapter(rule)
        if rule.role == "constant":
            return False
        return self.encoder or not rule.in_encoder

    def rules(self, ranks: int) -> dict[str, Rule]:
        """Return the rule of every parameter and adapter, trained or not, at `ranks` tensor ranks."""
        return _cached_rules(self.family, self.lora, ranks)

    def tensors(self) -> dict[str, Shape]:
        """Return the shapes of the trained tensors, by their Hugging Face names."""
        return tensor_shapes(rule for rule in self.rules(ranks=1).values() if rule in self)


@lru_cache(maxsize=16)
def _cached_rules(family: Family, lora: Lora | None, ranks: int) -> dict[str, Rule]:
    return with_adapters(family.rules(ranks), lora)


def tensor_shapes(rules: Iterable[Rule]) -> dict[str, Shape]:
    """Return the shapes of the Hugging Face tensors that these rules cover, by name."""
    tensors = {}
    for rule in rules:
        for part in rule.parts:
            tensors[part.name] = part.shape
    return tensors


def count_elements(tensors: dict[str, Shape]) -> int:
    """Return the number of elements in tensors of these shapes."""
    return sum(math.prod(shape) for shape in tensors.values())
