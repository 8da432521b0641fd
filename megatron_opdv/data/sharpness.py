"""Which positive view a run's rows take, and whether a sharp teacher sees more than the student.

The "positive view" is what the teacher is shown of a row. The `sharp` one is the whole image at a higher
resolution than the student gets. It adds nothing if the student already sees all of the image's pixels. A
"kept share" is the share of each side of an image that is left after the processor's resizing.
"""

import logging
from collections import Counter
from collections.abc import Collection, Sequence
from statistics import median

from megatron_opdv.data.check import CheckedRow, RowCheck
from megatron_opdv.data.prompts import PromptBuilder
from megatron_opdv.errors import UserError

log = logging.getLogger(__name__)

MIN_GAIN = 1.1  # a teacher that sees less than this many times each side counts as seeing no more
_SUGGESTED_SHARES = (0.55, 1 / MIN_GAIN)  # of the student's resolution, that a suggested limit leaves it


def describe_views(rows: Collection[CheckedRow]) -> str | None:
    """Return a line that counts the rows by their positive view; None if no row has one."""
    counts = Counter(row.positive_view for row in rows if row.positive_view)
    if not counts:
        return None
    parts = [f"{name} in {count:,} row(s)" for name, count in counts.most_common()]
    line = f"Positive view: {', '.join(parts)}"
    if counts["sharp"]:
        line += ". A sharp teacher sees the whole image at a higher resolution"
    return line


def gain(check: RowCheck, row: CheckedRow) -> float:
    """Return how many times the student's resolution the teacher has, on a row's image where that is most.

    Args:
        check: The check that measured the row, with its prompt builders.
        row: A row whose positive view is `sharp`, or falls back on that.
    """
    assert check.prompts and row.shape and row.teacher_shape
    teacher_prompts = check.teacher_prompts or check.prompts
    student_shares = check.prompts.kept_shares(row.shape)
    teacher_shares = teacher_prompts.kept_shares(row.teacher_shape)
    return max(teacher / student for teacher, student in zip(teacher_shares, student_shares, strict=True))


def require_sharper_teacher(check: RowCheck, rows: Collection[CheckedRow]) -> None:
    """Warn of rows whose `sharp` view, meant to have a higher resolution, shows no more than the student's.

    Raises:
        UserError: If that is so on every row that has an image.
    """
    sharp_rows = [row for row in rows if row.positive_view == "sharp"]
    if not sharp_rows or not check.prompts:
        return
    no_gain = [row for row in sharp_rows if gain(check, row) < MIN_GAIN]
    if not no_gain:
        return
    fix = _fix(check, no_gain)
    if len(no_gain) == sum(bool(row.sizes) for row in rows):
        raise UserError(
            "the teacher's view is `sharp`, but it would see no more of any image than the student does, "
            f"and so has nothing to teach. {fix}"
        )
    log.warning(
        "in %d of %d sharp rows the teacher sees no more than the student, and has nothing to teach. %s",
        len(no_gain),
        len(sharp_rows),
        fix,
    )


def _fix(check: RowCheck, rows: Sequence[CheckedRow]) -> str:
    """Say how to give the teacher more to see than the student, on these rows."""
    assert check.prompts
    crops = "let the teacher zoom in: give the rows a `bbox`, or pass --positive-view search"
    limit = _lower_limit(check.prompts, rows)
    if limit is None:
        return f"No round --max-pixels shows the student less of these images, so {crops}."
    fix = f"Train the student at a lower resolution, as with --max-pixels {limit}"
    if check.teacher_prompts and check.teacher_prompts.sizing.limits != check.prompts.sizing.limits:
        fix += " and no --teacher-max-pixels"
    return f"{fix}; or {crops}."


def _lower_limit(prompts: PromptBuilder, rows: Sequence[CheckedRow]) -> int | None:
    """Return a round --max-pixels that lowers the student's median resolution on these rows, or None.

    It is the largest that about halves each side. If none does, it is the largest that lets the teacher see
    MIN_GAIN times as much.
    """
    sizing = prompts.sizing
    current = median(min(prompts.kept_shares(row.shape)) for row in rows if row.shape)
    for share in _SUGGESTED_SHARES:
        for limit in prompts.limits_to_suggest():
            kwargs = sizing.kwargs_with(limit)
            kept = median(sizing.kept_share(row.sizes[0], kwargs) for row in rows)
            if kept <= share * current:
                return limit
    return None
