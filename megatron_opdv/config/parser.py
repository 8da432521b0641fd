"""The trainer's flags: those of Megatron's own parser that have an effect here, and ours."""

from __future__ import annotations

import argparse
import difflib
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from megatron_opdv.config.files import read_words
from megatron_opdv.config.flags import add_flags, dashed, field_values, flags_of, given_in
from megatron_opdv.config.layout import Layout
from megatron_opdv.config.refused_flags import judge
from megatron_opdv.config.servers import ServerOptions, add_server_arguments
from megatron_opdv.config.settings import Settings
from megatron_opdv.errors import UserError

# Two ways to say one thing. Either replaces both where a config file has them.
_RIVALS = {"train_iters", "epochs"}, {"lr_warmup_iters", "lr_warmup_fraction"}, {"valid_data_path", "split"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


def read_flags(argv: Sequence[str]) -> dict[str, Any]:
    """The flags that were given, by name. Each --config wins over those before, and `argv` over all."""
    own = _parse(argv)
    given: dict[str, Any] = {}
    for level in (*map(_read_file, own.get("config", ())), own):
        displaced = {name for rivals in _RIVALS if rivals & level.keys() for name in rivals}
        given = {name: value for name, value in given.items() if name not in displaced} | level
    return {name: value for name, value in given.items() if value is not False}


def _read_file(path: Path) -> dict[str, Any]:
    parser, megatron = _parsers()
    given: dict[str, Any] = {}
    for where, name, words in read_words(
        path.expanduser(), megatron._option_string_actions | parser._option_string_actions
    ):
        try:
            found = _parse(words)
            for kind in Settings, Layout, ServerOptions:
                field_values(kind, found)
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        given |= found if words else {name[2:].replace("-", "_"): False}
    return given


def _parse(argv: Sequence[str]) -> dict[str, Any]:
    parser, megatron = _parsers()
    args, unknown = parser.parse_known_args(argv)
    mistakes, unknown = judge(unknown, megatron)
    for name in unknown:
        close = difflib.get_close_matches(name, parser._option_string_actions, n=1)
        mistakes.append(f"{name} is not a flag. " + (f"Did you mean {close[0]}?" if close else "See --help."))
    if mistakes:
        raise UserError("\n".join(mistakes))
    return given_in(args)


@cache
def _parsers() -> tuple[argparse.ArgumentParser, argparse.ArgumentParser]:
    from megatron.training.arguments import add_megatron_arguments  # it loads torch

    parser = _Parser(
        prog="pretrain_opdv.py",
        usage="%(prog)s --hf-model M --data-path FILE --save DIR [...]",
        allow_abbrev=False,
    )
    megatron = add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))
    for topic in (*Settings.__bases__, Layout):
        group = parser.add_argument_group(topic.__name__.removesuffix("Settings").lower())
        for each in flags_of(topic).values():
            if each.megatron:
                action = megatron._option_string_actions[dashed(each.name)]
                action.default, action.help = None, replace(each, help=each.help or action.help or "").text
                if action.nargs == "+" and not each.many:
                    action.nargs = None
                group._add_action(action)
            else:
                add_flags(group, [each], defaults=False)
    add_server_arguments(parser)
    return parser, megatron
