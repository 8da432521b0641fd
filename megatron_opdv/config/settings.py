"""The settings of a training run, which validate themselves."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from megatron_opdv.config.checks import check_combination
from megatron_opdv.config.defaults import can_use_transformer_engine, dependent_defaults
from megatron_opdv.config.flags import (
    add_flags,
    field_values,
    flags_of,
    require_flags,
    require_known_flags,
    without_unset,
)
from megatron_opdv.config.layout import Layout, layout_of
from megatron_opdv.config.quantisation import QuantisationSettings
from megatron_opdv.config.registry import load_choices, require_known_choices
from megatron_opdv.config.servers import ServerOptions, server_options
from megatron_opdv.config.topics import (
    ColocationSettings,
    DataSettings,
    LoraSettings,
    MethodSettings,
    OptimizerSettings,
    RolloutSettings,
    RunSettings,
)

CHAT_FLAGS = ("system_prompt", "enable_thinking")
IMAGE_FLAGS = ("max_pixels", "min_pixels", "no_image_splitting")


@dataclass(frozen=True, kw_only=True, init=False)
class Settings(
    MethodSettings,
    LoraSettings,
    QuantisationSettings,
    DataSettings,
    RolloutSettings,
    ColocationSettings,
    OptimizerSettings,
    RunSettings,
):
    """Every flag of a training run.

    `Settings(hf_model=..., data_path=..., save=..., lora_rank=16)` has the same defaults and checks as the
    command line. The planner derives further values with `dataclasses.replace`, which checks nothing.

    Attributes:
        given: The flags that the user set, by name.
        layout: The flags for parallelism, precision and kernels.
        servers: The flags for vLLM servers, or None if there are no servers.
    """

    given: Mapping[str, Any] = field(default_factory=dict)
    layout: Layout = field(default_factory=Layout)
    servers: ServerOptions | None = None

    def __init__(self, **flags: Any) -> None:
        """Take any of the trainer's flags as keywords, the layout's and the servers' too.

        Raises:
            UserError: A flag is unknown, missing, out of range, or has no effect beside the others.
        """
        is_copy = "given" in flags  # `dataclasses.replace` passes every field, with its final value
        values = flags if is_copy else _resolve(without_unset(flags))
        vars(self).update(values)  # a frozen dataclass allows no assignment
        if not is_copy:
            check_combination(self)

    @staticmethod
    def without_run(**flags: Any) -> Settings:
        """Return settings for commands that build rows' views and prompts but do not train.

        The required flags get placeholder values. This loads no torch.
        """
        placeholders = {"hf_model": "none", "data_path": "none", "save": Path()}
        # The defaults of these two depend on whether there is a GPU, and asking would import torch.
        machine = {"feature_cache_mb": 0, "transformer_impl": "local"}
        return Settings(**placeholders | machine | without_unset(flags))

    def as_json(self) -> dict[str, Any]:
        """Return the settings as config.json stores them, with the layout's flags at the top level."""
        values = asdict(self)
        del values["given"]
        for name in ("data_path", "valid_data_path"):
            paths = values[name]
            if len(paths) == 1:  # a single path is stored as text, not as a list
                values[name] = paths[0]
            elif not paths:
                values[name] = None
        layout = values.pop("layout")
        return json.loads(json.dumps(layout | values, default=str))


def add_trainer_flags(parser: Any, *names: str) -> None:
    """Add the trainer's flags of these names, with their defaults, to another command's argparse parser."""
    flags = flags_of(Settings)
    add_flags(parser, [flags[name] for name in names])


def _resolve(given: dict[str, Any]) -> dict[str, Any]:
    """Return the value of every field of `Settings`, from the flags that the user gave.

    A given value wins over a default that depends on other flags, and that over the declared default. It also
    runs the --plugin files, as they may register the method or a view. Raises UserError for a flag that is
    unknown, missing or out of range.
    """
    known_names = []
    for settings_class in (Settings, Layout, ServerOptions):
        known_names += [declared.name for declared in flags_of(settings_class).values()]
    require_known_flags(given, known_names)
    require_flags(given, ("hf_model", "data_path", "save"))

    values = field_values(Settings, given)
    load_choices(values.get("plugin", ()))
    require_known_choices(values)

    declared_defaults = {name: declared.default for name, declared in flags_of(Settings).items()}
    return {
        **declared_defaults,
        **dependent_defaults(given, declared_defaults),
        **values,
        "given": given,
        "layout": layout_of(given, can_use_transformer_engine(given)),
        "servers": server_options(given),
    }
