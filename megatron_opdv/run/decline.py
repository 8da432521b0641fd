"""Whether a run's model is clearly worse than the one that it began with, by the answers in its folder.

The same rows are answered at the start and later, so the test is on the rows that changed: a sign test.

A "check" is one step's answers, either to the held-out rows or to the "probe": a few fixed training rows. A
"criterion" is a key of an answer's record that says whether its row passed; see `_MEANINGS`.
"""

import math
from pathlib import Path
from typing import NamedTuple

from megatron_opdv.checkpoint import folders
from megatron_opdv.errors import UserError
from megatron_opdv.storage import read_records

# The two kinds of check. Each is the name of a folder in the run, with a file for each checked step.
HELD_OUT = "validation"  # answers to the held-out rows
PROBE = "probe"  # answers to a few training rows

_SIGNIFICANT = 0.05
_SIGNIFICANT_TO_STOP = 0.01  # a run is checked many times, and each check could fail by chance
# By kind of check and criterion: what it means that rows pass.
_MEANINGS = {
    (HELD_OUT, "correct"): "held-out rows are right",
    (PROBE, "correct"): "training rows are right",
    (PROBE, "agrees"): "training rows get the answer that the starting model gives with the teacher's view",
    (PROBE, "sound"): "training rows get a whole answer that is not the same for many images",
}


class Change(NamedTuple):
    """How many rows passed one criterion in a run's first answers, and how that had changed at a later step.

    A run answers the same rows at step 0 and later: its held-out rows, and a few training rows (the probe).
    Each such round is a "check".
    """

    kind: str  # HELD_OUT or PROBE
    criterion: str  # the key of a check's record that says whether its row passed
    step: int  # of the later check
    rows: int  # that are in both checks
    before: int  # rows that passed at first
    lost: int  # rows that passed at first, and fail now
    gained: int  # rows that failed at first, and pass now

    @property
    def after(self) -> int:
        """The number of rows that pass at the later check."""
        return self.before - self.lost + self.gained

    @property
    def p_value(self) -> float:
        """The chance of at least so many losses, if a row that changed were as likely to be a gain."""
        changed = self.lost + self.gained
        outcomes_as_bad = sum(math.comb(changed, gains) for gains in range(self.gained + 1))
        return outcomes_as_bad / 2**changed

    def __str__(self) -> str:
        """Describe the change for the user: how many rows pass now, against how many at the start."""
        meaning = _MEANINGS[self.kind, self.criterion]
        return (
            f"at step {self.step}, {self.after} of {self.rows} {meaning}, against {self.before} at the start"
        )


def check_path(run: Path, kind: str, step: int) -> Path:
    """Return the file of a run's answers after `step`, whether or not it exists.

    `kind` is HELD_OUT for the held-out rows, or PROBE for the few training rows that are answered too.
    """
    return run / kind / f"step_{step:06d}.jsonl"


def checked_steps(run: Path, kind: str) -> list[int]:
    """Return the steps after which a run stored answers of this `kind` (HELD_OUT or PROBE), ascending."""
    steps = []
    for path in run.glob(f"{kind}/step_[0-9]*.jsonl"):
        digits = path.stem.removeprefix("step_")
        if digits.isdecimal():
            steps.append(int(digits))
    return sorted(steps)


def find_decline(run: Path, step: int, to_stop: bool = False) -> Change | None:
    """Return the evidence that the model of `step` is clearly worse than at the start, or None.

    A "check" is the run's stored answers at one step, to its held-out rows or to a few training rows (the
    probe). The evidence is the newest comparison in which clearly fewer rows pass.

    Args:
        run: The run folder.
        step: The last check of each kind up to this step is compared with the first.
        to_stop: Ask for the stronger evidence that ends a run.
    """
    changes = []
    for kind, criterion in _MEANINGS:
        if change := _latest_change(run, kind, criterion, step):
            changes.append(change)
    held_out = next((change for change in changes if change.kind == HELD_OUT), None)

    newest_first = sorted(changes, key=lambda change: change.step, reverse=True)
    for change in newest_first:
        if change.kind == HELD_OUT:
            declined = _held_out_declined(change, to_stop)
        else:
            declined = _probe_declined(change, held_out)
        if declined:
            return change
    return None


