"""From verdicts to scores, comparisons and the printed table."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

from megatron_opdv.evaluation.intervals import average, ends, paired, score_interval
from megatron_opdv.evaluation.questions import Question, QuestionSet
from megatron_opdv.scoring import RULE_VERSION
from megatron_opdv.scoring.answers import exact_match
from megatron_opdv.scoring.edits import anls, character_errors
from megatron_opdv.storage import EVALUATION, Record

# What a set's score counts beside the right rows, with the words for it.
COUNTS = {
    "exact": "the bare answer",
    "judged": "right by the judge",
    "unread": "unread",
    "truncated": "truncated",
    "skipped": "skipped",
}


@dataclass(frozen=True)
class Graded:
    """One model on one set. A row with no record was skipped; like an unread one, it counts as wrong."""

    records: Mapping[int, Mapping[str, Any]]
    verdicts: Mapping[int, bool | None]
    judged: int = 0  # responses that the rule refused and the judge accepted

    def is_right(self, question: Question) -> bool:
        return self.verdicts.get(question.row) is True

    def response(self, question: Question) -> str:
        return self.records[question.row]["response"] if question.row in self.records else ""

    def marks(self, question: Question) -> dict[str, Any]:
        """What is stored beside an answered row's response."""
        verdict = {"correct": self.is_right(question), "unread": self.verdicts[question.row] is None}
        return verdict | self.nearness([question]) | {"scoring_rule": RULE_VERSION}

    def nearness(self, questions: Iterable[Question]) -> dict[str, float | None]:
        """ANLS and the character error rate of the open questions; None where there are none."""
        pairs = [(self.response(q), q.answers) for q in questions if not q.options]
        if not pairs:
            return {"anls": None, "cer": None}
        edits, lengths = zip(*(character_errors(*pair) for pair in pairs), strict=True)
        return {"anls": fmean(anls(*pair) for pair in pairs), "cer": sum(edits) / sum(lengths)}

    def scores(self, questions: Iterable[Question]) -> list[float]:
        """One for each question: the mean over its option orders."""
        by_id = defaultdict(list)
        for question in questions:
            by_id[question.id].append(float(self.is_right(question)))
        return [fmean(orders) for orders in by_id.values()]

    def unread(self, questions: Iterable[Question]) -> list[Mapping[str, Any]]:
        return [self.records[q.row] for q in questions if self.verdicts.get(q.row, False) is None]


@dataclass(frozen=True)
class Comparison:
    sets: Sequence[QuestionSet]
    graded: Mapping[str, Sequence[Graded]]  # by model, one for each set
    summary: Record  # what results.json holds
    unread: Mapping[str, list[Record]]  # what each model's unread.json holds


def summarise(sets: Sequence[QuestionSet], models: Mapping[str, Sequence[Graded]]) -> dict[str, Any]:
    """What results.json holds. Each model after the first is compared with the first."""
    titles = {questions.name: questions.title for questions in sets}
    summary = EVALUATION.stamp({"scoring_rule": RULE_VERSION, "titles": titles, "models": {}})
    first, baseline = next(iter(models.items()))
    for label, graded in models.items():
        scores = {s.name: _score_set(s, one) for s, one in zip(sets, graded, strict=True)}
        summary["models"][label] = {"scores": scores, "average": _average(sets, scores, "accuracy")}
        if label != first:
            changes = {
                s.name: _change(s.questions, before, after)
                | {"categories": {c: _change(part, before, after) for c, part in _by_category(s).items()}}
                for s, before, after in zip(sets, baseline, graded, strict=True)
            }
            summary["models"][label]["paired"] = {
                "against": first,
                "scores": changes,
                "average": _average(sets, changes, "difference"),
            }
    return summary


def _by_category(questions: QuestionSet) -> dict[str, list[Question]]:
    parts = defaultdict(list)
    for question in questions.questions:
        for category in filter(None, question.categories):
            parts[category].append(question)
    return dict(sorted(parts.items()))


def _change(questions: Sequence[Question], before: Graded, after: Graded) -> dict[str, Any]:
    return asdict(paired(before.scores(questions), after.scores(questions)))


