"""Reads a run folder, which may still be growing."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_opdv.errors import UserError
from megatron_opdv.formats import check_version
from megatron_opdv.report.warnings import number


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
    """Each run is named by as much of its path's end as tells it from the others."""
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
    config = parse_object(_read(path))
    if config is None:
        raise UserError(f"{path} is damaged: it holds no JSON object. Restore it from a copy of the run.")
    if "format_version" not in config:
        raise UserError(f"{folder} is not a run folder, but perhaps a model's. Give a run's --save.")
    check_version(config, path)
    return config | {key: {} for key in ("settings", "versions") if not isinstance(config.get(key), dict)}


def parse_object(text: bytes) -> dict[str, Any] | None:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return content if isinstance(content, dict) else None


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None


def _read_run(name: str, folder: Path) -> Run:
    config = read_config(folder)
    path = folder / "metrics.jsonl"
    metrics: list[dict[str, Any]] = []
    damaged = 0
    for text in _read(path).splitlines(keepends=True) if path.exists() else []:
        line = parse_object(text)
        if line is None or type(line.get("step")) is not int or not 0 <= line["step"] < 2**53:
            damaged += bool(text.strip()) and text.endswith(b"\n")  # an unended line is still being written
            continue
        check_version(line, path)
        # After a resume, what was logged beyond the checkpoint is void.
        while metrics and metrics[-1]["step"] >= line["step"]:
            metrics.pop()
        metrics.append(line)
    return Run(
        name, folder, config["settings"], config["versions"], metrics, damaged, _before_training(folder)
    )


def _before_training(folder: Path) -> dict[str, Any]:
    path = folder / "validation/step_000000.jsonl"
    records = [parse_object(text) or {} for text in _read(path).splitlines()] if path.is_file() else []
    marks = [record["correct"] is True for record in records if "correct" in record]
    return {"step": 0, "eval/accuracy": sum(marks) / len(marks) if marks else None}
