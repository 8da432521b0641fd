"""`opdv data`: make, fetch or check a data set."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_opdv.config.flags import positive_int, run_plugins
from megatron_opdv.config.settings import IMAGE_FLAGS, ImageLimits, add_trainer_flags
from megatron_opdv.data.prompts import PromptBuilder
from megatron_opdv.errors import UserError

if TYPE_CHECKING:
    from megatron_opdv.data.readers import Rows
    from megatron_opdv.data.survey import Survey


def main(argv: Sequence[str]) -> None:
    args = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' names, on a terminal that knows only ASCII
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        args.run(args)
    except OSError as error:
        raise UserError(f"cannot write {error.filename or 'the output'}: {error.strerror or error}") from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="opdv data", description="Make, fetch or check a data set.")
    commands = parser.add_subparsers(required=True, dest="command")

    demo = commands.add_parser("demo", help="write the quickstart's data")
    demo.add_argument("folder", type=Path, metavar="DIR")
    demo.add_argument("--seed", type=int, default=0)
    demo.set_defaults(run=_demo)

    fetch = commands.add_parser("fetch", help="download and unpack Vision-OPD-6K (31 GB)")
    fetch.add_argument("folder", type=Path, metavar="DIR")
    fetch.add_argument("--source", help="another hub name, or a folder with a copy of the repository")
    fetch.add_argument("--keep-archives", action="store_true", help="keep the downloads after unpacking")
    fetch.set_defaults(run=_fetch)

    check = commands.add_parser("check", help="build every row's views, and list the bad rows")
    add = check.add_argument
    add("file", type=Path, metavar="FILE", help="JSON lines, a JSON array, parquet, CSV or TSV")
    add("--dump-views", type=Path, metavar="DIR", help="write DIR/<row>/{student,positive,negative}.png")
    add("--contact-sheet", type=Path, metavar="PNG", help="draw a dozen rows' views on one picture")
    add_trainer_flags(check, "box_format", "column", "positive_view", "negative_view", "plugin", "seed")
    add("--step", type=int, default=1, help="the step whose masks are drawn (default: 1)")
    add(
        "--workers",
        type=positive_int,
        default=min(os.cpu_count() or 1, 16),
        help="default: one a core, to 16",
    )
    add("--hf-model", help="also count this model's prompt tokens; loads no weights")
    add("--max-prompt-length", type=positive_int, help="longer prompts are bad rows (default: 8192)")
    add_trainer_flags(check, *IMAGE_FLAGS)
    check.set_defaults(run=_check)
    return parser


def _demo(args: argparse.Namespace) -> None:
    from megatron_opdv.data.sets.demo import write_demo

    write_demo(args.folder, seed=args.seed)
    print(f"wrote {args.folder / 'train.jsonl'} and {args.folder / 'test.jsonl'}")


def _fetch(args: argparse.Namespace) -> None:
    from megatron_opdv.data.check import check_rows
    from megatron_opdv.data.readers import open_rows
    from megatron_opdv.data.sets.fetch import DATASET, fetch

    rows = open_rows(fetch(args.folder, args.source or DATASET, keep_archives=args.keep_archives))
    if faults := check_rows(rows, needs_zoom=True, needs_answer=False):
        raise UserError(
            f"{len(faults):,} of {len(rows):,} rows are bad after unpacking. The first: {faults[0].message}. "
            f"To unpack again, delete {args.folder}/*/.unpacked and repeat this command."
        )
    print(f"{len(rows):,} rows are ready: --data-path {rows.path}")


def _check(args: argparse.Namespace) -> None:
    from tqdm import tqdm

    from megatron_opdv.data.readers import open_rows
    from megatron_opdv.data.sheet import contact_sheet
    from megatron_opdv.data.survey import ViewChoice, survey

    if args.contact_sheet and args.contact_sheet.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise UserError(f"--contact-sheet: {args.contact_sheet} must end in .png or .jpg")
    run_plugins(args.plugin or ())
    rows = open_rows(args.file, args.box_format, args.column)
    choice = ViewChoice(args.positive_view, args.negative_view, args.seed, args.step)
    result = survey(
        rows,
        choice,
        lambda fault: tqdm.write(fault.message, file=sys.stderr),
        threads=args.workers,
        dump=args.dump_views,
        builder=_builder(args),
        max_prompt_length=args.max_prompt_length or 8192,
    )
    _summarise(rows, result, args.box_format)
    if result.good and not result.has_images:
        rows.refuse_without_images(always=True)
    if args.contact_sheet and result.good:
        args.contact_sheet.parent.mkdir(parents=True, exist_ok=True)
        contact_sheet(rows, result.good, choice).save(args.contact_sheet)
    if bad := len(rows) - len(result.good):
        raise UserError(
            f"{bad:,} of {len(rows):,} rows in {rows.path} are bad; "
            "correct them, or train with --on-bad-row skip"
        )
    print(f"{rows.path}: {len(rows):,} good, 0 bad")


def _builder(args: argparse.Namespace) -> PromptBuilder | None:
    if args.hf_model is None:
        if args.max_prompt_length or ImageLimits.of(vars(args)) != ImageLimits():
            raise UserError("limits on tokens and pixels have no effect without --hf-model; name the model")
        return None
    from megatron_opdv.models.hub import find_model

    return PromptBuilder(find_model(args.hf_model).folder, ImageLimits.of(vars(args)))


def _summarise(rows: "Rows", result: "Survey", box_format: str) -> None:
    import numpy as np

    if result.lengths:
        print(
            f"{'prompt tokens':14}"
            + "".join(f"{name:>8}" for name in ("min", "median", "mean", "99%", "max"))
        )
    for role, lengths in result.lengths.items():
        least, median, high, most = np.percentile(lengths, [0, 50, 99, 100])
        print(f"{role:14}" + "".join(f"{x:8,.0f}" for x in (least, median, np.mean(lengths), high, most)))
    for note, (count, first) in result.notes.items():
        print(f"note: {count:,} {'row has' if count == 1 else 'rows have'} {note} (first: {first})")
    if result.boxes_seem_per_mille and "-" not in box_format:
        print(f"note: no box passes 1000 in images far larger; is it --box-format {box_format}-1000?")
    if ignored := rows.ignored_fields():
        print(f"note: these fields are ignored: {', '.join(map(repr, ignored[:20]))}")
