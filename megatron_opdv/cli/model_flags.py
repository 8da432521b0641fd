"""The flags that `opdv eval` and `opdv diagnose` share."""

import argparse
from dataclasses import fields
from typing import Any

from megatron_opdv.config.flags import given_in
from megatron_opdv.config.settings import CHAT_FLAGS, IMAGE_FLAGS, add_trainer_flags
from megatron_opdv.evaluation.options import READING_FLAGS, WEIGHTS, ModelOptions


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `ModelOptions` to a command's parser."""
    parser.add_argument("--weights", choices=WEIGHTS, help="of a run folder (default: student)")
    add_trainer_flags(parser, *READING_FLAGS, "column", *IMAGE_FLAGS, *CHAT_FLAGS)
    parser.set_defaults(**dict.fromkeys(READING_FLAGS))  # where one is not given, a run's own applies
    parser.add_argument(
        "--max-response-length",
        type=int,
        metavar="TOKENS",
        help=f"default: {ModelOptions.max_response_length}",
    )


def given_fields(options_class: type[ModelOptions], args: argparse.Namespace) -> dict[str, Any]:
    """Return, by name, each flag that the user gave and that is a field of `options_class`."""
    names = {field.name for field in fields(options_class)}
    return {name: value for name, value in given_in(args).items() if name in names}
