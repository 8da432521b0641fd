"""Reads a run folder, which may still be growing."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_opdv.errors import UserError
from megatron_opdv.run.decline import HELD_OUT, check_path
from megatron_opdv.run.warnings import number
from megatron_opdv.storage import RUN_FOLDER, Record, parse_object, read_lines, read_records


@dataclass(frozen=True)
class Run:
    name: str
    folder: Path
    settings: dict[str, Any]
    versions: dict[str, Any]
    metrics: list[dict[str, Any]]  # by rising step
    damaged_lines: int
    before_training: dict[str, Any]  # the figures of step 0, which metrics.jsonl does not have

    def series(self, key: str) -> list[tuple[int, float]]:
        lines = [self.before_training, *self.metrics]
        return [(line["step"], value) for line in lines if (value := number(line.get(key))) is not None]


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """Runs are named by the last parts of their paths, with as many parts as make the names differ."""
    paths = list(dict.fromkeys(Path(folder).resolve() for folder in folders))
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    return [_read_run(str(Path(*path.parts[-depth:])), path) for path in paths]


def read_config(folder: Path) -> dict[str, Any]:
    """A run's config.json, whose `settings` and `versions` are sure to be dictionaries."""
    path = folder / "config.json"
    if not path.is_file():
        inner = min((file.parent for file in folder.glob("*/metrics.jsonl")), default=None)
        example = f", such as {inner}" if inner else ""
        raise UserError(f"{folder} is not a run folder: it has no config.json. Give a run's --save{example}.")
    config = parse_object(path.read_bytes())
    if config is None:
        raise UserError(f"{path} is damaged: it holds no JSON object. Restore it from a copy of the run.")
    if "format_version" not in config:
        raise UserError(f"{folder} is not a run folder, but perhaps a model's. Give a run's --save.")
    RUN_FOLDER.check(config, path)
    return config | {key: {} for key in ("settings", "versions") if not isinstance(config.get(key), dict)}


def accuracy(validation: Sequence[Record]) -> float | None:
    """The share of a validation's rows that were answered rightly."""
    marks = [record["correct"] is True for record in validation if "correct" in record]
    return sum(marks) / len(marks) if marks else None


def validation_path(folder: Path, step: int) -> Path:
    return check_path(folder, HELD_OUT, step)


def first_and_last_validation(folder: Path) -> tuple[dict[int, Record], dict[int, Record]]:
    """The records of the first and of the last validation, by row, for the rows that are in both."""
    paths = sorted(folder.glob("validation/step_*.jsonl"))
    first, last = ({each["row"]: each for each in read_records(path)} for path in (paths[0], paths[-1]))
    rows = sorted(first.keys() & last.keys()) if len(paths) > 1 else []
    return {row: first[row] for row in rows}, {row: last[row] for row in rows}


def _read_run(name: str, folder: Path) -> Run:
    path = folder / "metrics.jsonl"
    try:
        config, lines = read_config(folder), list(read_lines(path)) if path.exists() else []
        before = {"step": 0, "eval/accuracy": accuracy(read_records(validation_path(folder, 0)))}
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from None
    metrics: list[Record] = []
    damaged = 0
    for _, _, line, ended in lines:
        if line is None or type(line.get("step")) is not int or not 0 <= line["step"] < 2**53:
            damaged += ended
            continue
        RUN_FOLDER.check(line, path)
        # A resumed run repeats the steps after its checkpoint; the newer lines replace the older.
        while metrics and metrics[-1]["step"] >= line["step"]:
            metrics.pop()
        metrics.append(line)
    return Run(name, folder, config["settings"], config["versions"], metrics, damaged, before)
