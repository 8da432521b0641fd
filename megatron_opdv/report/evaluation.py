"""The page of `opdv eval`: before and after, by category, and the rows that were fixed and broken."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from megatron_opdv.evaluation.intervals import SIGNIFICANT, show
from megatron_opdv.evaluation.questions import Question
from megatron_opdv.evaluation.results import COUNTS, Comparison, Graded
from megatron_opdv.report.cards import Card, Reply, make_card, spread
from megatron_opdv.report.page import write_page
from megatron_opdv.storage import Record

MAX_CATEGORIES = 40  # of a set, the largest
_VERDICTS = {True: "right", False: "wrong", None: "unread"}


def write_evaluation(comparison: Comparison, output: Path) -> None:
    models = comparison.summary["models"]
    # Two models are before and after; more, or one, go by their names.
    labels = dict(zip(models, ("Before", "After") if len(models) == 2 else models, strict=True))
    sections = _sections(comparison, labels)
    sets = []
    for place, questions in enumerate(comparison.sets):
        categories = next(iter(models.values()))["scores"][questions.name]["categories"]
        largest = sorted(categories, key=lambda category: -categories[category]["rows"])[:MAX_CATEGORIES]
        sets.append((questions, sorted(largest), sections[place]))
    write_page(
        "evaluation",
        output,
        models=models,
        labels=labels,
        sets=sets,
        counts=COUNTS,
        show=show,
        change=_change,
    )


def _change(paired: Record) -> str:
    if paired["p_value"] >= SIGNIFICANT:
        return "no clear change"
    return "better" if paired["gained"] > paired["lost"] else "worse"


def _sections(comparison: Comparison, labels: dict[str, str]) -> dict[int, list[tuple[str, int, list[Card]]]]:
    """For each set: a title, how many rows fall under it, and those that are shown."""
    first, *others = comparison.graded
    groups: list[tuple[int, str, list[str], list[Question]]] = []  # set, title, models, rows
    for place, questions in enumerate(comparison.sets):
        asked, before = questions.questions, comparison.graded[first][place]
        if not others:
            groups.append((place, "Wrong", [first], [q for q in asked if not before.is_right(q)]))
        for name in others:
            after, by = comparison.graded[name][place], f" by {name}" if len(others) > 1 else ""
            changed = [q for q in asked if before.is_right(q) != after.is_right(q)]
            groups.append((place, f"Broken{by}", [first, name], [q for q in changed if before.is_right(q)]))
            groups.append((place, f"Fixed{by}", [first, name], [q for q in changed if after.is_right(q)]))
    sections: dict[int, list[tuple[str, int, list[Card]]]] = defaultdict(list)
    for (place, title, names, rows), shown in zip(groups, spread([g[-1] for g in groups]), strict=True):
        graded = [(labels[name], comparison.graded[name][place]) for name in names]
        cards = [
            make_card(row, question.answers, _replies(question, graded))
            for question, row in zip(shown, comparison.sets[place].read(shown), strict=True)
        ]
        sections[place] += [(title, len(rows), cards)] if rows else []
    return sections


def _replies(question: Question, graded: Sequence[tuple[str, Graded]]) -> list[Reply]:
    return [
        Reply(label, one.response(question), _VERDICTS[one.verdicts[question.row]])
        if question.row in one.records
        else Reply(label, "", "skipped")
        for label, one in graded
    ]
