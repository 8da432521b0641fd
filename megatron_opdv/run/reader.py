"""Reads a run folder, which may still be growing.

A validation is the list of records of the held-out rows' responses at one step. A record has `correct` if its
row has an answer. Otherwise it has `agrees`: whether the response agrees with the starting model's on the
row's "sharpest view", which is its crop, or else its image at a higher resolution.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from megatron_opdv.errors import UserError
from megatron_opdv.run.decline import HELD_OUT, check_path
from megatron_opdv.run.warnings import finite_number
from megatron_opdv.storage import RUN_FOLDER, Record, parse_object, read_lines, read_records

FIELD_ACCURACY = "field_accuracy/"  # before a field's name, in the key of its metric
HELD_OUT_FIELD_ACCURACY = f"eval/{FIELD_ACCURACY}"
MAX_FIELDS = 40  # that get a metric; where the keys are themselves data, there may be thousands
_STEP_LIMIT = 2**53  # a float holds every integer below this


@dataclass(frozen=True)
class Run:
    """What a run folder says of its run."""

    name: str  # the end of its path
    folder: Path
    settings: Record  # the flags of its latest start
    versions: Record  # of this package and of the main libraries, by name
    metrics: list[Record]  # one for each step, ascending
    damaged_lines: int  # of metrics.jsonl
    before_training: Record  # the figures of step 0, which metrics.jsonl does not have

    def series(self, key: str) -> list[tuple[int, float]]:
        """Return (step, value) for each step, from 0, at which the metric `key` is a finite number."""
        points = []
        for metrics in [self.before_training, *self.metrics]:
            value = finite_number(metrics.get(key))
            if value is not None:
                points.append((metrics["step"], value))
        return points


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """Read each run folder once. Runs are named by as many last parts of their paths as make them differ.

    Raises:
        UserError: If a folder is not a run's, or cannot be read.
    """
    paths = list(dict.fromkeys(Path(folder).resolve() for folder in folders))
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    runs = []
    for path in paths:
        name = str(Path(*path.parts[-depth:]))
        runs.append(_read_run(name, path))
    return runs


def read_config(folder: Path) -> Record:
    """Return the config.json of a folder that the user named as a run.

    Its `settings` and `versions` are sure to be dictionaries.

    Raises:
        UserError: If the folder is not a run's, or the file is damaged or of a later release.
    """
    path = folder / "config.json"
    if not path.is_file():
        runs_inside = [file.parent for file in folder.glob("*/metrics.jsonl")]
        example = f", such as {min(runs_inside)}" if runs_inside else ""
        raise UserError(f"{folder} is not a run folder: it has no config.json. Give a run's --save{example}.")
    config = parse_object(path.read_bytes())
    if config is None:
        raise UserError(f"{path} is damaged: it holds no JSON object. Restore it from a copy of the run.")
    if "format_version" not in config:
        raise UserError(f"{folder} is not a run folder, but perhaps a model's. Give a run's --save.")
    RUN_FOLDER.check(config, path)
    for key in ("settings", "versions"):
        if not isinstance(config.get(key), dict):
            config[key] = {}
    return config


def accuracy(validation: Sequence[Record]) -> float | None:
    """Return the share of a validation's rows with answers that are correct, or None if it has none."""
    return _share(validation, "correct")


def agreement(validation: Sequence[Record]) -> float | None:
    """Return the share of a validation's rows without answers that have `agrees` true, or None if none."""
    return _share(validation, "agrees")


def field_accuracies(records: Sequence[Record], prefix: str = "") -> dict[str, float]:
    """Return each of the commonest fields' share of right values, among the records that have the field.

    Args:
        records: Scored responses. Those to a row whose answer is a JSON object have `fields`.
        prefix: Goes before each field's name in the result.
    """
    scored: Counter[str] = Counter()
    right: Counter[str] = Counter()
    for record in records:
        fields = record.get("fields")
        if not isinstance(fields, dict):
            continue
        for name, is_right in fields.items():
            scored[name] += 1
            right[name] += is_right is True
    return {prefix + name: right[name] / count for name, count in scored.most_common(MAX_FIELDS)}


def validation_metrics(validation: Sequence[Record]) -> Record:
    """Return the `eval/` metrics of a validation's records."""
    by_field = field_accuracies(validation, HELD_OUT_FIELD_ACCURACY)
    metrics = {"eval/accuracy": accuracy(validation), "eval/rows": len(validation), **by_field}
    if agreement(validation) is not None:
        metrics["eval/agreement"] = agreement(validation)
    return metrics


def validation_path(folder: Path, step: int) -> Path:
    """Return the file of a run's answers to its held-out rows after `step`, whether or not it exists."""
    return check_path(folder, HELD_OUT, step)


def first_and_last_validation(folder: Path) -> tuple[dict[int, Record], dict[int, Record]]:
    """Return the records of a run's first and last validation, by row, for the rows that are in both.

    The run must have a validation. If it has only one, both results are empty.
    """
    paths = sorted(folder.glob(f"{HELD_OUT}/step_*.jsonl"))
    if len(paths) == 1:
        return {}, {}
    first = {record["row"]: record for record in read_records(paths[0])}
    last = {record["row"]: record for record in read_records(paths[-1])}
    rows = sorted(first.keys() & last.keys())
    return {row: first[row] for row in rows}, {row: last[row] for row in rows}


def _share(validation: Sequence[Record], criterion: str) -> float | None:
    """Return the share of true values of the key `criterion`, among the records that have it, or None."""
    verdicts = [record[criterion] is True for record in validation if criterion in record]
    if not verdicts:
        return None
    return sum(verdicts) / len(verdicts)


def _read_run(name: str, folder: Path) -> Run:
    """Read the config, the metrics and the step-0 scores of one run folder, for a report."""
    try:
        config = read_config(folder)
        metrics, damaged_lines = _read_metrics(folder / "metrics.jsonl")
        first_validation = read_records(validation_path(folder, step=0))
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from None
    return Run(
        name=name,
        folder=folder,
        settings=config["settings"],
        versions=config["versions"],
        metrics=metrics,
        damaged_lines=damaged_lines,
        before_training={"step": 0, **validation_metrics(first_validation)},
    )


def _read_metrics(path: Path) -> tuple[list[Record], int]:
    """Return the records of a metrics.jsonl by ascending step, and the number of its damaged lines."""
    if not path.exists():
        return [], 0
    metrics: list[Record] = []
    damaged_lines = 0
    for line in read_lines(path):
        record = line.record or {}
        step = record.get("step")
        if type(step) is not int or not 0 <= step < _STEP_LIMIT:
            if line.ended:  # else the run may still be writing it
                damaged_lines += 1
            continue
        RUN_FOLDER.check(record, path)
        # A resumed run repeats the steps after its checkpoint; the newer lines replace the older.
        while metrics and metrics[-1]["step"] >= step:
            metrics.pop()
        metrics.append(record)
    return metrics, damaged_lines
