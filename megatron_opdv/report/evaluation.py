"""The page of `opdv eval`: before and after, by category and field; rows broken, fixed and still wrong.

A set is a benchmark or a data file, and a field is a key of its answers that are JSON objects. A row is
"broken" if the first model has it right and a later one wrong, and "fixed" the other way round. A card shows
one row with its images and responses.
"""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from megatron_opdv.evaluation.intervals import SIGNIFICANT, show
from megatron_opdv.evaluation.questions import Question
from megatron_opdv.evaluation.results import COUNTS, Comparison, Graded
from megatron_opdv.report.cards import Card, Reply, Section, make_card, sample_evenly
from megatron_opdv.report.page import write_page
from megatron_opdv.storage import Record

MAX_PARTS = 40  # of a set's categories, and of its fields: the largest
_VERDICTS = {True: "right", False: "wrong", None: "unread"}


@dataclass(frozen=True)
class _Group:
    """The questions of one set that fall under one title."""

    set_index: int
    title: str
    models: list[str]  # the names of those whose responses are shown
    questions: list[Question]


def write_evaluation(comparison: Comparison, output: Path) -> None:
    """Write the page of an evaluation of one or more models to the HTML file `output`."""
    models = comparison.summary["models"]
    # Two models are before and after; more, or one, go by their names.
    titles = ["Before", "After"] if len(models) == 2 else list(models)
    labels = dict(zip(models, titles, strict=True))

    sections = _sections(comparison, labels)
    first_model = next(iter(models.values()))
    sets = []
    for set_index, question_set in enumerate(comparison.sets):
        scores = first_model["scores"][question_set.name]
        parts = {kind: _largest_parts(scores[kind]) for kind in ("fields", "categories")}
        sets.append((question_set, parts, sections[set_index]))
    write_page(
        "evaluation",
        output,
        models=models,
        labels=labels,
        sets=sets,
        counts=COUNTS,
        show=show,
        describe_change=_describe_change,
    )


def _largest_parts(scores: Record) -> list[str]:
    """Return the names of the categories or fields with the most rows, in the order of `scores`."""
    by_size = sorted(scores, key=lambda part: -scores[part]["rows"])
    largest = set(by_size[:MAX_PARTS])
    return [part for part in scores if part in largest]


def _describe_change(paired: Record) -> str:
    """Put a paired comparison of two models into words: better, worse, or no clear change."""
    if paired["p_value"] >= SIGNIFICANT:
        return "no clear change"
    return "better" if paired["gained"] > paired["lost"] else "worse"


def _sections(comparison: Comparison, labels: dict[str, str]) -> dict[int, list[Section]]:
    """Return, by question set's index, its sections such as "Fixed", each with a few example rows.

    The page's limit on example rows is shared among all sections. `labels` has each model's title.
    """
    groups = []
    for set_index in range(len(comparison.sets)):
        groups += _groups_of_set(comparison, set_index)

    sections: dict[int, list[Section]] = defaultdict(list)
    shown_groups = sample_evenly([group.questions for group in groups])
    for group, shown in zip(groups, shown_groups, strict=True):
        if group.questions:
            cards = _cards(comparison, group, shown, labels)
            sections[group.set_index].append(Section(group.title, len(group.questions), cards))
    return sections


def _groups_of_set(comparison: Comparison, set_index: int) -> list[_Group]:
    """Find what each later model broke, fixed and left wrong, or what a lone model got wrong."""
    first, *later_models = comparison.graded
    questions = comparison.sets[set_index].questions
    before = comparison.graded[first][set_index]
    right_before = [question for question in questions if before.is_right(question)]
    wrong_before = [question for question in questions if not before.is_right(question)]
    if not later_models:
        return [_Group(set_index, "Wrong", [first], wrong_before)]

    groups = []
    for name in later_models:
        after = comparison.graded[name][set_index]
        broken = [question for question in right_before if not after.is_right(question)]
        fixed = [question for question in wrong_before if after.is_right(question)]
        still_wrong = [question for question in wrong_before if not after.is_right(question)]
        by_whom = f" by {name}" if len(later_models) > 1 else ""
        with_whom = f" with {name}" if len(later_models) > 1 else ""
        groups.append(_Group(set_index, f"Broken{by_whom}", [first, name], broken))
        groups.append(_Group(set_index, f"Fixed{by_whom}", [first, name], fixed))
        groups.append(_Group(set_index, f"Still wrong{with_whom}", [first, name], still_wrong))
    return groups


def _cards(
    comparison: Comparison, group: _Group, shown: list[Question], labels: dict[str, str]
) -> list[Card]:
    """Read the rows of a group's questions in `shown`, and give each a card with the models' responses."""
    rows = comparison.sets[group.set_index].read(shown)
    cards = []
    for question, row in zip(shown, rows, strict=True):
        replies = []
        for name in group.models:
            graded = comparison.graded[name][group.set_index]
            replies.append(_reply(labels[name], graded, question))
        cards.append(make_card(row, question.answers, replies))
    return cards


def _reply(label: str, graded: Graded, question: Question) -> Reply:
    """Return one model's response to a question under the title `label`, with its verdict.

    For a wrong JSON answer, it also names the fields that are wrong.
    """
    if question.row not in graded.records:
        return Reply(label, "", "skipped")
    verdict = _VERDICTS[graded.verdicts[question.row]]
    wrong_fields = [name for name, is_right in graded.field_verdicts(question).items() if not is_right]
    if wrong_fields and not graded.is_right(question):  # a judge may have accepted it
        return Reply(label, graded.response(question), verdict, wrong_fields)
    return Reply(label, graded.response(question), verdict)
