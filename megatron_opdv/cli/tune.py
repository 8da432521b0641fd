"""`opdv tune`."""

import argparse
from collections.abc import Sequence

from megatron_opdv.api.tuning import run_tuning
from megatron_opdv.cli.allocator import keep_freed_memory
from megatron_opdv.config.flags import add_flags, build_options, flags_of
from megatron_opdv.config.parser import parse_flags
from megatron_opdv.quiet import quiet_megatron
from megatron_opdv.tuning.options import TuneOptions


def main(argv: Sequence[str]) -> int:
    """Fine-tune a model on the user's data, and export it.

    Args:
        argv: SOURCE, which is a folder or file of images, annotations or data rows; then this command's
            flags and any of the trainer's. The model is --hf-model, or else the recipe's.

    Returns:
        The exit status: 0 after a finished run or a dry run, and 1 if the run stopped before its end.
    """
    args, trainer_argv = _parser().parse_known_args(argv)
    quiet_megatron()
    given = parse_flags(trainer_argv)
    if "save" in given:  # the trainer's name for the same folder
        args.output = given.pop("save")
    options = build_options(TuneOptions, vars(args))

    keep_freed_memory()
    result = run_tuning(options, given)
    return 0 if result.finished or given.get("dry_run") else 1


def _parser() -> argparse.ArgumentParser:
    """Return the parser of tune's own flags. Those that it leaves over are the trainer's."""
    parser = argparse.ArgumentParser(
        prog="opdv tune",
        usage="%(prog)s SOURCE --output DIR [--prompt TEXT] [trainer flags]",
        description="Make rows, choose a teacher and settings, train, export, and compare before and after.",
        epilog="Any other flag is the trainer's (see `opdv train --help`), and wins over what tune chooses.",
        allow_abbrev=False,
    )
    flags = flags_of(TuneOptions)
    parser.add_argument("source", metavar="SOURCE", help=flags.pop("source").help)
    add_flags(parser, flags.values())
    return parser
