"""Which Hugging Face modules get adapters, and how those are cut like the layers that they adapt."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from megatron_opdv.config.settings import Settings
from megatron_opdv.errors import UserError
from megatron_opdv.models.lora.spec import Lora, pair_names, read_peft
from megatron_opdv.models.weight_map import Part, Rule

_LINEAR = re.compile(r"(\.linear_\w+|_proj|^projector)\.weight$")


def module_of(part: Part) -> str:
    return part.name.removesuffix(".weight")


def adapter_rules(rule: Rule, lora: Lora) -> list[tuple[Rule, Rule]]:
    """A and B of each adapted module in one weight: Megatron fuses several, such as q, k and v."""
    modules = [each for each in dict.fromkeys(map(module_of, rule.parts)) if each in lora.modules]
    pairs = []
    for index, module in enumerate(modules):
        parts = [part for part in rule.parts if module_of(part) == module]
        (rows, columns), (a, b) = parts[0].shape, pair_names(module)
        stem = rule.name.removesuffix("weight") + "adapter"
        # A is cut where the weight's columns are, and B where its rows are.
        b_parts = tuple(replace(part, name=b, shape=(rows, lora.rank)) for part in parts)
        a_rule = Rule(f"{stem}.a.{index}", (Part(a, (lora.rank, columns)),), 1 if rule.dim == 1 else None)
        pairs.append((a_rule, Rule(f"{stem}.b.{index}", b_parts, 0 if rule.dim == 0 else None, rule.groups)))
    return pairs


def with_adapters(rules: dict[str, Rule], lora: Lora | None) -> dict[str, Rule]:
    pairs = (pair for rule in rules.values() if lora for pair in adapter_rules(rule, lora))
    return rules | {rule.name: rule for pair in pairs for rule in pair}


def is_adapter(rule: Rule) -> bool:
    return ".adapter." in rule.name


def linear_modules(rules: Iterable[Rule], *places: str) -> Iterator[str]:
    """Of the encoder, the projector or the decoder."""
    for rule in rules:
        if rule.name.startswith(places) and _LINEAR.search(rule.name):
            yield from dict.fromkeys(map(module_of, rule.parts))


def choose_lora(settings: Settings, rules: dict[str, Rule]) -> Lora | None:
    if settings.lora_init:
        return _from_folder(settings, rules)
    if not settings.lora_rank:
        return None
    trained, targets = settings.vision_encoder == "trained", settings.lora_targets
    places = ["decoder", *["projector"] * bool(targets or trained), *["encoder"] * trained]
    modules = list(linear_modules(rules.values(), *places))
    for target in targets:
        if not any(f".{module}".endswith(f".{target}") for module in modules):
            names = ", ".join(dict.fromkeys(module.rpartition(".")[2] for module in modules))
            raise UserError(
                f"--lora-targets: no adapter can go on {target}. Choose from {names}. The embedding and the "
                "head take none, and the vision encoder's layers need --vision-encoder trained."
            )
    ends = tuple(f".{target}" for target in targets) or ("",)
    chosen = sorted(module for module in modules if f".{module}".endswith(ends))
    return Lora(settings.lora_rank, settings.lora_alpha, tuple(chosen), settings.seed)


def _from_folder(settings: Settings, rules: dict[str, Rule]) -> Lora:
    assert settings.lora_init
    lora, found = read_peft(settings.lora_init)
    for name, value in ("rank", lora.rank), ("alpha", lora.alpha):
        if f"lora_{name}" in settings.given and getattr(settings, f"lora_{name}") != value:
            raise UserError(f"--lora-{name} differs from the {value:g} of --lora-init; remove it.")
    if other := set(lora.modules) - set(linear_modules(rules.values(), "")):
        raise UserError(
            f"--lora-init adapts {min(other)}, which is no linear layer of a block or a projector. "
            "Check --hf-model; or merge the adapter into its model with PEFT, and give that as --hf-model."
        )
    for part in (rule.parts[0] for rule in with_adapters(rules, lora).values() if is_adapter(rule)):
        if found.get(part.name) != part.shape:
            raise UserError(
                f"--lora-init: {part.name} must have the shape {part.shape}, not {found.get(part.name)}. "
                "Give the model that it was trained on as --hf-model."
            )
    return lora
