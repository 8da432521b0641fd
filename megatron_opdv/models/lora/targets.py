"""Which Hugging Face modules get adapters, and how those are sharded like the layers that they adapt.

A "weight map" has a `Rule` for each of our parameters. A rule says which Hugging Face tensors (its
`parts`) the parameter holds, and along which `dim` it is sharded over the tensor-parallel ranks.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from megatron_opdv.config.settings import Settings
from megatron_opdv.errors import UserError
from megatron_opdv.models.lora.spec import Lora, pair_names, read_peft
from megatron_opdv.models.weight_map import Part, Rule, Shape


def module_of(part: Part) -> str:
    """Return the name of the Hugging Face module whose weight `part` is."""
    return part.name.removesuffix(".weight")


def _fused_modules(rule: Rule) -> list[str]:
    """Return the Hugging Face modules in one weight, in order. Megatron fuses several, such as q, k and v."""
    return list(dict.fromkeys(module_of(part) for part in rule.parts))


def adapter_rules(rule: Rule, lora: Lora) -> list[tuple[Rule, Rule]]:
    """Return the rules of A and B for each adapted module in the weight that `rule` describes."""
    # A is sharded where the weight's columns are, and B where its rows are.
    a_dim = 1 if rule.dim == 1 else None
    b_dim = 0 if rule.dim == 0 else None
    adapter_name = rule.name.removesuffix("weight") + "adapter"
    modules = [module for module in _fused_modules(rule) if module in lora.modules]
    pairs = []
    for index, module in enumerate(modules):
        parts = [part for part in rule.parts if module_of(part) == module]
        outputs, inputs = parts[0].shape
        a_name, b_name = pair_names(module)
        a_parts = (Part(a_name, (lora.rank, inputs)),)
        b_parts = tuple(replace(part, name=b_name, shape=(outputs, lora.rank)) for part in parts)
        a_rule = Rule(f"{adapter_name}.a.{index}", a_parts, a_dim)
        b_rule = Rule(f"{adapter_name}.b.{index}", b_parts, b_dim, rule.groups)
        pairs.append((a_rule, b_rule))
    return pairs


def with_adapters(rules: dict[str, Rule], lora: Lora | None) -> dict[str, Rule]:
    """Return a copy of a model's weight map that also has the rules of its adapters, if there are any."""
    all_rules = dict(rules)
    if lora is None:
        return all_rules
    for rule in rules.values():
        for a_rule, b_rule in adapter_rules(rule, lora):
            all_rules[a_rule.name] = a_rule
            all_rules[b_rule.name] = b_rule
    return all_rules


def is_adapter(rule: Rule) -> bool:
    """Return whether a rule describes an adapter's A or B."""
    return ".adapter." in rule.name


def linear_modules(rules: Iterable[Rule], *components: str) -> Iterator[str]:
    """Yield the Hugging Face names of the linear modules that can take an adapter.

    Args:
        rules: A model's weight map.
        *components: Where to look: any of "encoder", "projector" and "decoder".
    """
    for rule in rules:
        if rule.role == "linear" and rule.name.startswith(components):
            yield from dict.fromkeys(module_of(part) for part in rule.parts if part.adaptable)


def choose_lora(settings: Settings, rules: dict[str, Rule]) -> Lora | None:
    """Return the adapters that a run's flags ask for, or None if it trains the weights themselves.

    By default every linear layer of the decoder is adapted, and with a trained encoder those of the
    encoder and the projector too. --lora-targets selects among those, and may always name the projector's.

    Args:
        settings: The run's flags.
        rules: The model's weight map, without adapters.

    Raises:
        UserError: If --lora-targets or --lora-init does not fit the model.
    """
    if settings.lora_init:
        return _lora_from_folder(settings, rules)
    if not settings.lora_rank:
        return None

    targets = settings.lora_targets
    trains_encoder = settings.vision_encoder == "trained"
    components = ["decoder"]
    if targets or trains_encoder:
        components.append("projector")
    if trains_encoder:
        components.append("encoder")
    modules = list(linear_modules(rules.values(), *components))
    if targets:
        modules = _select_targets(modules, targets)
    return Lora(settings.lora_rank, settings.lora_alpha, tuple(sorted(modules)), settings.seed)


def _select_targets(modules: list[str], targets: Iterable[str]) -> list[str]:
    """Return the modules whose names end in a target, as in PEFT. A target that matches none is refused."""
    selected: dict[str, None] = {}
    for target in targets:
        matches = [module for module in modules if module == target or module.endswith(f".{target}")]
        if not matches:
            short_names = dict.fromkeys(module.rpartition(".")[2] for module in modules)
            raise UserError(
                f"--lora-targets: no adapter can go on {target}. Choose from {', '.join(short_names)}. "
                "The embedding and the head take none, and the vision encoder's layers need "
                "--vision-encoder trained."
            )
        selected |= dict.fromkeys(matches)
    return list(selected)


def _lora_from_folder(settings: Settings, rules: dict[str, Rule]) -> Lora:
    """Return the adapters in --lora-init, after checking them against the other flags and the model."""
    assert settings.lora_init
    lora, stored_shapes = read_peft(settings.lora_init)
    if "lora_rank" in settings.given and settings.lora_rank != lora.rank:
        raise UserError(f"--lora-rank differs from the {lora.rank:g} of --lora-init; remove it.")
    if "lora_alpha" in settings.given and settings.lora_alpha != lora.alpha:
        raise UserError(f"--lora-alpha differs from the {lora.alpha:g} of --lora-init; remove it.")

    adaptable = set(linear_modules(rules.values(), "encoder", "projector", "decoder"))
    unknown = set(lora.modules) - adaptable
    if unknown:
        raise UserError(
            f"--lora-init adapts {min(unknown)}, which is no linear layer of a block or a projector. "
            "Check --hf-model; or merge the adapter into its model with PEFT, and give that as --hf-model."
        )
    for rule in with_adapters(rules, lora).values():
        if is_adapter(rule):
            _check_stored_shape(rule.parts[0], stored_shapes.get(rule.parts[0].name))
    return lora


def _check_stored_shape(part: Part, stored_shape: Shape | None) -> None:
    """Raise a UserError unless --lora-init holds the A or B that `part` names, in its shape."""
    if stored_shape != part.shape:
        raise UserError(
            f"--lora-init: {part.name} must have the shape {part.shape}, not {stored_shape}. "
            "Give the model that it was trained on as --hf-model."
        )
