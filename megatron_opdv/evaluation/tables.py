"""The Markdown tables that `opdv eval` and `opdv diagnose` print.

`summary` is what results.json holds. A "set" is a benchmark or a data file, and its "parts" are its
categories or the fields of its JSON answers. A response is "unread" if no single answer can be told from it.
"""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from megatron_opdv.evaluation.intervals import format_ends
from megatron_opdv.evaluation.results import COUNTS

type Table = list[list[str]]  # rows of cells; the first row is the head

_EDIT_METRICS = {"anls": "ANLS", "cer": "character error rate"}


def format_results(summary: Mapping[str, Any]) -> str:
    """Format what results.json holds as Markdown tables: any categories and fields, then the scores."""
    tables = [
        _part_table(summary, "categories", "category"),
        _part_table(summary, "fields", "field"),
        _score_table(summary),
    ]
    return "\n\n".join(markdown(table) for table in tables if len(table) > 1)


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """Format rows of cells as a Markdown table that lines up in a terminal too.

    The first row is the head. The first column is aligned left, and the others right.
    """
    head, *body = [list(map(_escape, row)) for row in rows]
    widths = [max(3, *map(_display_width, column)) for column in zip(head, *body, strict=True)]
    rule = ["-" * widths[0]]
    for width in widths[1:]:
        rule.append(":".rjust(width, "-"))

    lines = []
    for row in (head, rule, *body):
        cells = []
        for column, (cell, width) in enumerate(zip(row, widths, strict=True)):
            padding = " " * (width - _display_width(cell))
            cells.append(cell + padding if column == 0 else padding + cell)
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _escape(cell: str) -> str:
    """Replace what would break a table: unprintable characters, and the bar."""
    printable = "".join(char if char.isprintable() else "?" for char in cell)
    return printable.replace("|", "\\|")


def _display_width(text: str) -> int:
    """Return the terminal columns that `text` takes. Wide East Asian characters take two."""
    return sum(2 if unicodedata.east_asian_width(char) in ("W", "F") else 1 for char in text)


def _first_model_scores(summary: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the first model's scores by set. Every model has the same sets, parts and rows."""
    first_model = next(iter(summary["models"].values()))
    return first_model["scores"]


def _part_table(summary: Mapping[str, Any], parts: str, heading: str) -> Table:
    """Return a row for each part of each set, with a column of accuracy for each model.

    Args:
        parts: "categories" or "fields".
        heading: Of the first column.
    """
    models = summary["models"]
    table = [[heading, "rows", *models]]
    for set_name, score in _first_model_scores(summary).items():
        title = summary["titles"][set_name]
        for part, part_score in score[parts].items():
            row = [f"{title}: {part}", str(part_score["rows"])]
            for model in models.values():
                accuracy = model["scores"][set_name][parts][part]["accuracy"]
                row.append(_percent(accuracy))
            table.append(row)
    return table


def _score_table(summary: Mapping[str, Any]) -> Table:
    """Return a few rows for each model, with a column for each set and, if there are several, the average."""
    titles = summary["titles"]
    table = [
        ["accuracy, %", *titles.values(), "Average"],
        _row("rows", (score["rows"] for score in _first_model_scores(summary).values())),
    ]
    for name, model in summary["models"].items():
        table += _model_rows(name, model)
        if "paired" in model:
            table += _comparison_rows(model["paired"])
    if len(titles) == 1:  # a single set needs no column for the average
        return [row[:-1] for row in table]
    return table


def _model_rows(name: str, model: Mapping[str, Any]) -> Table:
    """Return the table's rows for one model: its accuracy, edit metrics and counts, by question set.

    A metric that no set has is left out. So is a count that is 0 everywhere, except that of unread responses.
    """
    scores = model["scores"].values()
    rows = _rows_with_intervals(name, model, "accuracy", sign="")
    for key, label in _EDIT_METRICS.items():
        values = [score[key] for score in scores]
        if any(value is not None for value in values):
            rows.append(_row(f"  {label}", map(_percent, values)))
    for key, label in COUNTS.items():
        counts = [score[key] for score in scores]
        if key == "unread" or any(counts):
            rows.append(_row(f"  {label}", counts))
    return rows


def _comparison_rows(paired: Mapping[str, Any]) -> Table:
    """Return the rows that compare one model with the first."""
    changes = paired["scores"].values()
    rows = _rows_with_intervals(f"  minus {paired['against']}", paired, "difference", sign="+")
    rows.append(_row("  gained / lost", (f"{change['gained']} / {change['lost']}" for change in changes)))
    rows.append(_row("  p", (f"{change['p_value']:.2g}" for change in changes)))
    return rows


def _rows_with_intervals(label: str, result: Mapping[str, Any], key: str, sign: str) -> Table:
    """Return a row of the figure `key` of each set and of the average, and a row of their intervals."""
    values = [label]
    intervals = ["  95% interval"]
    for estimate in [*result["scores"].values(), result["average"]]:
        values.append(_percent(estimate[key], sign))
        ends = format_ends(100 * estimate["low"], 100 * estimate["high"], f"{sign}.1f")
        intervals.append(", ".join(ends) if ends else "–")
    return [values, intervals]


def _row(label: str, cells: Iterable[object]) -> list[str]:
    """Return a row with a cell for each set, and an empty one for the average."""
    return [label, *map(str, cells), ""]


def _percent(share: float | None, sign: str = "") -> str:
    return "–" if share is None else f"{100 * share:{sign}.2f}"
