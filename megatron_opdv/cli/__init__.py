"""The `opdv` command. Each sub-command is a module with `main(argv)`, imported only when it runs."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from typing import NamedTuple

from megatron_opdv import __version__
from megatron_opdv.distributed.failures import show_once
from megatron_opdv.errors import OpdvError, RunError

_OUT_OF_MEMORY = "out of memory. Scale the largest images down, or run with more memory."


class Command(NamedTuple):
    """A sub-command: the module of this package that has its `main`, and its line in --help."""

    module: str
    help: str


COMMANDS = {
    "tune": Command("tune", "go from images and a prompt to a better model"),
    "train": Command("train", "train in one process"),
    "import": Command("import_hf", "convert a Hugging Face model to a Megatron checkpoint"),
    "export": Command("export_hf", "convert a checkpoint to a Hugging Face folder"),
    "predict": Command("predict", "answer a prompt on images"),
    "data": Command("data", "make, fetch or check a data set"),
    "serve": Command("serve", "start a vLLM rollout server"),
    "eval": Command("evaluate", "score a model on benchmarks"),
    "diagnose": Command("diagnose", "measure whether the crops carry signal"),
    "report": Command("report", "write the HTML report of one or more runs"),
    "bench": Command("bench", "measure speed and memory beside a baseline"),
    "doctor": Command("doctor", "check this machine"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the sub-command that `argv` starts with (default: the process's), and return the exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    command = COMMANDS[_parser().parse_args(arguments[:1]).command]
    try:
        module = importlib.import_module(f"{__name__}.{command.module}")
        return module.main(arguments[1:]) or 0
    except OpdvError as error:
        return show_once(error)
    except MemoryError:
        return show_once(RunError(_OUT_OF_MEMORY))
    except KeyboardInterrupt:
        return 130  # a shell's status for Ctrl-C: 128 + SIGINT


def _parser() -> argparse.ArgumentParser:
    """Return the parser of the first argument alone, whose --help lists the sub-commands."""
    lines = [f"  {name:10}{command.help}" for name, command in COMMANDS.items()]
    parser = argparse.ArgumentParser(
        prog="opdv",
        usage="opdv COMMAND [--help] ...",
        epilog="\n".join(["commands:", *lines]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of those below")
    return parser
