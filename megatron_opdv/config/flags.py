"""Declares a flag as a field of a settings class. Parsing, checking and resuming all read the declaration."""

from __future__ import annotations

import argparse
import difflib
import math
import numbers
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from megatron_opdv.errors import UserError

_TYPES_BY_NAME: dict[str, type] = {"bool": bool, "int": int, "float": float, "Path": Path}
_MAX_INT64 = 2**63 - 1


class Requirement(NamedTuple):
    """A condition without which a flag would have no effect.

    Attributes:
        holds: Takes the settings object, and returns whether the condition is met.
        otherwise: Ends the sentence "--flag has no effect ...", as in "without --lora-rank".
    """

    holds: Callable[[Any], object]
    otherwise: str


@dataclass(frozen=True)
class Flag:
    """The declaration of one flag.

    Attributes:
        help: The text for --help. For a flag of Megatron's, an empty text keeps Megatron's own.
        megatron: Whether Megatron's parser defines the flag.
        choices: The allowed values, where they are a closed set.
        metavar: The placeholder for the value in --help.
        allow_zero: Whether a number may be 0. Otherwise it must be positive.
        maximum: The largest allowed number.
        fixed: Whether a resumed run must keep the value.
        requires: The conditions under which the flag has an effect. Otherwise it is refused.
        name: The flag's name with underscores. `flags_of` fills in the field's name where this is empty.
        default: The field's default, filled in by `flags_of`.
        annotation: The field's type annotation as text, filled in by `flags_of`.
    """

    help: str = ""
    megatron: bool = False
    choices: Sequence[str] | None = None
    metavar: str | None = None
    allow_zero: bool = False
    maximum: float = math.inf
    fixed: bool = False
    requires: Sequence[Requirement] = ()
    name: str = ""
    default: Any = None
    annotation: str = ""

    @property
    def value_type(self) -> type:
        """The type of the value, or of each item where the flag takes several.

        It is the first of _TYPES_BY_NAME whose name occurs in the annotation's text, and else `str`.
        """
        for type_name, value_type in _TYPES_BY_NAME.items():
            if type_name in self.annotation:
                return value_type
        return str

    @property
    def takes_list(self) -> bool:
        """Whether the flag takes one or more values."""
        return self.annotation.startswith("tuple")

    @property
    def help_with_default(self) -> str:
        """The text for --help, with the default where there is one."""
        if self.default:
            return f"{self.help} (default: {self.default})"
        return self.help

    def validate(self, value: Any) -> Any:
        """Check a value that the user gave, and return it as the field's type.

        Raises:
            UserError: The value has the wrong type, is out of range, or is not one of the choices.
        """
        if not self.takes_list:
            return self._validate_item(value)
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(self._validate_item(item) for item in items)

    def _validate_item(self, value: Any) -> Any:
        """Check one value, or one item of a list, and return it as the field's type. Raises UserError."""
        if self.value_type is bool:
            self._require(isinstance(value, bool), "True or False", value)
            return value
        if self.value_type in (int, float):
            return self._validate_number(value)
        self._require(isinstance(value, str | os.PathLike), "text or a path", value)
        if self.value_type is Path:
            return Path(value).expanduser()
        if self.choices:
            self._require(value in self.choices, f"one of {', '.join(self.choices)}", value)
        return os.fspath(value)

    def _validate_number(self, value: Any) -> int | float:
        """Check a number's type and range, and return it as the field's type. Raises UserError."""
        if self.value_type is int:
            self._require(isinstance(value, numbers.Integral), "a whole number", value)
        self._require(isinstance(value, numbers.Real) and not isinstance(value, bool), "a number", value)

        allowed = "0 or more" if self.allow_zero else "above 0"
        if self.maximum < math.inf:
            allowed += f" and at most {self.maximum}"
        in_range = 0 < value <= min(self.maximum, _MAX_INT64)
        self._require(in_range or (self.allow_zero and value == 0), allowed, value)
        return self.value_type(value)

    def _require(self, condition: bool, expected: str, value: Any) -> None:
        """Unless `condition` holds, raise a UserError which says that the flag must be `expected`."""
        if not condition:
            raise UserError(f"{dashed(self.name)} must be {expected}, not {value!r}.")


def flag(default: Any = MISSING, help: str = "", **options: Any) -> Any:
    """Return a dataclass field that declares a flag. `options` are attributes of `Flag`."""
    return field(default=default, metadata={"flag": Flag(help, **options)})


