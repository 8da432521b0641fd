"""`opdv data check`: check every row as a run with the same flags would, and summarise the rows."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from megatron_opdv.config.settings import Settings
from megatron_opdv.data.check import Fault, scale_to_fit
from megatron_opdv.data.collection.row_set import RowSet, open_set
from megatron_opdv.data.prompts import PromptBuilder
from megatron_opdv.data.sharpness import describe_views, require_sharper_teacher
from megatron_opdv.data.sheet import contact_sheet
from megatron_opdv.data.survey import Survey, survey, views_at
from megatron_opdv.errors import UserError
from megatron_opdv.methods.base import METHODS

_MAX_LISTED_FIELDS = 20


def check_data(
    paths: Sequence[str],
    flags: Mapping[str, Any],
    *,
    step: int,
    workers: int,
    dump_views: Path | None,
    sheet_path: Path | None,
) -> None:
    """Build every row's views, and print the bad rows and a summary.

    A view is the question and images that the student, or one of the teachers, sees.

    It also raises if every row's teacher has the `sharp` view (the whole image at a higher resolution), and
    that would show no more than the student's.

    Args:
        paths: Files, folders or patterns of rows.
        flags: The trainer's flags that the user gave. With `hf_model`, prompts' lengths are checked too.
        step: The training step whose random views are drawn.
        workers: The number of threads.
        dump_views: A folder that gets every view as a picture, or None.
        sheet_path: Where to save a contact sheet, or None.

    Raises:
        UserError: A flag is wrong, or at least one row is bad.
    """
    if sheet_path and sheet_path.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise UserError(f"--contact-sheet: {sheet_path} must end in .png or .jpg")
    settings = Settings.without_run(**flags)
    rows = open_set(paths, settings.box_format, settings.column, settings.box_padding)

    prompts, teacher_prompts = _prompt_builders(settings) if "hf_model" in flags else (None, None)
    method = METHODS[settings.method](settings)
    row_check = method.row_check(prompts, teacher_prompts)
    build_views = views_at(step, method.teacher_views)
    result = survey(rows, row_check, build_views, _print_fault, threads=workers, dump=dump_views)

    _print_summary(rows, result, settings.box_format)
    if result.good and not result.has_images:
        rows.refuse_without_images(always=row_check.positive_view is not None)
    if sheet_path and result.good:
        sheet_path.parent.mkdir(parents=True, exist_ok=True)
        contact_sheet(rows, result.good, build_views).save(sheet_path)

    bad_rows = len(rows) - len(result.good)
    if bad_rows:
        raise UserError(
            f"{bad_rows:,} of {len(rows):,} rows in {rows.name} are bad; "
            "correct them, or train with --on-bad-row skip"
        )
    require_sharper_teacher(row_check, result.checked)
    print(f"{rows.name}: {len(rows):,} good, 0 bad")


def _prompt_builders(settings: Settings) -> tuple[PromptBuilder, PromptBuilder]:
    """Return the student's and the teacher's prompt builder, scaling images as training would."""
    from megatron_opdv.models.hub import find_model, load_prompt_builder

    folder = find_model(settings.hf_model).folder
    prompts = load_prompt_builder(folder, settings.image_limits, settings.chat)
    teacher_prompts = prompts
    if settings.teacher_max_pixels:
        teacher_prompts = load_prompt_builder(folder, settings.teacher_image_limits, settings.chat)
    scale_to_fit(settings, prompts, teacher_prompts, settings.max_prompt_length)
    return prompts, teacher_prompts


def _print_fault(fault: Fault) -> None:
    """Print a bad row's message without breaking the progress bar."""
    tqdm.write(fault.message, file=sys.stderr)


def _print_summary(rows: RowSet, result: Survey, box_format: str) -> None:
    """Print what checking `rows` found: the files, the prompts' lengths, and notes on likely mistakes."""
    first_file = rows.files[0].path
    if len(rows.files) > 1 or str(first_file) != str(Path(rows.name)):
        print(f"{len(rows.files):,} file(s), the first {first_file}")
    if any(row.positive_view == "sharp" for row in result.checked):
        print(describe_views(result.checked))
    if any(row.positive_view == "search" for row in result.checked):
        print("note: crops are searched when training starts; these views are those of a row that gets none")
    if result.lengths:
        _print_length_table(result.lengths)
    for note, (count, first_row) in result.notes.items():
        subject = "row has" if count == 1 else "rows have"
        print(f"note: {count:,} {subject} {note} (first: {first_row})")
    format_is_in_pixels = "-" not in box_format  # a scaled format has a suffix, as in "xyxy-1000"
    if result.boxes_seem_per_mille and format_is_in_pixels:
        print(f"note: no box passes 1000 in images far larger; is it --box-format {box_format}-1000?")
    ignored_fields = rows.ignored_fields()[:_MAX_LISTED_FIELDS]
    if ignored_fields:
        print(f"note: these fields are ignored: {', '.join(map(repr, ignored_fields))}")


def _print_length_table(lengths_by_role: Mapping[str, Sequence[int]]) -> None:
    """Print a table of the prompts' lengths in tokens, with a line for the student and for each teacher."""
    headings = "".join(f"{name:>8}" for name in ("min", "median", "mean", "99%", "max"))
    print(f"{'prompt tokens':14}{headings}")
    for role, lengths in lengths_by_role.items():
        shortest, median, percentile_99, longest = np.percentile(lengths, [0, 50, 99, 100])
        figures = (shortest, median, np.mean(lengths), percentile_99, longest)
        print(f"{role:14}" + "".join(f"{figure:8,.0f}" for figure in figures))
