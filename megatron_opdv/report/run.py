"""The report of one or more training runs: headline figures, warnings, curves, samples and settings."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from megatron_opdv.errors import UserError
from megatron_opdv.report.charts import Chart, Formatter, Series, format_number, format_percent, line_chart
from megatron_opdv.report.page import write_page
from megatron_opdv.report.samples import MARGIN_LEVELS, read_samples
from megatron_opdv.run.reader import HELD_OUT_FIELD_ACCURACY, Run, read_runs
from megatron_opdv.run.warnings import WINDOW, find_warnings, got_worse, learnt_nothing


class Metric(NamedTuple):
    """How the page presents a key of metrics.jsonl."""

    title: str
    note: str  # the small print beside the title
    format_value: Formatter = format_number


class Headline(NamedTuple):
    """A figure at the top of the page."""

    label: str
    value: str
    note: str


class PhaseBar(NamedTuple):
    """The time that one run spends in one phase of a step."""

    run: int  # the run's index
    seconds: float  # the mean of a step
    share: float  # of the step, from 0 to 1


class FieldChange(NamedTuple):
    """One field's held-out accuracy, from 0 to 1, at the first and the last validation that scored it."""

    name: str
    first_step: int
    first: float
    last_step: int
    last: float


CURVES = {
    "eval/accuracy": Metric("Held-out accuracy", "on the validation rows", format_percent),
    "eval/agreement": Metric("Held-out agreement", "with the starting model's sharpest view", format_percent),
    "accuracy": Metric("Training accuracy", "of the step's own responses", format_percent),
    "loss": Metric("Loss", "mean of the step"),
    "trust_fraction": Metric("Trust fraction", "tokens that carry weight", format_percent),
    "entropy": Metric("Entropy", "of the student, in nats"),
    "response_length": Metric("Response length", "in tokens"),
}
# These are folded away when the page opens.
MORE_CURVES = {
    "margin_mean": Metric("Mean margin", "Positive minus Negative Teacher, in nats"),
    "grad_norm": Metric("Gradient norm", "before clipping"),
    "lr": Metric("Learning rate", "of the step"),
    "rollout_logprob_gap": Metric("Sampler gap", "against the trainer, in nats a token"),
    "truncated_fraction": Metric("Truncated responses", "cut at the length limit", format_percent),
    "time/step": Metric("Step time", "in seconds"),
    "tokens_per_second": Metric("Tokens a second", "fed to the student and the teachers"),
    "mfu": Metric("MFU", "useful arithmetic, of the GPUs' peak", format_percent),
    "memory_peak_mb": Metric("Peak memory", "in MB"),
}
# The title of each `time/...` metric.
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
    """Write the report of one run, or of several laid over each other.

    Args:
        runs: Run folders. They may still be growing.
        output: The HTML file to write.
    """
    if not runs:
        raise UserError("name at least one run folder")
    loaded_runs = read_runs(runs)
    warnings = []
    samples = []
    for run in loaded_runs:
        warnings += [(run, when, message) for when, message in _warnings(run)]
        steps = read_samples(run)
        if steps:
            samples.append((run, steps))
    write_page(
        "report",
        output,
        runs=loaded_runs,
        headlines=[_headlines(run) for run in loaded_runs],
        warnings=warnings,
        fields=[_field_changes(run) for run in loaded_runs],
        charts=_charts(loaded_runs, CURVES),
        more_charts=_charts(loaded_runs, MORE_CURVES),
        phases=_phase_bars(loaded_runs),
        samples=samples,
        levels=MARGIN_LEVELS,
        settings=_settings_table(loaded_runs),
    )


def _values(run: Run, key: str) -> list[float]:
    """Return the logged values of the metric `key` in the order of their steps, without the steps."""
    return [value for _, value in run.series(key)]


