"""The trainer's flags: those of Megatron's own parser that have an effect here, and ours."""

from __future__ import annotations

import argparse
import difflib
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NoReturn

from megatron_opdv.config.flags import add_flags, dashed, flags_of, given_in
from megatron_opdv.config.layout import Layout
from megatron_opdv.config.refused_flags import judge
from megatron_opdv.config.servers import add_server_arguments
from megatron_opdv.config.settings import Settings
from megatron_opdv.errors import UserError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


def read_flags(argv: Sequence[str]) -> dict[str, Any]:
    """The flags that were given, by name."""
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
                group._add_action(action)
            else:
                add_flags(group, [each], defaults=False)
    add_server_arguments(parser)
    return parser, megatron
