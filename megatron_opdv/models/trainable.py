"""Which parameters train, and so are optimized, averaged by the teacher, saved and pushed."""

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
    family: Family
    encoder: bool = False  # whether the vision encoder trains, or has adapters
    lora: Lora | None = None

    @staticmethod
    def of(settings: Settings, family: Family) -> "Trainable":
        rules = family.rules(1)
        if not (lora := choose_lora(settings, rules)):
            return Trainable(family, settings.vision_encoder == "trained")
        return Trainable(
            family, not {*lora.modules}.isdisjoint(linear_modules(rules.values(), "encoder")), lora
        )

    def __contains__(self, rule: Rule) -> bool:
        return is_adapter(rule) if self.lora else self.encoder or not rule.name.startswith("encoder.")

    def rules(self, ranks: int) -> dict[str, Rule]:
        """Of every parameter, trained or not."""
        return _rules(self.family, self.lora, ranks)

    def tensors(self) -> dict[str, Shape]:
        """Under their Hugging Face names."""
        return shapes(rule for rule in self.rules(1).values() if rule in self)


@lru_cache(maxsize=16)
def _rules(family: Family, lora: Lora | None, ranks: int) -> dict[str, Rule]:
    return with_adapters(family.rules(ranks), lora)


def shapes(rules: Iterable[Rule]) -> dict[str, Shape]:
    return {part.name: part.shape for rule in rules for part in rule.parts}


def count(tensors: dict[str, Shape]) -> int:
    return sum(map(math.prod, tensors.values()))
