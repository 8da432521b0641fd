"""95% confidence intervals for accuracies, and for the difference of two on the same questions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, pvariance
from typing import Any

Z = NormalDist().inv_cdf(0.975)  # standard errors on each side of a 95% interval
SIGNIFICANT = 0.05  # the p-value below which a difference is called clear
_MAX_EXTRA_DECIMALS = 4


def wilson(right: float, total: float) -> tuple[float, float]:
    """Return the ends of Wilson's score interval for the share `right` / `total`, from 0 to 1.

    The counts may be fractions, as an effective sample size is. SciPy's version takes only whole numbers.
    """
    if not 0 <= right <= total:
        raise ValueError(f"{right} right of {total}")
    if total == 0:
        return 0.0, 1.0
    adjusted_total = total + Z * Z
    centre = (right + Z * Z / 2) / adjusted_total
    variance = right * (total - right) / total
    half_width = Z * math.sqrt(variance + Z * Z / 4) / adjusted_total
    low = 0.0 if right == 0 else centre - half_width
    high = 1.0 if right == total else centre + half_width
    return low, high


@dataclass(frozen=True)
class Paired:
    """The comparison of two models on the same questions."""

    difference: float  # the second's mean score minus the first's
    low: float  # the ends of its 95% interval
    high: float
    p_value: float  # two-sided
    gained: int  # questions on which the second did better
    lost: int  # questions on which it did worse


def paired(first: Sequence[float], second: Sequence[float]) -> Paired:
    """Compare two models' scores (True or False, or from 0 to 1) on the same questions.

    The interval is Agresti and Min's. The p-value is the exact sign test's, which for right-or-wrong scores
    is McNemar's.
    """
    from scipy.stats import binomtest  # slow to import

    changes = [float(after) - float(before) for before, after in zip(first, second, strict=True)]
    if not changes:
        raise ValueError("no questions to compare")
    gained = sum(change > 0 for change in changes)
    lost = sum(change < 0 for change in changes)
    p_value = float(binomtest(gained, gained + lost).pvalue) if gained or lost else 1.0

    # Half a question is added to each of the four outcomes, so that few changes do not look certain.
    count = len(changes) + 2
    centre = sum(changes) / count
    mean_square = (sum(change * change for change in changes) + 1) / count
    half_width = Z * math.sqrt((mean_square - centre * centre) / count)
    return Paired(
        difference=sum(changes) / len(changes),
        low=max(-1.0, centre - half_width),
        high=min(1.0, centre + half_width),
        p_value=p_value,
        gained=gained,
        lost=lost,
    )


def score_interval(scores: Sequence[float], rows: int) -> tuple[float, float]:
    """Return the ends of the 95% interval of the mean of `scores`.

    A question may be asked in several option orders. Those are not independent, so Wilson's interval is
    taken at the effective sample size.

    Args:
        scores: Each question's share of right orders, from 0 to 1.
        rows: The number of rows, with each order counted.
    """
    mean = fmean(scores)
    variance = pvariance(scores)
    effective_size: float = len(scores)
    if variance:
        # The number of independent right-or-wrong trials whose mean would vary as much as this mean does.
        effective_size = min(rows, len(scores) * mean * (1 - mean) / variance)
    return wilson(mean * effective_size, effective_size)


def average(suites: Sequence[Sequence[tuple[float, float, float]]]) -> tuple[float, float, float]:
    """Return the plain mean of several sets' scores, and the ends of its interval.

    Sets of one suite may share questions, so their errors add. Between suites they add in quadrature.

    Args:
        suites: For each suite, the (value, low, high) of each of its sets.
    """
    values: list[float] = []
    errors_below = []
    errors_above = []
    for suite in suites:
        values.extend(value for value, _, _ in suite)
        errors_below.append(sum(value - low for value, low, _ in suite))
        errors_above.append(sum(high - value for value, _, high in suite))
    mean = sum(values) / len(values)
    low = mean - math.hypot(*errors_below) / len(values)
    high = mean + math.hypot(*errors_above) / len(values)
    return mean, low, high


def format_ends(low: float, high: float, style: str) -> tuple[str, str] | None:
    """Format an interval's ends, with more decimals than `style` has if they would read the same.

    Args:
        low: The lower end.
        high: The upper end.
        style: A format with a precision, such as "+.1f" or ".0%".

    Returns:
        The two ends as text, or None if four more decimals do not tell them apart.
    """
    sign, _, precision_and_type = style.partition(".")
    decimals = int(precision_and_type[:-1])
    number_type = precision_and_type[-1]
    for extra in range(_MAX_EXTRA_DECIMALS + 1):
        spec = f"{sign}z.{decimals + extra}{number_type}"  # z: no "-0.0"
        low_text = format(low, spec)
        high_text = format(high, spec)
        if low_text != high_text:
            return low_text, high_text
    return None


def show(estimate: Mapping[str, Any] | None, style: str = ".3f", key: str = "value") -> str:
    """Format a value with its interval, as in "40% (25% to 58%)".

    Args:
        estimate: Has the value under `key`, and `low` and `high`, which are None if there is no interval.
            None itself gives a dash.
        style: The format of the three numbers.
        key: Where `estimate` has the value.
    """
    if estimate is None:
        return "–"
    value = format(estimate[key], style)
    if estimate["low"] is None:
        return value
    ends = format_ends(estimate["low"], estimate["high"], style)
    if ends is None:
        return value
    return f"{value} ({ends[0]} to {ends[1]})"
