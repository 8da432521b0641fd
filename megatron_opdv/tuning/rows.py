"""Turns the SOURCE of `opdv tune` into the trainer's flags for its training rows and its held-out ones.

SOURCE is a file of rows, a folder with train.jsonl and test.jsonl, or annotations or images to make rows
from. A "region" is a box on an image that a row asks about. "Bare" images have no annotations.
"""

import logging
from pathlib import Path

from megatron_opdv.config.flags import dashed
from megatron_opdv.config.topics import ImageLimits
from megatron_opdv.errors import UserError
from megatron_opdv.labelling.make import make_rows
from megatron_opdv.labelling.options import MakeOptions
from megatron_opdv.labelling.output import SHEET, TEST, TRAIN
from megatron_opdv.labelling.questions import DRAWN_BOX
from megatron_opdv.labelling.source import Source
from megatron_opdv.tuning.options import MAKING_FLAGS, TuneOptions
from megatron_opdv.tuning.recipe import Flags

log = logging.getLogger(__name__)

MADE_ROWS_FOLDER = "data"  # in the output folder

_ROW_FILE_SUFFIXES = (".jsonl", ".parquet", ".arrow", ".csv", ".tsv", ".xlsx")
_DEFAULT_SPLIT = "90,10"


def check_source(options: TuneOptions) -> None:
    """Raise UserError if the source is missing or incomplete, or if a flag has no effect on it."""
    source = options.source
    if not source.exists():
        raise UserError(f"{source} has no {TRAIN}, annotations or images: it does not exist.")
    if options.prompt and options.question:
        raise UserError("--prompt and --question are one flag; remove one.")
    if _is_folder_of_rows(source):
        for name in (TRAIN, TEST):
            if not (source / name).is_file():
                raise UserError(
                    f"{source} has no {name}. It needs {TRAIN} and {TEST}; or name one file of rows."
                )
    elif not _is_file_of_rows(source):
        return
    given = [name for name in MAKING_FLAGS if getattr(options, name)]
    if given:
        raise UserError(f"{dashed(given[0])} has no effect, as {source} holds rows already; remove it.")


def data_flags(options: TuneOptions, flags: Flags) -> Flags:
    """Return the flags that name the rows, after making those from annotations or images if need be.

    A single file of rows is split 90 to 10 into training and held-out rows.

    Args:
        flags: The trainer's flags so far. They give the model that labels regions which have no label.
    """
    source = options.source
    if _is_file_of_rows(source):
        return {"data_path": [str(source)], "split": _DEFAULT_SPLIT}
    folder = source if _is_folder_of_rows(source) else _make_rows(options, flags)
    return {"data_path": [str(folder / TRAIN)], "valid_data_path": [str(folder / TEST)]}


def _is_folder_of_rows(source: Path) -> bool:
    return (source / TRAIN).is_file() or (source / TEST).is_file()


def _is_file_of_rows(source: Path) -> bool:
    return source.is_file() and source.suffix.lower() in _ROW_FILE_SUFFIXES


def _make_rows(options: TuneOptions, flags: Flags) -> Path:
    """Make rows in the output folder, or find them made, and return their folder.

    It does what `opdv data make` does, and logs its notes. Raises UserError if no row is held out.
    """
    folder = options.output / MADE_ROWS_FOLDER
    question = options.prompt or options.question
    whole_images = _asks_of_whole_images(options, question)
    make_options = MakeOptions(
        source=options.source,
        output=folder,
        images=options.images,
        question=question,
        no_red_box=options.no_red_box,
        whole_images=whole_images,
        held_out=options.held_out or MakeOptions.held_out,
        boxes_on=options.boxes_on,
        ignore_labels=options.ignore_labels,
        regions=options.regions,
        # Where regions have no labels, the model that will train writes the questions and the answers.
        hf_model=None if whole_images else flags["hf_model"],
        keep_labels=not whole_images,
        limits=ImageLimits() if whole_images else ImageLimits.of(flags),
    )
    made = make_rows(make_options, on_note=_log_note)
    for line in made.left_out:
        log.info("left out: %s", line)
    for note in made.notes:
        _log_note(note)
    log.info(
        "%d rows to train on, and %d held out. %s shows some.",
        made.rows[TRAIN],
        made.rows[TEST],
        folder / SHEET,
    )
    if not made.rows[TEST]:
        raise UserError(f"{options.source} gives no held-out row to score on. Give it more images.")
    return folder


def _asks_of_whole_images(options: TuneOptions, question: str | None) -> bool:
    """Whether the source is bare images, and the question is about each of them as it is.

    That needs a question which does not speak of a drawn box (DRAWN_BOX), and no --regions.
    """
    if question is None or options.regions or DRAWN_BOX.search(question):
        return False
    return not Source(options.source, options.images, options.ignore_labels).annotated


def _log_note(note: str) -> None:
    log.info("note: %s", note)
