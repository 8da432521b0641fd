"""Tries teachers on a sample of the training rows, and takes one or finds that none has anything to teach.

A "teacher" here is the starting model on one value of --positive-view. `zoom` shows a row's crop, and
`framed` shows it on a white square. `sharp` shows the whole image at a higher resolution, and `search` a crop
that the model finds. `auto` is `zoom` for a row with a crop, and else `sharp`. `limit` is the most tokens in
a response.
"""

import logging
from collections.abc import Sequence
from functools import partial
from itertools import batched
from typing import NamedTuple

from megatron_opdv.data.sharpness import require_sharper_teacher
from megatron_opdv.data.types import Row
from megatron_opdv.data.views import positive_view
from megatron_opdv.errors import RunError, UserError
from megatron_opdv.storage import Record
from megatron_opdv.training.planning.data import TrainingData
from megatron_opdv.tuning.trial import Trial
from megatron_opdv.tuning.verdict import (
    Tried,
    describe,
    is_clearly_better,
    may_teach_nothing,
    why_nothing_to_teach,
)

log = logging.getLogger(__name__)

_ROWS_SEARCHED_AT_ONCE = 6


class NothingToTeach(RunError):
    """No teacher sees anything in these rows that the student misses, so nothing was trained."""


class Choice(NamedTuple):
    """The result of trying teachers.

    Attributes:
        view: The value for --positive-view.
        tried: The figures of each teacher that was tried; see `Tried.as_record`.
    """

    view: str
    tried: list[Record]


class _Verdict(NamedTuple):
    """What the trial found of one view.

    Attributes:
        view: The value of --positive-view.
        teacher: Its replies, or None if there was nothing to ask.
        objection: The clear evidence that it has nothing to teach, if there is any.
    """

    view: str
    teacher: Tried | None
    objection: str | None


def candidate_views(data: TrainingData) -> list[str]:
    """Return the positive views that suit the rows, with the one that is usually best first.

    Args:
        data: The rows, checked under --positive-view auto.
    """
    row_views = {row.positive_view for row in data.schedule.checked.good.values() if row.positive_view}
    if row_views == {"sharp"}:
        return ["sharp"]
    if row_views != {"zoom"}:
        return ["auto"]  # each row takes the view that it allows
    # Other processors stretch an image to a square, which distorts a crop unless it is framed first.
    if data.prompts.sizing.keeps_aspect_ratio:
        return ["zoom", "framed"]
    return ["framed", "zoom"]


def choose_teacher(trial: Trial, data: TrainingData, limit: int) -> Choice:
    """Take the usual teacher for these rows, unless another is clearly better.

    The usual one is the first of `candidate_views` with no evidence against it. `search` is tried only if
    `sharp` is the one candidate, and fails.

    Args:
        data: The rows, checked under --positive-view auto.
        limit: The most tokens in a response.

    Raises:
        NothingToTeach: If there is clear evidence against every view that was tried.
    """
    views = candidate_views(data)
    verdicts = [_try_view(trial, data, view, limit) for view in views]
    if views == ["sharp"] and verdicts[0].objection:  # a search is costly, so it comes last
        verdicts.append(_try_search(trial, data, limit))

    records = [verdict.teacher.as_record() for verdict in verdicts if verdict.teacher]
    for record in records:
        log.info("Tried %s", describe(record))
    useful = [verdict.teacher for verdict in verdicts if verdict.teacher and not verdict.objection]
    if not useful:
        reasons = [f"{verdict.view}: {verdict.objection}" for verdict in verdicts]
        raise NothingToTeach(
            "\n  ".join(["no teacher has anything to teach, so nothing was trained.", *reasons])
        )

    usual, *others = useful
    best = next((other for other in others if is_clearly_better(other, usual)), usual)
    return Choice(best.view, records)


def _try_view(trial: Trial, data: TrainingData, view: str, limit: int) -> _Verdict:
    """Try a view on the sample's first rows, and on all of them if it looks useless there.

    `sharp` is rejected without asking the model if it would show no more than the student's view.
    """
    objection = _why_no_sharper(data) if view == "sharp" else None
    if objection:
        return _Verdict(view, None, objection)
    teacher = _compare(trial, data, view, trial.first_rows, limit)
    if may_teach_nothing(teacher):
        teacher = _compare(trial, data, view, trial.rows, limit)
    is_every_row = len(teacher.rows) == trial.training_rows
    return _Verdict(view, teacher, why_nothing_to_teach(teacher, is_every_row))


def _try_search(trial: Trial, data: TrainingData, limit: int) -> _Verdict:
    """Search the sample's first rows for crops, until one is found on which the model's answer changes."""
    rows = trial.first_rows
    log.info("A sharper image teaches nothing here, so up to %d rows are searched for crops.", len(rows))
    with_crops = []
    teacher = None
    for batch in batched(rows, _ROWS_SEARCHED_AT_ONCE):
        with_crops += trial.with_found_crops(batch, data.teacher_prompts)
        if not with_crops:
            continue
        teacher = _compare(trial, data, "search", with_crops, limit)
        # Some answer changed, other than by making a right one wrong.
        if teacher.differing > teacher.breaks:
            return _Verdict("search", teacher, None)
    return _Verdict("search", teacher, f"no crop improves the answer on any of {len(rows)} training rows")


def _compare(trial: Trial, data: TrainingData, view: str, rows: Sequence[Row], limit: int) -> Tried:
    """Return the replies to a teacher's view of these rows, beside the student's.

    Only rows with a reply on both views count. Raises UserError if there is none.
    """
    student = trial.ask_student(rows, limit)
    replies = trial.ask(view, data.teacher_prompts, partial(positive_view, view), rows, limit)
    both = [row for row in rows if row.index in student and row.index in replies]
    if not both:
        raise UserError("no image of the sampled training rows can be decoded. See `opdv data check`.")
    return Tried(view, both, replies, student)


def _why_no_sharper(data: TrainingData) -> str | None:
    """Return the explanation, with its fix, if a sharp teacher would see no more than the student."""
    checked = data.schedule.checked
    try:
        require_sharper_teacher(checked.row_check, checked.good.values())
    except UserError as error:
        return str(error)
    return None
