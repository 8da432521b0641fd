"""Writes pages, and fills a run's. Each is one file with no script, and its policy forbids requests."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from megatron_opdv.errors import UserError
from megatron_opdv.report.cards import shorten
from megatron_opdv.report.charts import figure, line_chart, percent
from megatron_opdv.report.samples import LEVELS, read_samples
from megatron_opdv.run.reader import Run, read_runs
from megatron_opdv.run.warnings import WINDOW, find_warnings, got_worse, learnt_nothing

# key: title, what it is, how a value is shown
CURVES: dict[str, tuple[str, str, Callable[[float], str]]] = {
    "eval/accuracy": ("Held-out accuracy", "on the validation rows", percent),
    "accuracy": ("Training accuracy", "of the step's own responses", percent),
    "loss": ("Loss", "mean of the step", figure),
    "trust_fraction": ("Trust fraction", "tokens that carry weight", percent),
    "entropy": ("Entropy", "of the student, in nats", figure),
    "response_length": ("Response length", "in tokens", figure),
}
MORE_CURVES: dict[str, tuple[str, str, Callable[[float], str]]] = {
    "margin_mean": ("Mean margin", "Positive minus Negative Teacher, in nats", figure),
    "grad_norm": ("Gradient norm", "before clipping", figure),
    "lr": ("Learning rate", "of the step", figure),
    "rollout_logprob_gap": ("Sampler gap", "against the trainer, in nats a token", figure),
    "truncated_fraction": ("Truncated responses", "cut at the length limit", percent),
    "time/step": ("Step time", "in seconds", figure),
    "tokens_per_second": ("Tokens a second", "fed to the student and the teachers", figure),
    "mfu": ("MFU", "useful arithmetic, of the GPUs' peak", percent),
    "memory_peak_mb": ("Peak memory", "in MB", figure),
}
PHASES = {
    "data": "Data",
    "vision": "Vision encoder",
    "rollout": "Rollouts",
    "teacher": "Teachers",
    "student": "Student",
    "optimizer": "Optimizer",
    "weight_sync": "Weight push",
}


def write_report(runs: Sequence[Path], output: Path) -> None:
    """Write the report of one run folder, or of several laid over each other."""
    if not runs:
        raise UserError("name at least one run folder")
    found = read_runs(runs)
    write_page(
        "report",
        output,
        runs=found,
        headlines=[_headlines(run) for run in found],
        warnings=[(run, *warning) for run in found for warning in _warnings(run)],
        charts=_charts(found, CURVES),
        more_charts=_charts(found, MORE_CURVES),
        phases=_phases(found),
        samples=[(run, steps) for run in found if (steps := read_samples(run))],
        levels=LEVELS,
        settings=_settings(found),
    )


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": figure, "percent": percent, "shorten": shorten}
    return environment


def write_page(template: str, output: Path, /, **values: Any) -> None:
    page = _templates().get_template(f"{template}.html").render(**values)
    partial = Path(output).parent / f".report-{os.getpid()}.partial"
    try:
        partial.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(page, encoding="utf-8", errors="replace")
        partial.replace(output)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise UserError(f"cannot write {output}: {error.strerror}. Choose another --output.") from None


def _headlines(run: Run) -> list[tuple[str, str, str]]:
    """Label, value and small print. Training figures are means over the first and the last few steps."""
    lines = []
    for key in ("eval/accuracy", "accuracy", "loss", "trust_fraction"):
        title, _, show = CURVES[key]
        if series := run.series(key):
            count = 1 if key == "eval/accuracy" else max(1, min(WINDOW, len(series) // 2))
            ends = [series[:count], series[-count:]] if len(series) > 1 else [series]
            value = " → ".join(show(fmean(value for _, value in end)) for end in ends)
            spans = [f"{end[0][0]}–{end[-1][0]}" if count > 1 else str(end[0][0]) for end in ends]
            lines.append((title, value, f"step{'s' * (count > 1)} {' → '.join(spans)}"))
    if seconds := [value for _, value in run.series("time/step")]:
        lines.append(
            ("A step takes", f"{figure(fmean(seconds))} s", f"{figure(sum(seconds) / 60)} min in all")
        )
    return lines


def _warnings(run: Run) -> list[tuple[str, str]]:
    """Each kind once, with the steps at which it showed, and its latest message."""
    first: dict[str, int] = {}
    latest: dict[str, tuple[int, str]] = {}
    for end, line in enumerate(run.metrics, 1):
        seen = run.metrics[: min(WINDOW, end)] + run.metrics[max(WINDOW, end - WINDOW) : end]
        for kind, message in find_warnings(seen).items():
            first.setdefault(kind, line["step"])
            latest[kind] = line["step"], message
    found = [
        (f"Step {step}" if step == first[kind] else f"From step {first[kind]}, last at step {step}", message)
        for kind, (step, message) in latest.items()
    ]
    for verdict in learnt_nothing(run.metrics), got_worse(run.series("eval/accuracy"), run.folder):
        found += [("The whole run", verdict)] if verdict else []
    if run.damaged_lines:
        found.append(("metrics.jsonl", f"Damaged lines were left out: {run.damaged_lines}."))
    return found


def _charts(runs: list[Run], curves: Mapping[str, tuple[str, str, Callable[[float], str]]]) -> list[Any]:
    return [
        (title, note, line_chart(series, show))
        for key, (title, note, show) in curves.items()
        if any(series := [run.series(key) for run in runs])
    ]


def _phases(runs: list[Run]) -> dict[str, list[tuple[int, float, float]]]:
    """For each phase and run: mean seconds, and their share of the step."""
    table: dict[str, list[tuple[int, float, float]]] = {title: [] for title in [*PHASES.values(), "Other"]}
    for index, run in enumerate(runs):
        steps = [value for _, value in run.series("time/step")]
        if sum(steps) <= 0:
            continue
        parts = {title: sum(value for _, value in run.series(f"time/{key}")) for key, title in PHASES.items()}
        parts["Other"] = sum(steps) - sum(parts.values())
        for title, seconds in parts.items():
            if seconds > 1e-6:
                table[title].append((index, seconds / len(steps), seconds / sum(steps)))
    return {title: bars for title, bars in table.items() if bars}


def _settings(runs: list[Run]) -> list[tuple[str, list[str]]]:
    tables = [
        {f"--{name.replace('_', '-')}": value for name, value in sorted(run.settings.items())} | run.versions
        for run in runs
    ]
    return [
        (
            name,
            [
                v if isinstance(v := table.get(name), str) else json.dumps(v, ensure_ascii=False)
                for table in tables
            ],
        )
        for name in dict.fromkeys(name for table in tables for name in table)
    ]
