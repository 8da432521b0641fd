"""Turns verdicts on responses into scores, and compares models.

A verdict is True, False or None ("unread": no single answer could be told). It comes from "the rule"
(`scoring.answers.grade`) or from "the judge" (an optional LLM). The journal is the file of a model's
responses to one question set. An open question has no options. A benchmark may ask one question in several
rows, with its options in different orders.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any, NamedTuple

from megatron_opdv.evaluation.intervals import average, paired, score_interval
from megatron_opdv.evaluation.questions import Question, QuestionSet
from megatron_opdv.scoring import RULE_VERSION
from megatron_opdv.scoring.answers import exact_match
from megatron_opdv.scoring.edits import anls, character_errors
from megatron_opdv.scoring.structured import grade_fields
from megatron_opdv.storage import EVALUATION, Record

# What a set's score counts beside the right rows, with the label of each in tables.
COUNTS = {
    "exact": "the bare answer",
    "judged": "right by the judge",
    "unread": "unread",
    "truncated": "truncated",
    "skipped": "skipped",
}


@dataclass(frozen=True)
class Graded:
    """One model's responses to one question set, with the verdicts on them.

    A row with no record was skipped. Like an unread one, it counts as wrong.
    """

    records: Mapping[int, Mapping[str, Any]]  # the journal's lines, by row
    verdicts: Mapping[int, bool | None]  # by row; None is "unread": no single answer could be read
    judged: int = 0  # responses that the rule refused and the judge accepted

    def is_right(self, question: Question) -> bool:
        """Return whether the question was answered, and rightly."""
        return self.verdicts.get(question.row) is True

    def response(self, question: Question) -> str:
        """Return the response's text, or an empty one if the row was skipped."""
        if question.row not in self.records:
            return ""
        return self.records[question.row]["response"]

    def field_verdicts(self, question: Question) -> dict[str, bool]:
        """Return whether each field of a JSON object answer is right, by the rule alone. Others have none."""
        return grade_fields(self.response(question), question.answers)

    def verdict_fields(self, question: Question) -> Record:
        """Return the fields that the journal stores beside an answered question's response."""
        stored = {
            "correct": self.is_right(question),
            "unread": self.verdicts[question.row] is None,
            **self.edit_metrics([question]),
            "scoring_rule": RULE_VERSION,
        }
        by_field = self.field_verdicts(question)
        return stored | {"fields": by_field} if by_field else stored

    def edit_metrics(self, questions: Iterable[Question]) -> dict[str, float | None]:
        """Return the `anls` and `cer` (character error rate) of the open questions; None without any."""
        similarities = []
        total_edits = 0
        total_length = 0
        for question in questions:
            if question.options:
                continue
            response = self.response(question)
            similarities.append(anls(response, question.answers))
            edits, length = character_errors(response, question.answers)
            total_edits += edits
            total_length += length
        if not similarities:
            return {"anls": None, "cer": None}
        return {"anls": fmean(similarities), "cer": total_edits / total_length}

    def scores(self, questions: Iterable[Question]) -> list[float]:
        """Return each distinct question's score: the share of its option orders that are right."""
        outcomes_by_id = defaultdict(list)
        for question in questions:
            outcomes_by_id[question.id].append(float(self.is_right(question)))
        return [fmean(outcomes) for outcomes in outcomes_by_id.values()]

    def unread(self, questions: Iterable[Question]) -> list[Mapping[str, Any]]:
        """Return the records of those of `questions` from whose response no single answer could be read."""
        records = []
        for question in questions:
            if question.row in self.verdicts and self.verdicts[question.row] is None:
                records.append(self.records[question.row])
        return records


@dataclass(frozen=True)
class Comparison:
    """All that `opdv eval` found."""

    sets: Sequence[QuestionSet]
    graded: Mapping[str, Sequence[Graded]]  # by model, one for each set
    summary: Record  # what results.json holds
    unread: Mapping[str, list[Record]]  # what each model's unread.json holds


class _Field(NamedTuple):
    """One field of a set's answers that are JSON objects."""

    questions: list[Question]  # whose answers have it
    graded: Graded  # one model's responses, with the verdicts on this field alone