def _headlines(run: Run) -> list[Headline]:
    """Summarise a run. Training figures are means over the first and the last few steps."""
    headlines = []
    for key in ("eval/accuracy", "eval/agreement", "accuracy", "loss", "trust_fraction"):
        series = run.series(key)
        if not series:
            continue
        # A held-out score is shown as it is. For the others, the two windows must not overlap.
        window = 1 if key.startswith("eval/") else max(1, min(WINDOW, len(series) // 2))
        headlines.append(_start_and_end(CURVES[key], series, window))

    seconds = _values(run, "time/step")
    if seconds:
        mean = format_number(fmean(seconds))
        minutes = format_number(sum(seconds) / 60)
        headlines.append(Headline("A step takes", f"{mean} s", f"{minutes} min in all"))
    return headlines


def _start_and_end(metric: Metric, series: Series, window: int) -> Headline:
    """Compare a metric's mean over its first `window` steps with that over its last."""
    parts = [series[:window]]
    if len(series) > 1:
        parts.append(series[-window:])
    means = []
    step_ranges = []
    for part in parts:
        steps, values = zip(*part, strict=True)
        means.append(metric.format_value(fmean(values)))
        step_ranges.append(f"{steps[0]}–{steps[-1]}" if window > 1 else str(steps[0]))
    noun = "steps" if window > 1 else "step"
    return Headline(metric.title, " → ".join(means), f"{noun} {' → '.join(step_ranges)}")


def _field_changes(run: Run) -> list[FieldChange]:
    """Return the first and the last held-out accuracy of each field of the rows' JSON answers."""
    keys: dict[str, Any] = {}
    for metrics in [run.before_training, *run.metrics]:
        keys.update(metrics)
    changes = []
    for key in keys:
        series = run.series(key) if key.startswith(HELD_OUT_FIELD_ACCURACY) else None
        if series:
            changes.append(FieldChange(key.removeprefix(HELD_OUT_FIELD_ACCURACY), *series[0], *series[-1]))
    return changes


def _warnings(run: Run) -> list[tuple[str, str]]:
    """Return each of a run's warnings as a pair: where it applies, such as "Step 7", and its message."""
    warnings = _step_warnings(run)
    for message in (learnt_nothing(run.metrics), got_worse(run.series("eval/accuracy"), run.folder)):
        if message:
            warnings.append(("The whole run", message))
    if run.damaged_lines:
        warnings.append(("metrics.jsonl", f"Damaged lines were left out: {run.damaged_lines}."))
    return warnings


def _step_warnings(run: Run) -> list[tuple[str, str]]:
    """Replay the trainer's checks after each step. Return each kind once: its steps and its last message."""
    first_steps: dict[str, int] = {}
    latest: dict[str, tuple[int, str]] = {}
    for end, line in enumerate(run.metrics, 1):
        # The checks read only the first and the last few steps, and copying all would take quadratic time.
        opening = run.metrics[: min(WINDOW, end)]
        recent = run.metrics[max(WINDOW, end - WINDOW) : end]
        for kind, message in find_warnings(opening + recent).items():
            first_steps.setdefault(kind, line["step"])
            latest[kind] = line["step"], message

    warnings = []
    for kind, (last, message) in latest.items():
        first = first_steps[kind]
        when = f"Step {last}" if first == last else f"From step {first}, last at step {last}"
        warnings.append((when, message))
    return warnings


def _charts(runs: list[Run], metrics: Mapping[str, Metric]) -> list[tuple[str, str, Chart]]:
    """Return the title, the note and the chart of each metric that any of the runs has logged."""
    charts = []
    for key, metric in metrics.items():
        series = [run.series(key) for run in runs]
        if any(series):
            charts.append((metric.title, metric.note, line_chart(series, metric.format_value)))
    return charts


def _phase_bars(runs: list[Run]) -> dict[str, list[PhaseBar]]:
    """Return, by the title of each phase of a step, a bar for each run that spends time in it.

    "Other" is the part of the step's time that no phase accounts for.
    """
    bars: dict[str, list[PhaseBar]] = {title: [] for title in [*PHASES.values(), "Other"]}
    for index, run in enumerate(runs):
        step_times = _values(run, "time/step")
        total = sum(step_times)
        if total <= 0:
            continue
        phase_totals = {title: sum(_values(run, f"time/{key}")) for key, title in PHASES.items()}
        phase_totals["Other"] = total - sum(phase_totals.values())
        for title, seconds in phase_totals.items():
            if seconds > 1e-6:
                bars[title].append(PhaseBar(index, seconds / len(step_times), seconds / total))
    return {title: phase for title, phase in bars.items() if phase}


def _settings_table(runs: list[Run]) -> list[tuple[str, list[str]]]:
    """Return each flag and each package's name, with its value or version in every run."""
    columns = []
    for run in runs:
        flags = {f"--{name.replace('_', '-')}": value for name, value in sorted(run.settings.items())}
        columns.append(flags | run.versions)

    table = []
    for name in dict.fromkeys(name for column in columns for name in column):
        table.append((name, [_as_text(column.get(name)) for column in columns]))
    return table


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
