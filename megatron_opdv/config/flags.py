"""Declares a flag as a field of a settings class; parsing, checking and resuming all read that."""

from __future__ import annotations

import argparse
import math
import runpy
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from megatron_opdv.errors import UserError

type Need = tuple[Callable[[Any], object], str]  # whether the flag has an effect, and else "without --x"

_TYPES: dict[str, Callable[[str], Any]] = {"int": int, "float": float, "Path": Path}


@dataclass(frozen=True)
class Flag:
    help: str = ""  # empty keeps Megatron's
    megatron: bool = False  # whether Megatron's parser defines it
    choices: Sequence[str] | None = None
    metavar: str | None = None
    zero: bool = False  # a number must be above 0, unless this allows 0
    most: float = math.inf
    fixed: bool = False  # a resume may not change it; a run from before the flag had its default
    needs: Sequence[Need] = ()
    name: str = ""  # where it is not the field's
    default: Any = None  # these two come from the field
    annotation: str = ""

    @property
    def type(self) -> Callable[[str], Any]:
        return next((kind for name, kind in _TYPES.items() if name in self.annotation), str)

    @property
    def many(self) -> bool:
        return self.annotation.startswith("tuple")

    @property
    def text(self) -> str:
        return f"{self.help} (default: {self.default})" if self.default else self.help


def flag(default: Any = MISSING, help: str = "", **options: Any) -> Any:
    return field(default=default, metadata={"flag": Flag(help, **options)})


def megatron_flag(default: Any = MISSING, help: str = "", **options: Any) -> Any:
    return flag(default, help, megatron=True, **options)


def with_flag(name: str) -> Need:
    return lambda settings: getattr(settings, name), f"without {dashed(name)}"


def dashed(name: str) -> str:
    return "--" + name.replace("_", "-")


def flags_of(kind: type) -> dict[str, Flag]:
    """By field name."""
    return {
        each.name: replace(
            declared,
            name=declared.name or each.name,
            default=None if each.default is MISSING else each.default,
            annotation=str(each.type),
        )
        for each in fields(kind)
        if (declared := each.metadata.get("flag"))
    }


def add_flags(parser: Any, flags: Iterable[Flag], defaults: bool = True) -> None:
    """Without `defaults`, a flag that is not given is None, or False."""
    for each in flags:
        options = {"type": each.type, "choices": each.choices, "metavar": each.metavar}
        if each.annotation == "bool":
            options = {"action": "store_true"}
        elif each.many:
            options |= {"nargs": "+", "action": "extend"}
        elif defaults:
            options["default"] = each.default
        parser.add_argument(dashed(each.name), help=each.text, **options)


def given_in(args: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(args).items() if value is not None and value is not False}


def field_values(kind: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """The checked values of those fields of `kind` whose flags were given."""
    flags = flags_of(kind).items()
    return {name: _checked(each, given[each.name]) for name, each in flags if each.name in given}


def refuse_idle(settings: Any, given: Collection[str]) -> None:
    for each in flags_of(type(settings)).values():
        for holds, why in each.needs if each.name in given else ():
            if not holds(settings):
                raise UserError(f"{dashed(each.name)} has no effect {why}; remove it.")


def _checked(declared: Flag, value: Any) -> Any:
    name = dashed(declared.name)
    if declared.many:
        return tuple(value)
    in_range = type(value) not in (int, float) or (0 < value <= declared.most and value < 2**63)
    if not in_range and not (declared.zero and value == 0):
        most = f" and at most {declared.most}" * (declared.most < math.inf)
        raise UserError(f"{name} must be {'0 or more' if declared.zero else 'above 0'}{most}, not {value}.")
    return Path(value).expanduser() if declared.type is Path else value


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def run_plugins(paths: Iterable[Path]) -> None:
    for path in paths:
        if not path.is_file():
            raise UserError(f"--plugin: {path} is not a file.")
        runpy.run_path(str(path))
