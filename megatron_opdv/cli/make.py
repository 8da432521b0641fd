"""`opdv data make`: rows from annotations, bare images or PDF pages."""

import argparse
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from megatron_opdv.config.flags import dashed, given_in, positive_int
from megatron_opdv.config.servers import add_server_arguments, server_options
from megatron_opdv.config.settings import IMAGE_FLAGS, ImageLimits, add_trainer_flags
from megatron_opdv.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
    add("--question", metavar="TEXT", help="one question about the red box, for every row")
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
    from megatron_opdv.labelling.formats import Source
    from megatron_opdv.labelling.job import Job
    from megatron_opdv.labelling.output import finished_counts
    from megatron_opdv.labelling.questions import RED_BOX, problem_of

    servers = server_options(given_in(args))
    limits = ImageLimits.of(vars(args))
    if not 0 <= args.held_out < 1:
        raise UserError(f"--held-out must be a share from 0 to below 1, such as 0.1, not {args.held_out:g}")
    if not args.hf_model and (servers or limits != ImageLimits() or args.keep_labels):
        raise UserError(
            "--rollout-url, --keep-labels and limits on pixels have no effect without --hf-model; name it"
        )
    problem = None if args.question is None else problem_of(args.question)
    source = Source(args.source.expanduser(), args.images and args.images.expanduser(), args.ignore_labels)
    if args.keep_labels and source.annotated:
        args.hf_model = None
    if args.regions and source.annotated:
        raise UserError(f"--regions has no effect, as {args.source} has boxes of its own; remove it")
    if args.boxes_on and not source.annotated:
        raise UserError(f"--boxes-on has no effect, as {args.source} has no boxes; remove it")
    args.regions = args.regions or Job.regions
    args.output = args.output.expanduser()
    if args.output.resolve() == source.path.resolve():
        raise UserError("--output is the source itself. Name a new folder, which may lie inside it.")
    for note in source.notes:
        print(f"note: {note}")
    if problem and problem.isascii() and not RED_BOX.search(problem):
        print("note: --question does not name the red box, so it may fit several places in a photo")

    fixed = "question", "held_out", "regions", "seed", "boxes_on", "hf_model", *IMAGE_FLAGS
    settings = {dashed(name): getattr(args, name) for name in fixed}
    settings["images or boxes"] = source.fingerprint
    settings["splits"] = source.split_fingerprint
    with ExitStack() as stack:
        labeller = None
        if args.hf_model:
            from megatron_opdv.labelling.labeller import open_labeller
            from megatron_opdv.models.hub import find_model

            model = find_model(args.hf_model)
            settings["weights"] = None if servers else model.fingerprint
            labeller = stack.enter_context(open_labeller(model, limits, servers, args.seed))
        if counts := finished_counts(args.output, settings):
            print(f"{args.output} holds these rows already; nothing was written.")
        else:
            job = Job(source, args.output, problem, args.held_out, args.regions, args.seed, args.boxes_on)
            counts = job.run(settings, labeller)
    _summarise(counts, args, answered=source.annotated or bool(labeller))


def _summarise(counts: dict[str, Any], args: argparse.Namespace, answered: bool) -> None:
    from megatron_opdv.labelling.output import LEFT_OUT, SHEET, TEST, TRAIN

    def listed(kind: str) -> list[str]:
        return [
            f"{tally['count']:,} {reason} (first: {tally['first']})" for reason, tally in counts[kind].items()
        ]

    if not counts["rows"][TRAIN]:
        raise UserError("\n  ".join([f"{args.source} gives no training row. Left out:", *listed("left_out")]))
    for line in listed("left_out"):
        print(f"left out: {line}")
    for line in listed("notes"):
        print(f"note: {line}")
    if args.hf_model:
        print(f"note: the rows are model-labelled, by {args.hf_model}; an answer can be consistent and wrong")
    if not answered:
        print("note: the rows have no answers. OPD-V needs none, but scoring does; --hf-model writes them")
    if note := _split_note(counts, args.held_out):
        print(f"note: {note}")
    for name in (TRAIN, TEST):
        print(f"{args.output / name}: {counts['rows'][name]:,} rows from {counts['photos'][name]:,} photos")
    print(f"Look at {args.output / SHEET}.")
    if counts["left_out"]:
        print(f"{LEFT_OUT} lists all that was left out.")


def _split_note(counts: dict[str, Any], share: float) -> str | None:
    from megatron_opdv.labelling.output import TEST

    if "advice" in counts:
        return counts["advice"]
    if counts["held_out_splits"]:
        splits = " and ".join(counts["held_out_splits"])
        return f"the source's own split is kept in place of --held-out: {TEST} holds its {splits} photos"
    if share and not counts["rows"][TEST]:
        return "nothing is held out, as all the rows come from one photo"
    if set(counts["source_splits"]) - {"train"}:
        why = "it leaves nothing to train on" if share else "--held-out is 0"
        return f"the source's own split is not kept, as {why}"
    return None
