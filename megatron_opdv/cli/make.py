"""`opdv data make`: rows from annotations, bare images or PDF pages."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_opdv.config.flags import given_in, positive_int
from megatron_opdv.config.servers import add_server_arguments, server_options
from megatron_opdv.config.settings import IMAGE_FLAGS, add_trainer_flags
from megatron_opdv.config.topics import ImageLimits

if TYPE_CHECKING:
    from megatron_opdv.labelling.make import MadeRows


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags to its parser, and set `run` to the function that carries it out."""
    add = parser.add_argument
    add(
        "source",
        type=Path,
        metavar="SOURCE",
        help="a folder or a file of COCO, Pascal VOC, YOLO or LabelMe annotations, or of images and PDFs",
    )
    add(
        "--output",
        type=Path,
        required=True,
        metavar="DIR",
        help="gets train.jsonl and test.jsonl; the same command resumes",
    )
    add("--images", type=Path, metavar="DIR", help="where the images are, if not beside the annotations")
    add("--question", metavar="TEXT", help="one question for every row; it should name the red box, if any")
    add(
        "--no-red-box",
        action="store_true",
        help="leave the red box out of the images; needs a --question that does not speak of it",
    )
    add(
        "--whole-images",
        action="store_true",
        help="ask --question of each bare image or page as it is, with no region and no box",
    )
    add(
        "--held-out",
        type=float,
        default=0.1,
        metavar="SHARE",
        help="of the photos, for test.jsonl, where the source has no split of its own (default: 0.1)",
    )
    add(
        "--boxes-on",
        choices=("upright", "stored"),
        help="for photos that EXIF turns: the view that the labelling tool showed",
    )
    add("--ignore-labels", action="store_true", help="read a folder as bare images, whatever else it holds")
    add("--regions", type=positive_int, metavar="N", help="to propose on each bare image (default: 3)")
    add("--hf-model", metavar="MODEL", help="writes questions on each crop, and answers them")
    add("--keep-labels", action="store_true", help="ask --hf-model only if the source has no labels")
    add_trainer_flags(parser, "seed", *IMAGE_FLAGS)
    add_server_arguments(parser)
    parser.set_defaults(run=_make)


def _make(args: argparse.Namespace) -> None:
    """Run `opdv data make` with the parsed flags, and print what it made."""
    from megatron_opdv.labelling.make import make_rows
    from megatron_opdv.labelling.options import MakeOptions

    options = MakeOptions(
        source=args.source,
        output=args.output,
        images=args.images,
        question=args.question,
        no_red_box=args.no_red_box,
        whole_images=args.whole_images,
        held_out=args.held_out,
        boxes_on=args.boxes_on,
        ignore_labels=args.ignore_labels,
        regions=args.regions,
        hf_model=args.hf_model,
        keep_labels=args.keep_labels,
        seed=args.seed,
        limits=ImageLimits.of(vars(args)),
        servers=server_options(given_in(args)),
    )
    made = make_rows(options, on_note=_print_note)
    _print_summary(made, options.output)


def _print_note(note: str) -> None:
    print(f"note: {note}")


def _print_summary(made: MadeRows, folder: Path) -> None:
    """Print what was left out, the notes, and how many rows each file in `folder` has."""
    from megatron_opdv.labelling.output import LEFT_OUT, SHEET, TEST, TRAIN

    if made.was_finished:
        print(f"{folder} holds these rows already; nothing was written.")
    for line in made.left_out:
        print(f"left out: {line}")
    for note in made.notes:
        _print_note(note)
    for name in (TRAIN, TEST):
        print(f"{folder / name}: {made.rows[name]:,} rows from {made.photos[name]:,} photos")
    print(f"Look at {folder / SHEET}.")
    if made.left_out:
        print(f"{LEFT_OUT} lists all that was left out.")