def megatron_flag(default: Any = MISSING, help: str = "", **options: Any) -> Any:
    """Like `flag`, for a flag that Megatron's own parser defines."""
    return flag(default, help, megatron=True, **options)


def with_flag(name: str) -> Requirement:
    """Return the requirement that the field `name` of the same settings is set."""
    return Requirement(lambda settings: getattr(settings, name), f"without {dashed(name)}")


def dashed(name: str) -> str:
    """Spell a flag as on the command line: `train_iters` gives `--train-iters`."""
    return "--" + name.replace("_", "-")


def flags_of(settings_class: type) -> dict[str, Flag]:
    """Return the flags that a dataclass declares, by field name."""
    flags = {}
    for dataclass_field in fields(settings_class):
        declared = dataclass_field.metadata.get("flag")
        if declared is None:
            continue
        flags[dataclass_field.name] = replace(
            declared,
            name=declared.name or dataclass_field.name,
            default=None if dataclass_field.default is MISSING else dataclass_field.default,
            annotation=str(dataclass_field.type),
        )
    return flags


def add_flags(parser: Any, flags: Iterable[Flag], defaults: bool = True) -> None:
    """Add flags to an argparse parser or argument group.

    Args:
        parser: The parser or group.
        flags: The declarations, from `flags_of`.
        defaults: If False, a flag that is left out parses as None (a switch as False), not as its default.
    """
    for declared in flags:
        name = dashed(declared.name)
        if declared.value_type is bool:
            parser.add_argument(name, help=declared.help_with_default, action="store_true")
            continue
        options: dict[str, Any] = {}
        if declared.takes_list:
            options = {"nargs": "+", "action": "extend"}
        elif defaults:
            options = {"default": declared.default}
        parser.add_argument(
            name,
            help=declared.help_with_default,
            type=declared.value_type,
            choices=declared.choices,
            metavar=declared.metavar,
            **options,
        )


def given_in(args: argparse.Namespace) -> dict[str, Any]:
    """Return the parsed flags that have a value, by name."""
    return without_unset(vars(args))


def without_unset(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the flags that are None or False, which both mean "not given"."""
    return {name: value for name, value in flags.items() if value is not None and value is not False}


def field_values(settings_class: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """Validate those of the `given` flags that a dataclass declares, and return them by field name."""
    values = {}
    for field_name, declared in flags_of(settings_class).items():
        if declared.name in given:
            values[field_name] = declared.validate(given[declared.name])
    return values


def build_options[T](options_class: type[T], flags: Mapping[str, Any]) -> T:
    """Build a dataclass of flags from keywords or parsed arguments, with every declared check.

    Raises:
        UserError: A flag is unknown, missing, out of range, or has no effect beside the others.
    """
    given = without_unset(flags)
    declared = flags_of(options_class)
    require_known_flags(flags, declared)
    require_flags(given, [name for name in declared if not hasattr(options_class, name)])  # no default
    options = options_class(**field_values(options_class, given))
    refuse_ineffective_flags(options, given)
    return options


def require_known_flags(names: Iterable[str], known: Collection[str]) -> None:
    """Raise UserError, with the most similar known flag, if one of `names` is not `known`."""
    for name in names:
        if name not in known:
            raise UserError(unknown_flag_message(dashed(name), map(dashed, known)))


def unknown_flag_message(name: str, known: Iterable[str]) -> str:
    """Say that `name` is not a flag, and suggest the most similar `known` one. All have their dashes."""
    similar = difflib.get_close_matches(name, known, n=1)
    advice = f"Did you mean {similar[0]}?" if similar else "See --help."
    return f"{name} is not a flag. {advice}"


def require_flags(given: Mapping[str, Any], required: Iterable[str]) -> None:
    """Raise UserError if one of the `required` flags is missing from `given`, or is empty."""
    missing = [dashed(name) for name in required if not given.get(name)]
    if missing:
        raise UserError(f"{' and '.join(missing)} must be given. See --help.")


def refuse_ineffective_flags(settings: Any, given: Collection[str]) -> None:
    """Raise UserError if `settings` do not meet the requirements of a flag that is named in `given`."""
    for declared in flags_of(type(settings)).values():
        if declared.name not in given:
            continue
        for requirement in declared.requires:
            if not requirement.holds(settings):
                raise UserError(f"{dashed(declared.name)} has no effect {requirement.otherwise}; remove it.")


def positive_int(text: str) -> int:
    """Parse a whole number above 0; for argparse's `type`."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
