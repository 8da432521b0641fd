"""Keeps all the held-out scores of a run folder comparable: of one set of rows, and by one scoring rule.

A validation is a file of the held-out rows' responses and verdicts at one step. The "rule" is the code that
decides whether a response is right, and has a version. The "basis" is a hash of the rows and that version.
"""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from megatron_opdv.data.collection.row_set import RowSet
from megatron_opdv.data.types import Row
from megatron_opdv.migrations.run_folder import validations_match
from megatron_opdv.run.reader import validation_metrics
from megatron_opdv.scoring import RULE_VERSION
from megatron_opdv.scoring.answers import same_answer, verdicts_of
from megatron_opdv.storage import RUN_FOLDER, Record, read_records, write_records

log = logging.getLogger(__name__)

BASIS = "validation/basis.json"  # the rows and the rule of the scores beside it
BAD_HELD_OUT_ROWS = "bad_held_out_rows.jsonl"


class ScoredRows(NamedTuple):
    """The held-out rows that a run scores."""

    rows: RowSet  # the set that they are in
    indices: list[int]  # in `rows`, ascending
    fingerprint: str  # of their questions, answers and images
    modified: float  # when --valid-data-path last changed; 0 with --split, whose rows cannot change


def scores_are_current(run: Path, scored: ScoredRows) -> bool:
    """Return whether the run's stored validations are of these rows, and scored by today's rule."""
    return _read_basis(run) == _basis_of(scored)


def refresh_scores(run: Path, scored: ScoredRows) -> None:
    """Make the run's stored validations, and their scores in metrics.jsonl, comparable with new ones.

    Responses to these same rows are scored again by today's rule. Responses to other rows are moved aside.
    """
    if scores_are_current(run, scored):
        return
    paths = sorted(run.glob("validation/step_*.jsonl"))
    if paths and _are_of_these_rows(run, paths, scored):
        _score_all_again(run, paths, scored)
    elif paths:
        _move_aside(run, paths)
    RUN_FOLDER.write(run / BASIS, _basis_of(scored))


def add_to_metrics(run: Path, step: int, scores: Record) -> None:
    """Add held-out scores to the line of metrics.jsonl of a step that was taken earlier."""
    path = run / "metrics.jsonl"
    lines = read_records(path)
    for line in lines:
        if line["step"] == step:
            line.update(scores)
    write_records(path, lines)


def _basis_of(scored: ScoredRows) -> Record:
    """Return what scores depend on, for basis.json: a hash of the rows, and the rule's version."""
    return RUN_FOLDER.stamp({"rows": scored.fingerprint, "rule": RULE_VERSION})


def _read_basis(run: Path) -> Record:
    """Return the rows' hash and the rule's version behind a run's stored scores; empty if it has none."""
    path = run / BASIS
    return RUN_FOLDER.read(path) if path.exists() else {}


def _are_of_these_rows(run: Path, paths: list[Path], scored: ScoredRows) -> bool:
    """Return whether the validation files `paths` answer the rows that are scored now."""
    if basis := _read_basis(run):
        return basis.get("rows") == scored.fingerprint
    # An earlier release stored no basis, so compare the rows' indices, answers and file times.
    answers = [(index, scored.rows[index].answer) for index in scored.indices]
    return validations_match(paths, answers, scored.modified)


def _score_all_again(run: Path, paths: list[Path], scored: ScoredRows) -> None:
    """Score the responses in the validation files `paths` by today's rule, and update metrics.jsonl."""
    rows = {index: scored.rows[index] for index in scored.indices}
    scores_by_step = {}
    for path in paths:
        step = int(path.stem.removeprefix("step_"))
        scores_by_step[step] = _score_again(path, rows)
    _replace_in_metrics(run, scores_by_step)


def _score_again(path: Path, rows: Mapping[int, Row]) -> Record:
    """Rewrite the verdicts in one validation file by today's rule, and return its metrics."""
    records = read_records(path)
    for record in records:
        row = rows[record["row"]]
        # The row has no answer, and is scored against the starting model's stored response.
        if "reference" in record:
            record["agrees"] = same_answer(record["text"], record["reference"], row.problem)
        else:
            record.update(verdicts_of(record["text"], row))
    write_records(path, records)
    return validation_metrics(records)


def _move_aside(run: Path, paths: list[Path]) -> None:
    """Move validation files into a new `validation/earlier_N`, and take their scores out of the metrics."""
    _replace_in_metrics(run, {})
    number = 1
    while (run / f"validation/earlier_{number}").exists():
        number += 1
    folder = run / f"validation/earlier_{number}"
    folder.mkdir()
    for path in [*paths, run / BAD_HELD_OUT_ROWS]:
        if path.exists():
            path.rename(folder / path.name)
    log.warning("the held-out rows have changed. Their earlier scores are now in %s.", folder)


def _replace_in_metrics(run: Path, scores_by_step: Mapping[int, Record]) -> None:
    """Remove every `eval/` metric from metrics.jsonl, and add `scores_by_step` to the steps' lines."""
    path = run / "metrics.jsonl"
    lines = []
    for line in read_records(path):
        others = {name: value for name, value in line.items() if not name.startswith("eval/")}
        lines.append(others | scores_by_step.get(line["step"], {}))
    write_records(path, lines)
