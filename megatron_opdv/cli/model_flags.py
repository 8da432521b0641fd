"""The flags that `opdv eval` and `opdv diagnose` share."""

import argparse
import sys
from dataclasses import fields
from typing import Any

from megatron_opdv.config.flags import field_values, positive_int
from megatron_opdv.config.settings import (
    CHAT_FLAGS,
    IMAGE_FLAGS,
    ChatOptions,
    ImageLimits,
    Settings,
    add_trainer_flags,
)
from megatron_opdv.evaluation.loading import ModelOptions


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--weights", choices=("student", "teacher"), help="of a run folder (default: student)"
    )
    add_trainer_flags(parser, "box_format", "box_padding", "column", "on_bad_row", *IMAGE_FLAGS, *CHAT_FLAGS)
    parser.add_argument(
        "--max-response-length", type=positive_int, default=1024, metavar="TOKENS", help="default: 1024"
    )


def options_from[T: ModelOptions](kind: type[T], args: argparse.Namespace) -> T:
    skip = (lambda error: print(f"skipped: {error}", file=sys.stderr)) if args.on_bad_row == "skip" else None
    values: dict[str, Any] = vars(args) | {"image_limits": ImageLimits.of(vars(args)), "skip": skip}
    values |= {"chat": ChatOptions.of(values)} | field_values(Settings, {"box_padding": args.box_padding})
    return kind(**{field.name: values[field.name] for field in fields(kind)})
