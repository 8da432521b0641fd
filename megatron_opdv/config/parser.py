"""Reads the trainer's flags from a command line or from Python keywords, and from the --config files.

A "switch" is a flag that takes no value.
"""

from __future__ import annotations

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from megatron_opdv.config.files import flag_words, read_entries
from megatron_opdv.config.flags import (
    Flag,
    add_flags,
    dashed,
    field_values,
    flags_of,
    given_in,
    unknown_flag_message,
    without_unset,
)
from megatron_opdv.config.layout import Layout
from megatron_opdv.config.refused_flags import sort_leftover_flags
from megatron_opdv.config.servers import ServerOptions, add_server_arguments
from megatron_opdv.config.settings import Settings
from megatron_opdv.errors import UserError

# Each set is two ways to say one thing. Giving either replaces both where an earlier config file has them.
_ALTERNATIVES = (
    {"train_iters", "epochs"},
    {"lr_warmup_iters", "lr_warmup_fraction"},
    {"valid_data_path", "split"},
)


class _Parser(argparse.ArgumentParser):
    """Raises UserError on a mistake, where argparse would exit."""

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


def parse_settings(argv: Sequence[str]) -> Settings:
    """Return the validated settings of the trainer's command line."""
    return Settings(**read_flags(argv))


def read_flags(argv: Sequence[str]) -> dict[str, Any]:
    """Return the flags of a command line and of its --config files, by name with underscores."""
    return without_unset(with_config_files(parse_flags(argv)))


def read_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Like `read_flags`, for Python keywords such as `train_iters=5`.

    They go through the same parser. None leaves a flag out, and False turns off a config file's switch.
    """
    return without_unset(with_config_files(parse_keywords(keywords)))


def parse_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return the flags that Python keywords give, with False for each switch that they turn off."""
    flags: dict[str, Any] = {}
    for name, value in keywords.items():
        if value is not None:
            flags |= _parse_keyword(name, value)
    return flags


def merge_flags(*levels: Mapping[str, Any]) -> dict[str, Any]:
    """Merge sets of flags, of which the later ones win. A switch that ends up False is left out."""
    return without_unset(_merge(*levels))


def read_config_file(path: Path) -> dict[str, Any]:
    """Return the flags of one YAML file. A mistake is reported with its line."""
    flags: dict[str, Any] = {}
    for entry in read_entries(path.expanduser(), _switches()):
        # A switch that is turned off is kept as False, so that it overrides an earlier file's.
        if not entry.words:
            flags[entry.flag.removeprefix("--").replace("-", "_")] = False
            continue
        try:
            parsed = parse_flags(entry.words)
            for settings_class in (Settings, Layout, ServerOptions):
                field_values(settings_class, parsed)  # validated here, where the error can name the line
        except UserError as error:
            raise UserError(f"{entry.where}: {error}") from None
        flags |= parsed
    return flags


def with_config_files(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Merge parsed flags over those of their --config files. A later file wins over an earlier one.

    A switch that ends up turned off stays, as False.
    """
    levels = [read_config_file(path) for path in flags.get("config", ())]
    return _merge(*levels, flags)


def _merge(*levels: Mapping[str, Any]) -> dict[str, Any]:
    """Merge sets of flags, of which the later ones win, and keep the switches that are False.

    A level that has one of two _ALTERNATIVES removes both from the levels before it.
    """
    merged: dict[str, Any] = {}
    for level in levels:
        for alternatives in _ALTERNATIVES:
            if alternatives & level.keys():
                merged = {name: value for name, value in merged.items() if name not in alternatives}
        merged |= level
    return merged


def _parse_keyword(name: str, value: Any) -> dict[str, Any]:
    """Parse one Python keyword as if it were on the command line, and return the flags that it gives.

    Raises UserError if a switch gets anything but a bool, or a flag that takes a value gets a bool.
    """
    flag = dashed(name)
    if flag in _switches():
        if not isinstance(value, bool):
            raise UserError(f"{flag} is a switch; pass {name}=True or False, not {value!r}.")
        return parse_flags([flag]) if value else {name: False}
    if isinstance(value, bool) and flag in _trainer_parser()._option_string_actions:
        raise UserError(f"{flag} takes a value, not {value}. Pass None to leave it out.")
    items = value if isinstance(value, list | tuple) else [value]
    return parse_flags(flag_words(flag, [str(item) for item in items]))


def parse_flags(argv: Sequence[str]) -> dict[str, Any]:
    """Return the flags that `argv` gives. Every unknown or refused flag is named in one error."""
    parser = _trainer_parser()
    args, leftover = parser.parse_known_args(argv)
    mistakes, unknown_flags = sort_leftover_flags(leftover, _megatron_parser())
    for name in unknown_flags:
        mistakes.append(unknown_flag_message(name, parser._option_string_actions))
    if mistakes:
        raise UserError("\n".join(mistakes))
    return given_in(args)


@cache
def _switches() -> frozenset[str]:
    """Return the flags that take no value, ours and Megatron's."""
    actions = _megatron_parser()._option_string_actions | _trainer_parser()._option_string_actions
    return frozenset(name for name, action in actions.items() if action.nargs == 0)


@cache
def _megatron_parser() -> argparse.ArgumentParser:
    """Return a parser with all of Megatron's flags. Ours borrows some, and recognises the rest by it."""
    from megatron.training.arguments import add_megatron_arguments  # this loads torch

    return add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))


@cache
def _trainer_parser() -> argparse.ArgumentParser:
    """Build the parser of our flags, and of those flags of Megatron's that have an effect here."""
    parser = _Parser(
        prog="pretrain_opdv.py",
        usage="%(prog)s --hf-model M --data-path FILE --save DIR [...]",
        allow_abbrev=False,
    )
    for topic in (*Settings.__bases__, Layout):
        group = parser.add_argument_group(topic.__name__.removesuffix("Settings").lower())
        for declared in flags_of(topic).values():
            if declared.megatron:
                group._add_action(_megatron_action(declared))
            else:
                add_flags(group, [declared], defaults=False)
    add_server_arguments(parser)
    return parser


def _megatron_action(declared: Flag) -> argparse.Action:
    """Return Megatron's own argparse action for a flag, with our help text and no default."""
    action = _megatron_parser()._option_string_actions[dashed(declared.name)]
    action.default = None
    action.help = replace(declared, help=declared.help or action.help or "").help_with_default
    if action.nargs == "+" and not declared.takes_list:
        action.nargs = None  # Megatron takes several values here, and we take one
    return action
