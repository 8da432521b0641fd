"""Keeps all the held-out scores of a run folder comparable: of one set of rows, and by one scoring rule."""

import logging
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import NamedTuple

from megatron_opdv.data.collection.row_set import RowSet
from megatron_opdv.data.types import Row
from megatron_opdv.migrations.run_folder import validations_match
from megatron_opdv.run.reader import accuracy
from megatron_opdv.scoring import RULE_VERSION
from megatron_opdv.scoring.answers import solves
from megatron_opdv.storage import RUN_FOLDER, Record, read_records, write_records

log = logging.getLogger(__name__)

BASIS = "validation/basis.json"  # the rows and the rule of the scores beside it
_BAD_ROWS = "bad_held_out_rows.jsonl"


class ScoredRows(NamedTuple):
    rows: RowSet
    indices: list[int]
    fingerprint: str  # of their questions, answers and images
    modified: float  # when --valid-data-path last changed; 0 with --split, whose rows cannot change


def scores_are_current(run: Path, scored: ScoredRows) -> bool:
    """Whether the folder's validations are of these rows, and marked by today's rule."""
    return _read_basis(run) == _basis(scored)


def refresh_scores(run: Path, scored: ScoredRows) -> None:
    """Mark the stored responses to these rows by today's rule, or move those to other rows aside."""
    if scores_are_current(run, scored):
        return
    paths = sorted(run.glob("validation/step_*.jsonl"))
    if paths and _are_of_these_rows(run, paths, scored):
        rows = {index: scored.rows[index] for index in scored.indices}
        _replace_in_metrics(run, {int(path.stem[5:]): _mark_again(path, rows) for path in paths})
    elif paths:
        _replace_in_metrics(run, {})
        aside = next(
            path for number in count(1) if not (path := run / f"validation/earlier_{number}").exists()
        )
        aside.mkdir()
        for path in [*paths, run / _BAD_ROWS]:
            if path.exists():
                path.rename(aside / path.name)
        log.warning("the held-out rows have changed. Their earlier scores are now in %s.", aside)
    RUN_FOLDER.write(run / BASIS, _basis(scored))


def _basis(scored: ScoredRows) -> Record:
    return RUN_FOLDER.stamp({"rows": scored.fingerprint, "rule": RULE_VERSION})


def _read_basis(run: Path) -> Record:
    return RUN_FOLDER.read(run / BASIS) if (run / BASIS).exists() else {}


def _are_of_these_rows(run: Path, paths: list[Path], scored: ScoredRows) -> bool:
    if basis := _read_basis(run):
        return basis.get("rows") == scored.fingerprint
    answers = [(index, scored.rows[index].answer) for index in scored.indices]
    return validations_match(paths, answers, scored.modified)


def _mark_again(path: Path, rows: Mapping[int, Row]) -> Record:
    records = read_records(path)
    for record in records:
        record["correct"] = solves(record["text"], rows[record["row"]])
    write_records(path, records)
    return {"eval/accuracy": accuracy(records), "eval/rows": len(records)}


def _replace_in_metrics(run: Path, scores: Mapping[int, Record]) -> None:
    lines = []
    for line in read_records(run / "metrics.jsonl"):
        others = {name: value for name, value in line.items() if not name.startswith("eval/")}
        lines.append(others | scores.get(line["step"], {}))
    write_records(run / "metrics.jsonl", lines)


def add_to_metrics(run: Path, step: int, scores: Record) -> None:
    """Give the line of a step that was taken earlier its held-out scores."""
    lines = read_records(run / "metrics.jsonl")
    write_records(run / "metrics.jsonl", (line | scores if line["step"] == step else line for line in lines))
