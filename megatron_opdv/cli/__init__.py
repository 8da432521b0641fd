"""The `opdv` command. Each sub-command is a module with `main(argv)`, imported only when it runs."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from megatron_opdv import __version__
from megatron_opdv.distributed.failures import show_once
from megatron_opdv.errors import OpdvError, RunError

_OUT_OF_MEMORY = "out of memory. Scale the largest images down, or run with more memory."

COMMANDS = {
    "train": ("train", "train in one process"),
    "import": ("import_hf", "convert a Hugging Face model to a Megatron checkpoint"),
    "export": ("export_hf", "convert a checkpoint to a Hugging Face folder"),
    "data": ("data", "make, fetch or check a data set"),
    "serve": ("serve", "start a vLLM rollout server"),
    "eval": ("evaluate", "score a model on benchmarks"),
    "diagnose": ("diagnose", "measure whether the crops carry signal"),
    "report": ("report", "write the HTML report of one or more runs"),
    "bench": ("bench", "measure speed and memory beside a baseline"),
    "doctor": ("doctor", "check this machine"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one sub-command and return the exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="opdv",
        usage="opdv COMMAND [--help] ...",
        epilog="commands:\n" + "\n".join(f"  {name:10}{text}" for name, (_, text) in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of those below")
    module, _ = COMMANDS[parser.parse_args(arguments[:1]).command]
    try:
        return importlib.import_module(f"{__name__}.{module}").main(arguments[1:]) or 0
    except OpdvError as error:
        return show_once(error)
    except MemoryError:
        return show_once(RunError(_OUT_OF_MEMORY))
    except KeyboardInterrupt:
        return 130
