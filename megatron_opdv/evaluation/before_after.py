"""Compares a run's answers to its held-out rows before training with those after it.

A validation record is one held-out row's response at one step, with its verdict. A row that has no answer is
scored by whether the response agrees with the starting model's on the row's "sharpest view": its crop, or
else its whole image at a higher resolution.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from megatron_opdv.config.settings import Settings
from megatron_opdv.data import split_names
from megatron_opdv.data.collection.row_set import RowSet, open_set
from megatron_opdv.evaluation.intervals import Paired, paired
from megatron_opdv.run.decline import HELD_OUT, check_path, checked_steps
from megatron_opdv.run.reader import field_accuracies
from megatron_opdv.storage import Record, read_records

# By the key of a validation record that holds the verdict.
_TITLES = {
    "correct": "Held-out accuracy",
    "agrees": "Agreement with the starting model's sharpest view",
}


@dataclass(frozen=True)
class Score:
    """One measure of the same held-out rows, before and after.

    Attributes:
        criterion: "correct" for rows with answers, and "agrees" for rows without.
        pairs: Each row's validation record before training, and after it.
    """

    criterion: str
    pairs: list[tuple[Record, Record]]

    @property
    def title(self) -> str:
        """What to call this measure."""
        return _TITLES[self.criterion]

    @property
    def before(self) -> float:
        """The share of the rows that passed before training."""
        return fmean(old[self.criterion] for old, _ in self.pairs)

    @property
    def after(self) -> float:
        """The share of the rows that pass after it."""
        return fmean(new[self.criterion] for _, new in self.pairs)

    @property
    def change(self) -> Paired:
        """The difference, row by row, with its 95% interval."""
        before = [old[self.criterion] for old, _ in self.pairs]
        after = [new[self.criterion] for _, new in self.pairs]
        return paired(before, after)

    @property
    def fields(self) -> dict[str, tuple[float, float]]:
        """Where the answers are JSON objects, each field's accuracy before and after."""
        before = field_accuracies([old for old, _ in self.pairs])
        after = field_accuracies([new for _, new in self.pairs])
        return {name: (before[name], after[name]) for name in before if name in after}

    def __str__(self) -> str:
        """Describe the share of rows that pass before and after, and the change with its interval."""
        change = self.change
        return (
            f"{self.title}: {self.before:.0%} before, {self.after:.0%} after, on {len(self.pairs)} rows: "
            f"{100 * change.difference:+.0f} points "
            f"(95% interval {100 * change.low:+.0f} to {100 * change.high:+.0f})."
        )


@dataclass(frozen=True)
class BeforeAfter:
    """A run's held-out scores. Each is None if no row was scored that way both times.

    Attributes:
        accuracy: Of the rows that have answers.
        agreement: Of the others, with what the starting model answers on its sharpest view of them.
    """

    accuracy: Score | None = None
    agreement: Score | None = None

    @property
    def scores(self) -> list[Score]:
        """The accuracy and the agreement, without either that is None."""
        return [score for score in (self.accuracy, self.agreement) if score]

    @property
    def gained_by_format(self) -> int | None:
        """How many rows became right that were wrong only in format before; None if rows have no answers."""
        if not self.accuracy:
            return None
        fixed = [old for old, new in self.accuracy.pairs if new["correct"] and not old["correct"]]
        return sum(_was_only_misformatted(record) for record in fixed)


def compare_run(run: Path, step: int | None = None) -> BeforeAfter:
    """Compare a run's first validation with that of `step`, or by default with its last.

    The result has no scores if `step` was not validated, or is the first validated step.
    """
    steps = checked_steps(run, HELD_OUT)
    if step is None:
        step = max(steps, default=0)
    if step not in steps[1:]:
        return BeforeAfter()
    first = {record["row"]: record for record in read_records(check_path(run, HELD_OUT, steps[0]))}
    later = read_records(check_path(run, HELD_OUT, step))
    pairs = [(first[record["row"]], record) for record in later if record["row"] in first]
    return BeforeAfter(accuracy=_score("correct", pairs), agreement=_score("agrees", pairs))


def open_held_out(settings: Settings) -> RowSet:
    """Open the set whose rows a run's validation records name by index."""
    reading = (settings.box_format, settings.column, settings.box_padding)
    if settings.valid_data_path:
        return open_set(settings.valid_data_path, *reading, splits=split_names.HELD_OUT)
    return open_set(settings.data_path, *reading)


def _score(criterion: str, pairs: list[tuple[Record, Record]]) -> Score | None:
    """Return the `criterion` score of the (before, after) records that both have it; None if none do."""
    scored = [(old, new) for old, new in pairs if criterion in old and criterion in new]
    return Score(criterion, scored) if scored else None


def _was_only_misformatted(record: Record) -> bool:
    """Whether a wrong response already held the answer, or a number was asked for and it gave none."""
    answer = record["answer"]
    if re.search(rf"(?<![\w.]){re.escape(answer)}(?!\w|\.\d)", record["text"], re.IGNORECASE):
        return True
    return bool(re.search(r"\d", answer)) and not re.search(r"\d", record["text"])
