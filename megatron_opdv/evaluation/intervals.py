"""95% confidence intervals for accuracies, and for the difference of two on the same questions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, pvariance
from typing import Any

Z = NormalDist().inv_cdf(0.975)
SIGNIFICANT = 0.05  # the p-value below which a difference is called clear


def wilson(right: float, total: float) -> tuple[float, float]:
    """Wilson's score interval, from 0 to 1."""
    if not 0 <= right <= total:
        raise ValueError(f"{right} right of {total}")
    if total == 0:
        return 0.0, 1.0
    centre = (right + Z * Z / 2) / (total + Z * Z)
    half = Z * math.sqrt(right * (total - right) / total + Z * Z / 4) / (total + Z * Z)
    return 0.0 if right == 0 else centre - half, 1.0 if right == total else centre + half


@dataclass(frozen=True)
class Paired:
    difference: float  # second minus first
    low: float
    high: float
    p_value: float  # two-sided
    gained: int  # questions on which the second did better
    lost: int


def paired(first: Sequence[float], second: Sequence[float]) -> Paired:
    """Compare two models' scores (True or False, or from 0 to 1) on the same questions.

    The interval is Agresti and Min's. The p-value is the exact sign test's, which for right-or-wrong scores
    is McNemar's.
    """
    changes = [float(b) - float(a) for a, b in zip(first, second, strict=True)]
    if not changes:
        raise ValueError("no questions to compare")
    gained, lost = sum(c > 0 for c in changes), sum(c < 0 for c in changes)
    # Half a question is added to each of the four outcomes, so that few changes do not look certain.
    count = len(changes) + 2
    centre = sum(changes) / count
    half = Z * math.sqrt(((sum(c * c for c in changes) + 1) / count - centre * centre) / count)
    ways, tail = 1, 0
    for k in range(min(gained, lost) + 1):
        tail += ways
        ways = ways * (gained + lost - k) // (k + 1)
    p_value = min(1.0, 2 * tail / 2 ** (gained + lost))
    return Paired(
        sum(changes) / len(changes), max(-1.0, centre - half), min(1.0, centre + half), p_value, gained, lost
    )


def score_interval(scores: Sequence[float], rows: int) -> tuple[float, float]:
    """For the mean of questions' scores, where `rows` asked each question once or in several option orders.

    Orders of one question are not independent, so Wilson's interval is taken at the effective sample size.
    """
    mean, variance = fmean(scores), pvariance(scores)
    size = min(rows, len(scores) * mean * (1 - mean) / variance) if variance else len(scores)
    return wilson(mean * size, size)


def average(suites: Sequence[Sequence[tuple[float, float, float]]]) -> tuple[float, float, float]:
    """The plain mean of several (value, low, high), with its interval.

    Sets of one suite may share questions, so their errors add. Between suites they add in quadrature.
    """
    count = sum(map(len, suites))
    mean = sum(value for suite in suites for value, _, _ in suite) / count
    below = math.hypot(*(sum(value - low for value, low, _ in suite) for suite in suites))
    above = math.hypot(*(sum(high - value for value, _, high in suite) for suite in suites))
    return mean, mean - below / count, mean + above / count


def ends(low: float, high: float, style: str) -> tuple[str, str] | None:
    """An interval's ends in a style such as "+.1f" or ".0%", with more decimals if they would read the same.

    None if four more do not tell them apart.
    """
    sign, _, rest = style.partition(".")
    for decimals in range(int(rest[:-1]), int(rest[:-1]) + 5):
        first, second = (f"{end:{sign}z.{decimals}{rest[-1]}}" for end in (low, high))  # z: no "-0.0"
        if first != second:
            return first, second
    return None


def show(estimate: Mapping[str, Any] | None, style: str = ".3f", key: str = "value") -> str:
    """A value with its interval, such as "40% (25% to 58%)"."""
    if estimate is None:
        return "–"
    interval = estimate["low"] is not None and ends(estimate["low"], estimate["high"], style)
    return f"{estimate[key]:{style}}" + (f" ({interval[0]} to {interval[1]})" if interval else "")
