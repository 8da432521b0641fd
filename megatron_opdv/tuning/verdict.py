"""Judges teachers by their replies on a sample: which to take, and whether any has something to teach.

A sample of a few dozen rows is noisy, so each decision needs clear evidence. That a teacher differs from the
student does not make it better: a worse one differs more. Its confidence in its own reply does tell.

A "teacher" is the starting model on one value of --positive-view, such as a zoomed crop. A reply's confidence
is the mean probability of its tokens. `row.problem` is a row's question.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean

from megatron_opdv.data.types import Row
from megatron_opdv.evaluation.intervals import Paired, paired, wilson
from megatron_opdv.scoring.answers import same_answer, solves
from megatron_opdv.storage import Record
from megatron_opdv.tuning.trial import Reply

_SIGNIFICANT_TO_SWITCH = 0.05
_SIGNIFICANT_TO_STOP = 0.01
_CLEAR_CONFIDENCE_GAP = 0.1
_NEGLIGIBLE_SHARE = 0.1  # of the rows: a teacher that can change fewer is not worth a run
_MIN_ROWS_TO_STOP = 16


@dataclass(frozen=True)
class Tried:
    """One view of the sample's rows, beside the student's own.

    Attributes:
        view: The value of --positive-view.
        rows: The rows that got a reply on both views.
        replies: The replies on this view, by row index.
        student: The replies on the student's view, by row index.
    """

    view: str
    rows: list[Row]
    replies: Mapping[int, Reply]
    student: Mapping[int, Reply]

    @property
    def differing(self) -> int:
        """The number of rows on which its answer is not the student's."""
        agreeing = 0
        for row in self.rows:
            agreeing += same_answer(self.replies[row.index].text, self.student[row.index].text, row.problem)
        return len(self.rows) - agreeing

    @property
    def answered(self) -> list[Row]:
        """The rows that have answers."""
        return [row for row in self.rows if row.answers]

    @property
    def breaks(self) -> int:
        """The number of rows with answers that the student gets right, and it does not."""
        pairs = zip(_marks(self.student, self.answered), _marks(self.replies, self.answered), strict=True)
        return sum(student and not teacher for student, teacher in pairs)

    def as_record(self) -> Record:
        """Return its figures, as tune.json stores them."""
        return {
            "view": self.view,
            "rows": len(self.rows),
            "differing": self.differing,
            "confidence": fmean(self.replies[row.index].confidence for row in self.rows),
            "visual_tokens": round(fmean(self.replies[row.index].visual_tokens for row in self.rows)),
            "answered": len(self.answered),
            "right": sum(_marks(self.replies, self.answered)),
            "student_right": sum(_marks(self.student, self.answered)),
        }


def describe(record: Record) -> str:
    """Return what to say of a teacher, given its `Tried.as_record`."""
    text = (
        f"`{record['view']}`, which differs from the student on {record['differing']} of "
        f"{record['rows']} training rows, with a mean confidence of {record['confidence']:.2f}."
    )
    if record["answered"]:
        text += f" It is right on {record['right']} of {record['answered']},"
        text += f" and the student on {record['student_right']}."
    return text


def is_clearly_better(other: Tried, usual: Tried) -> bool:
    """Whether `other` beats the `usual` teacher beyond chance: by the answers, or else by its confidence.

    The answers decide if at least half of the rows have them. `usual` is the teacher that is taken by
    default.
    """
    rows = [row for row in other.rows if row.index in usual.replies]
    answered = [row for row in rows if row.answers]
    if not rows:
        return False
    if 2 * len(answered) >= len(rows):
        change = _change(usual.replies, other.replies, answered)
        return change.difference > 0 and change.p_value < _SIGNIFICANT_TO_SWITCH

    usual_confidence = [usual.replies[row.index].confidence for row in rows]
    other_confidence = [other.replies[row.index].confidence for row in rows]
    change = paired(usual_confidence, other_confidence)
    is_consistent = change.gained > change.lost and change.p_value < _SIGNIFICANT_TO_SWITCH
    return is_consistent and change.difference > _CLEAR_CONFIDENCE_GAP


def may_teach_nothing(teacher: Tried) -> bool:
    """Whether the sample hints that a teacher is useless, so that a larger one is worth its cost.

    The hints are that it seldom differs from the student, or that the student is seldom wrong.
    """
    if teacher.differing < _NEGLIGIBLE_SHARE * len(teacher.rows):
        return True
    answered = teacher.answered
    return _student_mistakes(teacher) < _NEGLIGIBLE_SHARE * len(answered)


def why_nothing_to_teach(teacher: Tried, is_every_row: bool) -> str | None:
    """Return the clear evidence that a teacher has nothing to teach, or None if there is no such evidence.

    The evidence is that it almost always answers as the student does. If at least half of the rows have
    answers, it may also be that the student is almost always right, or that the teacher is significantly
    worse.

    Args:
        is_every_row: Whether the sample is all the training rows, so that its counts are exact.
    """

    def is_negligible(count: int, total: int) -> bool:
        """Whether a share is negligible even at the top of its confidence interval, or is 0 of all rows."""
        if total < _MIN_ROWS_TO_STOP:
            return False
        _, at_most = wilson(count, total)
        return at_most < _NEGLIGIBLE_SHARE or (is_every_row and count == 0)

    rows = len(teacher.rows)
    if is_negligible(teacher.differing, rows):
        return f"it answers as the student does on {rows - teacher.differing} of {rows} training rows"
    answered = teacher.answered
    if 2 * len(answered) < rows:
        return None
    mistakes = _student_mistakes(teacher)
    if is_negligible(mistakes, len(answered)):
        return f"the student is right already on {len(answered) - mistakes} of {len(answered)} training rows"
    change = _change(teacher.student, teacher.replies, answered)
    if change.difference < 0 and change.p_value < _SIGNIFICANT_TO_STOP:
        return f"it fixes {change.gained} of the student's answers, and breaks {change.lost}"
    return None


def _student_mistakes(teacher: Tried) -> int:
    """Return how many of the rows with answers the student gets wrong on its own view."""
    return _marks(teacher.student, teacher.answered).count(False)


def _marks(replies: Mapping[int, Reply], answered: list[Row]) -> list[bool]:
    """Return whether each of these rows is answered rightly."""
    return [bool(solves(replies[row.index].text, row)) for row in answered]


def _change(first: Mapping[int, Reply], second: Mapping[int, Reply], answered: list[Row]) -> Paired:
    """Compare two sets of replies row by row, on rows with answers. A gain is from `first` to `second`."""
    return paired(_marks(first, answered), _marks(second, answered))
