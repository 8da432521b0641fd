"""`opdv data`: make, fetch or check a data set."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from megatron_opdv.cli import make
from megatron_opdv.config.flags import add_flags, dashed, flags_of, given_in, positive_int
from megatron_opdv.config.settings import CHAT_FLAGS, IMAGE_FLAGS, Settings
from megatron_opdv.errors import UserError

# The trainer's flags that `opdv data check` takes. Those for lengths need --hf-model.
_ROW_FLAGS = ("box_format", "box_padding", "column")
_VIEW_FLAGS = ("method", "positive_view", "negative_view", "plugin", "seed")
_LENGTH_FLAGS = ("max_prompt_length", "teacher_max_pixels", *IMAGE_FLAGS, *CHAT_FLAGS)
_MAX_DEFAULT_WORKERS = 16


def main(argv: Sequence[str]) -> None:
    """Run the sub-command of `opdv data` that `argv` names.

    An OSError is reported as a UserError that names the file.
    """
    args = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # an ASCII terminal cannot print every column name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        args.run(args)
    except OSError as error:
        raise UserError(f"cannot write {error.filename or 'the output'}: {error.strerror or error}") from None


def _parser() -> argparse.ArgumentParser:
    """Return the parser of `opdv data`. Each sub-command sets `run` to the function that carries it out."""
    parser = argparse.ArgumentParser(prog="opdv data", description="Make, fetch or check a data set.")
    commands = parser.add_subparsers(required=True, dest="command")

    demo = commands.add_parser("demo", help="write the quickstart's data")
    demo.add_argument("folder", type=Path, metavar="DIR")
    demo.add_argument("--seed", type=int, default=0)
    demo.set_defaults(run=_demo)

    make.add_arguments(commands.add_parser("make", help="make rows from annotations, bare images or PDFs"))

    fetch = commands.add_parser("fetch", help="download and unpack Vision-OPD-6K (31 GB)")
    fetch.add_argument("folder", type=Path, metavar="DIR")
    fetch.add_argument("--source", help="another hub name, or a folder with a copy of the repository")
    fetch.add_argument("--keep-archives", action="store_true", help="keep the downloads after unpacking")
    fetch.set_defaults(run=_fetch)

    check = commands.add_parser("check", help="build every row's views, and list the bad rows")
    _add_check_arguments(check)
    check.set_defaults(run=_check)
    return parser


def _add_check_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `opdv data check`: its own, and the trainer's that affect rows and prompts."""
    parser.add_argument(
        "paths",
        nargs="+",
        metavar="PATH",
        help="JSON, parquet, CSV or Excel files; folders or patterns of them",
    )
    parser.add_argument(
        "--dump-views", type=Path, metavar="DIR", help="write DIR/<row>/{student,positive,negative}.png"
    )
    parser.add_argument(
        "--contact-sheet", type=Path, metavar="PNG", help="draw a dozen rows' views on one picture"
    )
    parser.add_argument(
        "--step", type=int, default=1, help="the step whose random views are drawn (default: 1)"
    )
    parser.add_argument(
        "--workers",
        type=positive_int,
        default=min(os.cpu_count() or 1, _MAX_DEFAULT_WORKERS),
        help=f"default: one a core, to {_MAX_DEFAULT_WORKERS}",
    )
    parser.add_argument("--hf-model", help="also count this model's prompt tokens; loads no weights")
    trainer_flags = flags_of(Settings)
    names = (*_ROW_FLAGS, *_VIEW_FLAGS, *_LENGTH_FLAGS)
    add_flags(parser, [trainer_flags[name] for name in names], defaults=False)


def _demo(args: argparse.Namespace) -> None:
    """Run `opdv data demo`: write the quickstart's rows and images."""
    from megatron_opdv.data.sets.demo import write_demo

    write_demo(args.folder, seed=args.seed)
    print(f"wrote {args.folder / 'train.jsonl'} and {args.folder / 'test.jsonl'}")


def _fetch(args: argparse.Namespace) -> None:
    """Run `opdv data fetch`: download and unpack the paper's training set."""
    from megatron_opdv.data.sets.fetch import DATASET, fetch

    rows = fetch(args.folder, args.source or DATASET, keep_archives=args.keep_archives)
    print(f"{len(rows):,} rows are ready: --data-path {rows.path}")


def _check(args: argparse.Namespace) -> None:
    """Run `opdv data check`, with those of the trainer's flags that the user gave.

    Raises UserError if a flag that only affects prompts' lengths comes without --hf-model.
    """
    from megatron_opdv.api.data_check import check_data

    trainer_flags = flags_of(Settings)
    flags = {name: value for name, value in given_in(args).items() if name in trainer_flags}
    length_flags = sorted(flags.keys() & _LENGTH_FLAGS)
    if length_flags and args.hf_model is None:
        raise UserError(f"{dashed(length_flags[0])} has no effect without --hf-model; name the model")
    check_data(
        args.paths,
        flags,
        step=args.step,
        workers=args.workers,
        dump_views=args.dump_views,
        sheet_path=args.contact_sheet,
    )
