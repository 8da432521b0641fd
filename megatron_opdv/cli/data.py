"""`opdv data`: make, fetch or check a data set."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_opdv.cli import make
from megatron_opdv.config.flags import dashed, field_values, flags_of, given_in, positive_int, run_plugins
from megatron_opdv.config.settings import CHAT_FLAGS, IMAGE_FLAGS, Settings, add_trainer_flags, view_defaults
from megatron_opdv.data.prompts import PromptBuilder
from megatron_opdv.errors import UserError

if TYPE_CHECKING:
    from megatron_opdv.data.check import RowCheck
    from megatron_opdv.data.collection.row_set import RowSet
    from megatron_opdv.data.survey import Survey, ViewBuilder

_LIMITS = "max_prompt_length", "teacher_max_pixels", *IMAGE_FLAGS, *CHAT_FLAGS
_VIEWS = "student_view", "positive_view", "negative_view"
_PER_METHOD = *_VIEWS, "teacher_max_pixels"


def main(argv: Sequence[str]) -> None:
    args = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # an ASCII terminal cannot print every column name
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

    make.add_arguments(commands.add_parser("make", help="make rows from annotations, bare images or PDFs"))

    fetch = commands.add_parser("fetch", help="download and unpack Vision-OPD-6K (31 GB)")
    fetch.add_argument("folder", type=Path, metavar="DIR")
    fetch.add_argument("--source", help="another hub name, or a folder with a copy of the repository")
    fetch.add_argument("--keep-archives", action="store_true", help="keep the downloads after unpacking")
    fetch.set_defaults(run=_fetch)

    check = commands.add_parser("check", help="build every row's views, and list the bad rows")
    add = check.add_argument
    add(
        "paths",
        nargs="+",
        metavar="PATH",
        help="JSON, parquet, CSV or Excel files; folders or patterns of them",
    )
    add("--dump-views", type=Path, metavar="DIR", help="write DIR/<row>/{student,positive,negative}.png")
    add("--contact-sheet", type=Path, metavar="PNG", help="draw a dozen rows' views on one picture")
    add_trainer_flags(check, "box_format", "box_padding", "column", "method", *_VIEWS, "plugin", "seed")
    add("--step", type=int, default=1, help="the step whose random views are drawn (default: 1)")
    add(
        "--workers",
        type=positive_int,
        default=min(os.cpu_count() or 1, 16),
        help="default: one a core, to 16",
    )
    add("--hf-model", help="also count this model's prompt tokens; loads no weights")
    add_trainer_flags(check, *_LIMITS)
    check.set_defaults(run=_check, **dict.fromkeys([*_PER_METHOD, *_LIMITS]))  # None: the flag was not given
    return parser


def _demo(args: argparse.Namespace) -> None:
    from megatron_opdv.data.sets.demo import write_demo

    write_demo(args.folder, seed=args.seed)
    print(f"wrote {args.folder / 'train.jsonl'} and {args.folder / 'test.jsonl'}")


def _fetch(args: argparse.Namespace) -> None:
    from megatron_opdv.data.sets.fetch import DATASET, fetch

    rows = fetch(args.folder, args.source or DATASET, keep_archives=args.keep_archives)
    print(f"{len(rows):,} rows are ready: --data-path {rows.path}")


def _check(args: argparse.Namespace) -> None:
    from tqdm import tqdm

    from megatron_opdv.data.collection.row_set import open_set
    from megatron_opdv.data.sheet import contact_sheet
    from megatron_opdv.data.survey import survey

    if args.contact_sheet and args.contact_sheet.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise UserError(f"--contact-sheet: {args.contact_sheet} must end in .png or .jpg")
    field_values(Settings, {"box_padding": args.box_padding})
    rows = open_set(args.paths, args.box_format, args.column, args.box_padding)
    check, views = _as_in_training(args)
    result = survey(
        rows,
        check,
        views,
        lambda fault: tqdm.write(fault.message, file=sys.stderr),
        threads=args.workers,
        dump=args.dump_views,
    )
    _summarise(rows, result, args.box_format)
    if result.good and not result.has_images:
        rows.refuse_without_images(always=check.positive_view is not None)
    if args.contact_sheet and result.good:
        args.contact_sheet.parent.mkdir(parents=True, exist_ok=True)
        boxes = args.student_view != "degrade"  # which moves what they point at
        contact_sheet(rows, result.good, views, boxes).save(args.contact_sheet)
    if bad := len(rows) - len(result.good):
        raise UserError(
            f"{bad:,} of {len(rows):,} rows in {rows.name} are bad; "
            "correct them, or train with --on-bad-row skip"
        )
    print(f"{rows.name}: {len(rows):,} good, 0 bad")


def _as_in_training(args: argparse.Namespace) -> tuple["RowCheck", "ViewBuilder"]:
    """The row check and the views of a run with these flags."""
    from megatron_opdv.data.check import RowCheck, scale_to_fit
    from megatron_opdv.data.survey import views_at
    from megatron_opdv.data.views import opd_v_views, student_view

    given = field_values(Settings, given_in(args))
    if args.hf_model is None and given.keys() & _LIMITS:
        raise UserError(
            f"{dashed(min(given.keys() & _LIMITS))} has no effect without --hf-model; name the model"
        )
    values = {"hf_model": "", "data_path": args.paths, "save": Path()} | view_defaults(given) | given
    if args.method == "opd-v" and not args.plugin and args.hf_model is None:
        settings = Settings(**values)  # the plain command skips `methods`, which takes seconds to load torch
        views = views_at(args.step, partial(opd_v_views, settings), partial(student_view, settings, None))
        return RowCheck(settings.positive_view), views
    from megatron_opdv.methods.base import METHODS
    from megatron_opdv.models.hub import find_model

    run_plugins(args.plugin or ())
    if not (kind := METHODS.get(args.method)):
        raise UserError(f"--method {args.method} is unknown. Choose from {', '.join(METHODS)}.")
    if unused := (given.keys() & _PER_METHOD) - kind.uses:
        raise UserError(f"{dashed(min(unused))} has no effect with --method {args.method}; remove it.")
    defaults = {name: value for name, value in kind.defaults.items() if name in flags_of(Settings)}
    settings = Settings(given=given, **defaults | values)
    prompts = teacher_prompts = None
    if args.hf_model is not None:
        folder = find_model(args.hf_model).folder
        prompts = teacher_prompts = PromptBuilder(folder, settings.image_limits, settings.chat)
        if settings.teacher_max_pixels:
            teacher_prompts = PromptBuilder(folder, settings.teacher_image_limits, settings.chat)
        scale_to_fit(settings, prompts, teacher_prompts, settings.max_prompt_length)
    method = kind(settings)
    views = views_at(args.step, method.teacher_views, partial(student_view, settings, prompts))
    return method.row_check(prompts, teacher_prompts), views


def _summarise(rows: "RowSet", result: "Survey", box_format: str) -> None:
    import numpy as np

    if len(rows.files) > 1 or str(rows.files[0].path) != str(Path(rows.name)):
        print(f"{len(rows.files):,} file(s), the first {rows.files[0].path}")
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
