"""Which parameters train, and so are optimized, averaged by the teacher, saved and pushed."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from megatron_opdv.models.families.base import Family
from megatron_opdv.models.weight_map import Rule, Shape


@dataclass(frozen=True)
class Trainable:
    family: Family
    encoder: bool = False  # whether the vision encoder trains

    def __contains__(self, rule: Rule) -> bool:
        return self.encoder or not rule.name.startswith("encoder.")

    def tensors(self) -> dict[str, Shape]:
        """Under their Hugging Face names."""
        return shapes(rule for rule in self.family.rules(1).values() if rule in self)


def shapes(rules: Iterable[Rule]) -> dict[str, Shape]:
    return {part.name: part.shape for rule in rules for part in rule.parts}


def count(tensors: dict[str, Shape]) -> int:
    return sum(map(math.prod, tensors.values()))