def summarise(sets: Sequence[QuestionSet], models: Mapping[str, Sequence[Graded]]) -> Record:
    """Return what results.json holds. Each model after the first is compared with the first.

    Args:
        sets: The question sets.
        models: For each model's name, its graded responses to each of the sets.
    """
    baseline = next(iter(models))
    results = {}
    for name, graded_sets in models.items():
        scores = {}
        for question_set, graded in zip(sets, graded_sets, strict=True):
            scores[question_set.name] = _score_set(question_set, graded)
        result: Record = {"scores": scores, "average": _average(sets, scores, "accuracy")}
        if name != baseline:
            changes = {}
            for question_set, before, after in zip(sets, models[baseline], graded_sets, strict=True):
                changes[question_set.name] = _compare_set(question_set, before, after)
            result["paired"] = {
                "against": baseline,
                "scores": changes,
                "average": _average(sets, changes, "difference"),
            }
        results[name] = result
    titles = {question_set.name: question_set.title for question_set in sets}
    return EVALUATION.stamp({"scoring_rule": RULE_VERSION, "titles": titles, "models": results})


def _score_set(question_set: QuestionSet, graded: Graded) -> Record:
    """Return one model's accuracy on a set and by category and field, its edit metrics and the COUNTS."""
    questions = question_set.questions
    answered = [question for question in questions if question.row in graded.records]
    by_category = _by_category(question_set)
    by_field = _by_field(question_set, graded)
    return {
        **_accuracy(questions, graded),
        "right": sum(graded.is_right(question) for question in questions),
        "exact": sum(_is_bare_answer(graded.response(question), question) for question in answered),
        **graded.edit_metrics(questions),
        "judged": graded.judged,
        "unread": len(graded.unread(questions)),
        "truncated": sum(graded.records[question.row]["truncated"] for question in answered),
        "skipped": len(questions) - len(answered) + question_set.bad_rows,
        "categories": {category: _accuracy(members, graded) for category, members in by_category.items()},
        "fields": {name: _accuracy(field.questions, field.graded) for name, field in by_field.items()},
    }


def _is_bare_answer(response: str, question: Question) -> bool:
    """Whether a response is one of the question's accepted answers, with no other words around it."""
    return any(exact_match(response, answer) for answer in question.answers)


def _accuracy(questions: Sequence[Question], graded: Graded) -> Record:
    """Return the accuracy on `questions`, with its interval and the number of rows."""
    scores = graded.scores(questions)
    low, high = score_interval(scores, len(questions))
    return {"accuracy": fmean(scores), "low": low, "high": high, "rows": len(questions)}


def _compare_set(question_set: QuestionSet, before: Graded, after: Graded) -> Record:
    """Return the paired comparison of two models on a whole set, and on each category and each field."""
    categories = {}
    for category, members in _by_category(question_set).items():
        categories[category] = _compare(members, before, after)
    fields = {}
    fields_after = _by_field(question_set, after)
    for name, field in _by_field(question_set, before).items():
        fields[name] = _compare(field.questions, field.graded, fields_after[name].graded)
    return {**_compare(question_set.questions, before, after), "categories": categories, "fields": fields}


def _compare(questions: Sequence[Question], before: Graded, after: Graded) -> Record:
    """Return the paired test of two models' scores on `questions`: the difference, interval and p-value."""
    return asdict(paired(before.scores(questions), after.scores(questions)))


def _by_field(question_set: QuestionSet, graded: Graded) -> dict[str, _Field]:
    """Return, for each field of the set's JSON answers, the questions that have it and its own verdicts."""
    questions = defaultdict(list)
    verdicts: dict[str, dict[int, bool]] = defaultdict(dict)
    for question in question_set.questions:
        for name, is_right in graded.field_verdicts(question).items():
            questions[name].append(question)
            verdicts[name][question.row] = is_right
    return {name: _Field(questions[name], Graded(graded.records, verdicts[name])) for name in questions}


def _by_category(question_set: QuestionSet) -> dict[str, list[Question]]:
    """Return each category's questions, sorted by category. A question may be in several."""
    by_category = defaultdict(list)
    for question in question_set.questions:
        for category in question.categories:
            if category:
                by_category[category].append(question)
    return dict(sorted(by_category.items()))


def _average(sets: Sequence[QuestionSet], scores: Mapping[str, Record], key: str) -> dict[str, float]:
    """Return the mean over the sets of the figure `key` in their `scores`, with its interval."""
    suites = defaultdict(list)
    for question_set in sets:
        score = scores[question_set.name]
        suites[question_set.suite].append((score[key], score["low"], score["high"]))
    mean, low, high = average(list(suites.values()))
    return {key: mean, "low": low, "high": high}
