"""Whether a run's model is clearly worse than the one that it began with, by the answers in its folder.

The same rows are answered at the start and later, so the test is on the rows that changed: a sign test.
"""

import math
from pathlib import Path
from typing import NamedTuple

from megatron_opdv.checkpoint import folders
from megatron_opdv.errors import UserError
from megatron_opdv.storage import Record, read_records

HELD_OUT = "validation"  # the folders of the two kinds of check
PROBE = "probe"

_SIGNIFICANT = 0.05
_SIGNIFICANT_TO_STOP = 0.01  # a run is checked many times, and each check could fail by chance
_MEANINGS = {
    (HELD_OUT, "correct"): "held-out rows are right",
    (PROBE, "correct"): "training rows are right",
    (PROBE, "agrees"): "training rows get the answer that the starting model gives with the teacher's view",
    (PROBE, "sound"): "training rows get a whole answer that is not the same for many images",
}


class Change(NamedTuple):
    """In how many rows something held at the start, and at a later step."""

    kind: str
    mark: str
    step: int
    rows: int
    before: int
    lost: int
    gained: int

    @property
    def after(self) -> int:
        return self.before - self.lost + self.gained

    @property
    def p_value(self) -> float:
        """The chance of so many losses, if a change were as likely to be a gain."""
        changed = self.lost + self.gained
        return sum(math.comb(changed, gains) for gains in range(self.gained + 1)) / 2**changed

    def __str__(self) -> str:
        return (
            f"at step {self.step}, {self.after} of {self.rows} {_MEANINGS[self.kind, self.mark]}, "
            f"against {self.before} at the start"
        )


def check_path(run: Path, kind: str, step: int) -> Path:
    return run / kind / f"step_{step:06d}.jsonl"


def checked_steps(run: Path, kind: str) -> list[int]:
    return sorted(
        int(path.stem[5:]) for path in run.glob(f"{kind}/step_[0-9]*.jsonl") if path.stem[5:].isdecimal()
    )


def find_decline(run: Path, step: int, to_stop: bool = False) -> Change | None:
    """The evidence that the model of `step` is clearly worse, from the last checks up to that step.

    Args:
        to_stop: Ask for the stronger evidence that ends a run.
    """
    changes = [change for key in _MEANINGS if (change := _latest_change(run, *key, step))]
    held_out = next((change for change in changes if change.kind == HELD_OUT), None)
    for change in sorted(changes, key=lambda change: -change.step):
        if change.kind == HELD_OUT:
            lost_half = 2 * (change.before - change.after) >= change.rows
            if change.p_value <= (_SIGNIFICANT_TO_STOP if to_stop else _SIGNIFICANT):
                return change
            if lost_half and not to_stop:  # so few rows that no change could be significant
                return change
        elif held_out and held_out.step >= change.step and held_out.after > held_out.before:
            continue  # true answers to unseen rows outweigh the probe
        elif change.p_value <= _SIGNIFICANT_TO_STOP and 3 * change.after <= 2 * change.before:
            return change
    return None


def find_lasting_decline(run: Path, step: int) -> Change | None:
    """The evidence to stop a run, at two checks in a row: a model may dip in its first steps and recover."""
    latest = find_decline(run, step, to_stop=True)
    if latest and find_decline(run, latest.step - 1, to_stop=True):
        return latest
    return None


def refuse_worse_model(load: Path) -> None:
    """Refuse a run folder whose last checkpoint is clearly worse. A checkpoint that is named passes."""
    checkpoint = folders.require_latest(load)
    if checkpoint.path == load or not (decline := find_decline(load, checkpoint.step)):
        return
    raise UserError(
        f"the last checkpoint of {load} is clearly worse than the model that it began with: {decline}. "
        f"{advice(load, checkpoint.step)} To use this one all the same, name it: {checkpoint.path}"
    )


def advice(run: Path, step: int) -> str:
    """What to do about a decline at `step`."""
    checked = {*checked_steps(run, HELD_OUT), *checked_steps(run, PROBE)}
    earlier = [saved for saved in folders.saved_steps(run) if 0 < saved < step and saved in checked]
    sound = [saved for saved in earlier if not find_decline(run, saved)]
    again = "Train again in a new --save with a lower --lr, and check the crops with `opdv diagnose`."
    return f"{folders.path_of(run, sound[-1])} was not yet worse. {again}" if sound else again


def _latest_change(run: Path, kind: str, mark: str, step: int) -> Change | None:
    steps = [checked for checked in checked_steps(run, kind) if checked <= step]
    if len(steps) < 2:
        return None
    first = _marks(read_records(check_path(run, kind, steps[0])), mark)
    last = _marks(read_records(check_path(run, kind, steps[-1])), mark)
    rows = first.keys() & last.keys()
    if not rows:
        return None
    return Change(
        kind,
        mark,
        steps[-1],
        rows=len(rows),
        before=sum(first[row] for row in rows),
        lost=sum(first[row] and not last[row] for row in rows),
        gained=sum(last[row] and not first[row] for row in rows),
    )


def _marks(records: list[Record], mark: str) -> dict[int, bool]:
    return {record["row"]: record[mark] for record in records if isinstance(record.get(mark), bool)}
