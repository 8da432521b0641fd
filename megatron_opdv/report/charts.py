"""The geometry of a line chart, in percent of its plot area, so that the page needs no script."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

MAX_POINTS = 160  # a longer curve is drawn as the mean and range of neighbouring steps

type Series = Sequence[tuple[int, float]]


@dataclass(frozen=True)
class Curve:
    run: int
    points: list[tuple[float, float]]
    band: list[tuple[float, float]]  # empty where every step is drawn
    last: str


@dataclass(frozen=True)
class Probe:
    """A strip of the plot that shows its values under the pointer."""

    left: float
    width: float
    x: float
    steps: str
    values: list[tuple[int, str]]


@dataclass(frozen=True)
class Chart:
    curves: list[Curve]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    probes: list[Probe]


def figure(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.3g}"


def percent(value: float) -> str:
    return f"{figure(round(100 * value, 1))}%"


def ticks(low: float, high: float) -> list[float]:
    """Three to seven round numbers that enclose the range."""
    if high - low < 1e-30:
        high = low + 1
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(m * power for m in (1, 2, 5, 10) if m * power * 5.001 >= high - low)
    return [i * step for i in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]


def line_chart(runs: Sequence[Series], show: Callable[[float], str]) -> Chart:
    """One curve for each run that has points. The y axis always holds zero."""
    steps, values = zip(*(point for series in runs for point in series), strict=True)
    first, last = (0 if min(steps) <= max(steps) / 2 or max(steps) < 5 else min(steps) - 1), max(1, *steps)
    levels = ticks(min(0, *values), max(0, *values))
    width = -(-(last - first) // MAX_POINTS) if max(map(len, runs)) > MAX_POINTS else 1

    def x(step: float) -> float:
        return round(100 * (step - first) / (last - first), 2)

    def y(value: float) -> float:
        return round(100 * (levels[-1] - value) / (levels[-1] - levels[0]), 2)

    curves = []
    readings: dict[int, list[tuple[int, str]]] = {}
    for run, series in enumerate(runs):
        buckets: dict[int, list[tuple[int, float]]] = {}
        for step, value in series:
            buckets.setdefault(-(-step // width), []).append((step, value))
        points, lows, highs = [], [], []
        for bucket, members in buckets.items():
            place, inside = x(fmean(step for step, _ in members)), [value for _, value in members]
            points.append((place, y(fmean(inside))))
            lows.append((place, y(min(inside))))
            highs.append((place, y(max(inside))))
            readings.setdefault(bucket, []).append((run, show(fmean(inside))))
        if series:
            band = [] if lows == highs else lows + highs[::-1]
            curves.append(Curve(run, points, band, show(series[-1][1])))

    filled = sorted(readings)
    spans = [(max(first, (bucket - 1) * width + 1), min(last, bucket * width)) for bucket in filled]
    centres = [x(sum(span) / 2) for span in spans]
    edges = [0.0, *((a + b) / 2 for a, b in pairwise(centres)), 100.0]
    probes = []
    for bucket, (a, b), centre, (left, right) in zip(filled, spans, centres, pairwise(edges), strict=True):
        label = f"step {b}" if a >= b else f"steps {a}–{b}"
        probes.append(Probe(round(left, 2), round(right - left, 2), centre, label, readings[bucket]))
    marks = [step for step in ticks(first, max(last, first + 4)) if step % 1 == 0 and first <= step <= last]
    return Chart(curves, [(x(s), f"{s:,.0f}") for s in marks], [(y(v), show(v)) for v in levels], probes)