def _accuracy(questions: Sequence[Question], graded: Graded) -> dict[str, Any]:
    scores = graded.scores(questions)
    low, high = score_interval(scores, len(questions))
    return {"accuracy": fmean(scores), "low": low, "high": high, "rows": len(questions)}


def _score_set(questions: QuestionSet, graded: Graded) -> dict[str, Any]:
    asked = questions.questions
    answered = [(q, graded.records[q.row]) for q in asked if q.row in graded.records]
    return _accuracy(asked, graded) | {
        "right": sum(map(graded.is_right, asked)),
        "exact": sum(any(exact_match(record["response"], a) for a in q.answers) for q, record in answered),
        **graded.nearness(asked),
        "judged": graded.judged,
        "unread": len(graded.unread(asked)),
        "truncated": sum(record["truncated"] for _, record in answered),
        "skipped": len(asked) - len(answered) + questions.bad_rows,
        "categories": {c: _accuracy(part, graded) for c, part in _by_category(questions).items()},
    }


def _average(
    sets: Sequence[QuestionSet], scores: Mapping[str, Mapping[str, Any]], key: str
) -> dict[str, float]:
    suites = defaultdict(list)
    for questions in sets:
        score = scores[questions.name]
        suites[questions.suite].append((score[key], score["low"], score["high"]))
    return dict(zip((key, "low", "high"), average(list(suites.values())), strict=True))


def format_results(summary: Mapping[str, Any]) -> str:
    """Markdown tables: the categories, then the scores."""
    titles, models = summary["titles"], summary["models"]
    first = next(iter(models.values()))["scores"]
    by_category = [
        [f"{titles[name]}: {category}", str(part["rows"])]
        + [
            f"{100 * model['scores'][name]['categories'][category]['accuracy']:.2f}"
            for model in models.values()
        ]
        for name, score in first.items()
        for category, part in score["categories"].items()
    ]
    table = [
        ["accuracy, %", *titles.values(), "Average"],
        ["rows", *(str(s["rows"]) for s in first.values()), ""],
    ]
    for label, model in models.items():
        table += _with_intervals(label, model, "accuracy", "")
        for key, text in {"anls": "ANLS", "cer": "character error rate"}.items():
            values = [score[key] for score in model["scores"].values()]
            if any(value is not None for value in values):
                table.append([f"  {text}", *("–" if v is None else f"{100 * v:.2f}" for v in values), ""])
        for key, text in COUNTS.items():
            if key == "unread" or any(score[key] for score in model["scores"].values()):
                table.append([f"  {text}", *(str(score[key]) for score in model["scores"].values()), ""])
        if change := model.get("paired"):
            table += _with_intervals(f"  minus {change['against']}", change, "difference", "+")
            table.append(
                ["  gained / lost", *(f"{c['gained']} / {c['lost']}" for c in change["scores"].values()), ""]
            )
            table.append(["  p", *(f"{c['p_value']:.2g}" for c in change["scores"].values()), ""])
    tables = [[["category", "rows", *models], *by_category]] if by_category else []
    tables.append(table if len(titles) > 1 else [row[:-1] for row in table])
    return "\n\n".join(map(markdown, tables))


def _with_intervals(label: str, part: Mapping[str, Any], key: str, sign: str) -> list[list[str]]:
    cells = [*part["scores"].values(), part["average"]]
    return [
        [label, *(f"{100 * cell[key]:{sign}.2f}" for cell in cells)],
        [
            "  95% interval",
            *(", ".join(ends(100 * cell["low"], 100 * cell["high"], f"{sign}.1f") or "–") for cell in cells),
        ],
    ]


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """A table that lines up in a terminal too. The first row is its head."""

    def width(text: str) -> int:
        return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text)

    rows = [
        ["".join(c if c.isprintable() else "?" for c in cell).replace("|", "\\|") for cell in row]
        for row in rows
    ]
    widths = [max(3, *map(width, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (size - 1) + ":" for size in widths[1:])]
    lines = []
    for row in (rows[0], rule, *rows[1:]):
        pads = [" " * (size - width(cell)) for cell, size in zip(row, widths, strict=True)]
        lines.append("| " + " | ".join([row[0] + pads[0], *map(str.__add__, pads[1:], row[1:])]) + " |")
    return "\n".join(lines)
