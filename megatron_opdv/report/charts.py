"""The geometry of a line chart, in percent of its plot area, so that the page needs no script."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

MAX_POINTS = 160  # a longer curve is drawn as the mean and range of neighbouring steps

type Series = Sequence[tuple[int, float]]  # step and value
type Point = tuple[float, float]  # percent from the left and from the top
type Formatter = Callable[[float], str]


@dataclass(frozen=True)
class Curve:
    """One run's line."""

    run: int  # the run's index
    points: list[Point]
    band: list[Point]  # a polygon around the values behind each point; empty where every step is drawn
    last: str  # the last value


@dataclass(frozen=True)
class Tooltip:
    """A vertical strip of the plot, which shows its values while the pointer is over it."""

    left: float
    width: float
    x: float  # of its points
    steps: str  # such as "steps 11–20"
    values: list[tuple[int, str]]  # each run's index and value


@dataclass(frozen=True)
class Chart:
    """One metric by step, for one or more runs."""

    curves: list[Curve]
    x_ticks: list[tuple[float, str]]  # position and label
    y_ticks: list[tuple[float, str]]
    tooltips: list[Tooltip]


@dataclass(frozen=True)
class _Axes:
    """Maps steps and values to positions in the plot."""

    first_step: int
    last_step: int
    y_ticks: list[float]  # ascending; the first and the last bound the plot
    bucket_size: int  # steps that are drawn as one point

    def x(self, step: float) -> float:
        """Return a step's distance from the left, in percent."""
        return round(100 * (step - self.first_step) / (self.last_step - self.first_step), 2)

    def y(self, value: float) -> float:
        """Return a value's distance from the top, in percent."""
        bottom = self.y_ticks[0]
        top = self.y_ticks[-1]
        return round(100 * (top - value) / (top - bottom), 2)

    def x_ticks(self) -> list[float]:
        """Return the round, whole steps that get a label."""
        # Over fewer than four steps, the ticks would fall between whole steps.
        candidates = round_ticks(self.first_step, max(self.last_step, self.first_step + 4))
        return [step for step in candidates if step % 1 == 0 and self.first_step <= step <= self.last_step]

    def steps_of(self, bucket: int) -> tuple[int, int]:
        """Return the first and the last step of a bucket: a range of steps that is drawn as one point."""
        first = max(self.first_step, (bucket - 1) * self.bucket_size + 1)
        last = min(self.last_step, bucket * self.bucket_size)
        return first, last


def format_number(value: float) -> str:
    """Write a number with three significant digits, or in full if it is from a thousand to ten million."""
    if 1000 <= abs(value) < 1e7:
        return f"{value:,.0f}"
    return f"{value:.3g}"


def format_percent(fraction: float) -> str:
    """Write 0.1234 as "12.3%"."""
    return f"{format_number(round(100 * fraction, 1))}%"


def round_ticks(low: float, high: float) -> list[float]:
    """Return three to seven evenly spaced round numbers that enclose the range."""
    if high - low < 1e-30:  # a range of no width
        high = low + 1
    extent = high - low
    power_of_ten = 10.0 ** math.floor(math.log10(extent / 5))
    spacings = [multiple * power_of_ten for multiple in (1, 2, 5, 10)]
    # The smallest round spacing that covers the range in five intervals. 5.001 and 1e-9 absorb rounding.
    spacing = next(spacing for spacing in spacings if spacing * 5.001 >= extent)
    first = math.floor(low / spacing + 1e-9)
    last = math.ceil(high / spacing - 1e-9)
    return [index * spacing for index in range(first, last + 1)]


def line_chart(runs: Sequence[Series], format_value: Formatter) -> Chart:
    """Lay out a chart of one metric. The y axis always holds zero.

    Args:
        runs: Each run's values by step. A run with none gets no curve, and at least one must have some.
        format_value: Writes a value for a label.
    """
    axes = _fit_axes(runs)
    curves = []
    readings: dict[int, list[tuple[int, str]]] = defaultdict(list)
    for run, series in enumerate(runs):
        if not series:
            continue
        buckets = _into_buckets(series, axes.bucket_size)
        points, band = _points_and_band(list(buckets.values()), axes)
        _, last_value = series[-1]
        curves.append(Curve(run, points, band, format_value(last_value)))
        for bucket, members in buckets.items():
            mean = fmean(value for _, value in members)
            readings[bucket].append((run, format_value(mean)))

    return Chart(
        curves=curves,
        x_ticks=[(axes.x(step), f"{step:,.0f}") for step in axes.x_ticks()],
        y_ticks=[(axes.y(value), format_value(value)) for value in axes.y_ticks],
        tooltips=_tooltips(readings, axes),
    )


def _fit_axes(runs: Sequence[Series]) -> _Axes:
    """Choose axes that hold every run's (step, value) pairs, and how many steps are drawn as one point."""
    steps = [step for series in runs for step, _ in series]
    values = [value for series in runs for _, value in series]
    last_step = max(1, *steps)
    # The x axis starts at zero, unless that would leave over half of the plot empty.
    starts_late = min(steps) > max(steps) / 2 and max(steps) >= 5
    first_step = min(steps) - 1 if starts_late else 0

    bucket_size = 1
    if max(map(len, runs)) > MAX_POINTS:
        bucket_size = math.ceil((last_step - first_step) / MAX_POINTS)
    y_ticks = round_ticks(min(0, *values), max(0, *values))
    return _Axes(first_step, last_step, y_ticks, bucket_size)


def _into_buckets(series: Series, bucket_size: int) -> dict[int, list[tuple[int, float]]]:
    """Group neighbouring steps. Bucket 1 holds the steps from 1 to `bucket_size`, and bucket 0 step 0."""
    buckets = defaultdict(list)
    for step, value in series:
        buckets[math.ceil(step / bucket_size)].append((step, value))
    return buckets


def _points_and_band(buckets: Sequence[Series], axes: _Axes) -> tuple[list[Point], list[Point]]:
    """Return each bucket's mean as a point, and the polygon around the lowest and the highest values."""
    points = []
    lows = []
    highs = []
    for members in buckets:
        x = axes.x(fmean(step for step, _ in members))
        values = [value for _, value in members]
        points.append((x, axes.y(fmean(values))))
        lows.append((x, axes.y(min(values))))
        highs.append((x, axes.y(max(values))))
    band = [] if lows == highs else lows + highs[::-1]
    return points, band


def _tooltips(readings: dict[int, list[tuple[int, str]]], axes: _Axes) -> list[Tooltip]:
    """Return a hover strip for each drawn point. The strips meet halfway between neighbouring points.

    `readings` has, for each bucket of steps, the index and the formatted value of each run.
    """
    buckets = sorted(readings)
    centres = [axes.x(sum(axes.steps_of(bucket)) / 2) for bucket in buckets]
    midpoints = [(left + right) / 2 for left, right in pairwise(centres)]
    edges = [0.0, *midpoints, 100.0]

    tooltips = []
    for bucket, centre, (left, right) in zip(buckets, centres, pairwise(edges), strict=True):
        first, last = axes.steps_of(bucket)
        label = f"step {last}" if first >= last else f"steps {first}–{last}"
        tooltips.append(Tooltip(round(left, 2), round(right - left, 2), centre, label, readings[bucket]))
    return tooltips