def find_lasting_decline(run: Path, step: int) -> Change | None:
    """Return the evidence to stop a run at `step`, or None.

    The model must be clearly worse than at the start in two evaluations in a row, because it may dip in its
    first steps and recover.
    """
    latest = find_decline(run, step, to_stop=True)
    if latest and find_decline(run, latest.step - 1, to_stop=True):
        return latest
    return None


def refuse_worse_model(load: Path) -> None:
    """Raise UserError if `load` is a run folder whose last checkpoint is clearly worse than its start.

    A checkpoint that the user names, as `RUN/iter_*`, always passes.
    """
    checkpoint = folders.require_latest(load)
    if checkpoint.path == load:
        return
    if decline := find_decline(load, checkpoint.step):
        raise UserError(
            f"the last checkpoint of {load} is clearly worse than the model that it began with: {decline}. "
            f"{advice(load, checkpoint.step)} To use this one all the same, name it: {checkpoint.path}"
        )


def advice(run: Path, step: int) -> str:
    """Return what to tell the user whose model has got worse by `step`, and name the last good checkpoint."""
    train_again = "Train again in a new --save with a lower --lr, and check the crops with `opdv diagnose`."
    checked = {*checked_steps(run, HELD_OUT), *checked_steps(run, PROBE)}
    for saved in reversed(folders.saved_steps(run)):
        if 0 < saved < step and saved in checked and not find_decline(run, saved):
            return f"{folders.path_of(run, saved)} was not yet worse. {train_again}"
    return train_again


def _held_out_declined(change: Change, to_stop: bool) -> bool:
    """Whether held-out accuracy has clearly fallen, by the sign test.

    `to_stop` asks for the lower p-value that ends a run. Otherwise a net loss of half of all rows counts too.
    """
    if to_stop:
        return change.p_value <= _SIGNIFICANT_TO_STOP
    # With very few rows no change could be significant, so the loss of half of them counts too.
    lost_half = 2 * (change.before - change.after) >= change.rows
    return change.p_value <= _SIGNIFICANT or lost_half


def _probe_declined(change: Change, held_out: Change | None) -> bool:
    """Whether the answers to the probe (a few training rows) have clearly got worse.

    The fall must be significant, and take a third of the rows that passed at first. It does not count if
    `held_out`, the change on the held-out rows, is a rise and is at least as recent.
    """
    if held_out and held_out.step >= change.step and held_out.after > held_out.before:
        return False  # true answers to unseen rows outweigh the probe
    lost_a_third = 3 * change.after <= 2 * change.before
    return change.p_value <= _SIGNIFICANT_TO_STOP and lost_a_third


def _latest_change(run: Path, kind: str, criterion: str, step: int) -> Change | None:
    """Compare the run's first stored answers of this `kind` with its last ones up to `step`.

    `criterion` is the key of each record that says whether its row passed. The result is None if there are no
    two such steps, or they share no row.
    """
    steps = [checked for checked in checked_steps(run, kind) if checked <= step]
    if len(steps) < 2:
        return None
    passed_first = _passed_by_row(check_path(run, kind, steps[0]), criterion)
    passed_last = _passed_by_row(check_path(run, kind, steps[-1]), criterion)
    rows = passed_first.keys() & passed_last.keys()
    if not rows:
        return None
    return Change(
        kind=kind,
        criterion=criterion,
        step=steps[-1],
        rows=len(rows),
        before=sum(passed_first[row] for row in rows),
        lost=sum(passed_first[row] and not passed_last[row] for row in rows),
        gained=sum(passed_last[row] and not passed_first[row] for row in rows),
    )


def _passed_by_row(path: Path, criterion: str) -> dict[int, bool]:
    """Return, by row, the boolean `criterion` of each record in a file of answers that has one."""
    passed = {}
    for record in read_records(path):
        if isinstance(record.get(criterion), bool):
            passed[record["row"]] = record[criterion]
    return passed
