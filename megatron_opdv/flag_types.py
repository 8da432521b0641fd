"""Kinds of flag that several commands share."""

import argparse
import runpy
from collections.abc import Iterable
from pathlib import Path

from megatron_opdv.errors import UserError


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def run_plugins(paths: Iterable[Path]) -> None:
    for path in paths:
        if not path.is_file():
            raise UserError(f"--plugin: {path} is not a file.")
        runpy.run_path(str(path))
