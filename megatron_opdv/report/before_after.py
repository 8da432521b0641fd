"""The page of a run's held-out rows before and after training, with the answers that changed.

A record is one held-out row's response at one validation. A score's criterion is the key of its verdict
there: "correct", or for a row with no answer "agrees". That means agreement with the starting model's
response (`reference`) on the "sharpest view": the row's crop, or else its image at a higher resolution.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from megatron_opdv.data.types import RowSource
from megatron_opdv.evaluation.before_after import BeforeAfter, Score
from megatron_opdv.evaluation.intervals import wilson
from megatron_opdv.report.cards import Card, Reply, Section, make_card, sample_evenly
from megatron_opdv.report.page import write_page
from megatron_opdv.scoring.text import normalize
from megatron_opdv.storage import Record

FILE = "before_after.html"

# By a score's criterion: the verdicts on a response that fails and on one that passes.
_VERDICTS = {"correct": ("wrong", "right"), "agrees": ("differs", "agrees")}
# By a score's criterion, and by whether a row passed before and after: the title that the row falls under.
_TITLES = {
    "correct": {
        (False, True): "Fixed",
        (True, False): "Broken",
        (False, False): "Changed, and still wrong",
    },
    "agrees": {
        (False, True): "Now agrees with the sharpest view",
        (True, False): "No longer agrees",
        (False, False): "Changed, and still differs",
    },
}


class _Group(NamedTuple):
    """The rows that fall under one title, each as its record before and its record after."""

    title: str
    criterion: str
    pairs: list[tuple[Record, Record]]


def write_before_after(scores: BeforeAfter, rows: RowSource, output: Path, notes: Sequence[str] = ()) -> None:
    """Write the page to the HTML file `output`.

    Args:
        scores: The run's held-out scores.
        rows: The set that those rows are in.
        notes: Sentences to show under the scores.
    """
    groups = [group for score in scores.scores for group in _changed_rows(score)]
    sections = []
    for group, shown in zip(groups, sample_evenly([group.pairs for group in groups]), strict=True):
        cards = [_card(rows, group.criterion, old, new) for old, new in shown]
        if group.pairs:
            sections.append(Section(group.title, len(group.pairs), cards))
    write_page(
        "before_after",
        output,
        scores=[(score, _estimates(score)) for score in scores.scores],
        has_agreement=scores.agreement is not None,
        notes=notes,
        sections=sections,
    )


def _changed_rows(score: Score) -> list[_Group]:
    """Group the rows whose response changed by their verdicts before and after, as `_TITLES` lists them.

    Rows that pass both times are in no group.
    """
    groups = []
    for verdicts, title in _TITLES[score.criterion].items():
        pairs = []
        for old, new in score.pairs:
            has_changed = normalize(old["text"]) != normalize(new["text"])
            if has_changed and (old[score.criterion], new[score.criterion]) == verdicts:
                pairs.append((old, new))
        groups.append(_Group(title, score.criterion, pairs))
    return groups


def _card(rows: RowSource, criterion: str, old: Record, new: Record) -> Card:
    """Return the card that shows one row: its images, any reference response, and those before and after."""
    row = rows[new["row"]]
    replies = []
    if "reference" in new:
        replies.append(Reply("Sharpest view", new["reference"], ""))
    for label, record in (("Before", old), ("After", new)):
        replies.append(Reply(label, record["text"], _VERDICTS[criterion][record[criterion]]))
    return make_card(row, row.answers, replies)


def _estimates(score: Score) -> list[Record]:
    """Return the share before and the share after, each with its 95% interval."""
    rows = len(score.pairs)
    estimates = []
    for share in (score.before, score.after):
        low, high = wilson(round(share * rows), rows)
        estimates.append({"value": share, "low": low, "high": high})
    return estimates
