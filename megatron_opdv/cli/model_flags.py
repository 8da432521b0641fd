"""The flags that `opdv eval` and `opdv diagnose` share."""

import argparse
import sys
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from megatron_opdv.config.flags import field_values, flags_of, positive_int
from megatron_opdv.config.settings import (
    CHAT_FLAGS,
    IMAGE_FLAGS,
    ChatOptions,
    ImageLimits,
    Settings,
    add_trainer_flags,
)
from megatron_opdv.evaluation.loading import ModelOptions

_READING_FLAGS = "box_format", "box_padding", "on_bad_row"


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--weights", choices=("student", "teacher"), help="of a run folder (default: student)"
    )
    add_trainer_flags(parser, *_READING_FLAGS, "column", *IMAGE_FLAGS, *CHAT_FLAGS)
    parser.set_defaults(**dict.fromkeys(_READING_FLAGS))  # None tells `options_from` that one was not given
    parser.add_argument(
        "--max-response-length", type=positive_int, default=1024, metavar="TOKENS", help="default: 1024"
    )


def options_from[T: ModelOptions](kind: type[T], args: argparse.Namespace, run: Mapping[str, Any]) -> T:
    """Build a command's options. A flag that was not given is as in `run`, a run's stored settings."""
    for name in _READING_FLAGS:
        if getattr(args, name) is None:
            setattr(args, name, run.get(name, flags_of(Settings)[name].default))
    args.run_column = run.get("column") or ()
    skip = (lambda error: print(f"skipped: {error}", file=sys.stderr)) if args.on_bad_row == "skip" else None
    values: dict[str, Any] = vars(args) | {"image_limits": ImageLimits.of(vars(args)), "skip": skip}
    values |= {"chat": ChatOptions.of(values)} | field_values(Settings, {"box_padding": args.box_padding})
    return kind(**{field.name: values[field.name] for field in fields(kind)})
