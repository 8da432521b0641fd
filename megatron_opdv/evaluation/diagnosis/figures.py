"""Whether the views carry signal: margins, attention ratios and accuracy on the student's responses.

One model scores each response after three views of its row: the student's (the full image), the Positive
Teacher's (such as a crop) and the Negative Teacher's (a degraded one). A token's margin is its
log-probability after the positive view minus that after the negative one. OPD-V weighs a token's loss by its
margin, so only the "trust region", the tokens with a margin above 0, is trained on. The attention ratio is a
response's attention on image tokens over that on all others.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from megatron_opdv.evaluation.diagnosis.verdict import Answers, format_verdict, give_verdict
from megatron_opdv.evaluation.intervals import format_ends, show, wilson
from megatron_opdv.evaluation.tables import markdown
from megatron_opdv.storage import DIAGNOSIS, Record

# Each view's key and title, in the order in which the paper's attention ratios rise.
ROLES = {"negative": "Negative Teacher", "student": "Student", "positive": "Positive Teacher"}
RESAMPLES = 2000
MIN_ROWS = 5  # below this, resampling says nothing
_ROUNDING = 1e-9  # a smaller difference between two means is rounding error
_MIN_TRUST_FRACTION = 0.05  # below either of these, OPD-V has no signal
_MIN_WEIGHT = 1e-3

# For each difference between right and wrong responses: the finding if it is above 0, below 0, or unclear.
_FINDINGS = {
    "teacher_gain_right_minus_wrong": (
        "The Positive Teacher favours right responses more than the student does",
        "The Positive Teacher favours WRONG responses more than the student does; check the crops",
        "It is not shown that the Positive Teacher favours right responses more than the student does",
    ),
    "margin_right_minus_wrong": (
        "Right responses have higher margins than wrong ones, so they weigh more",
        "WRONG responses have higher margins than right ones; try another --negative-view",
        "It is not shown that right responses have higher margins than wrong ones",
    ),
}


@dataclass(frozen=True)
class Trajectory:
    """One sampled response, scored after the student's view and both teachers' views."""

    row: int
    response_ids: Sequence[int]
    text: str
    correct: bool | None  # None where the row has no answer
    margin: float  # the mean over its tokens of the Positive minus the Negative Teacher's log-probability
    weight: float  # the mean of the margins' positive parts
    trust_fraction: float  # the share of its tokens whose margin is above 0
    teacher_gain: float  # log-probability of the response under the Positive Teacher, minus under the student
    ratios: Mapping[str, float]  # the attention ratio, by the keys of ROLES


class _Bootstrap:
    """Means over responses, with 95% intervals.

    Whole rows are resampled, as a row's responses are far from independent. Each array of values or mask
    has one entry for each response. An estimate has `value`, `low` and `high`, or is None for an empty mask.
    """

    def __init__(self, rows: Sequence[int]) -> None:
        """Draw the resamples, from a fixed seed. `rows` has the data row of each response."""
        _, self._row_of_response = np.unique(rows, return_inverse=True)
        num_rows = self._row_of_response.max() + 1
        draws = np.random.default_rng(0).multinomial(num_rows, np.full(num_rows, 1 / num_rows), RESAMPLES)
        # [1 + RESAMPLES, rows]: how often each row is drawn. The first line is the sample itself.
        self._row_counts = np.vstack([np.ones(num_rows), draws])

    def count_rows(self, mask: np.ndarray) -> int:
        """Return the number of rows that have a response in `mask`."""
        return len(set(self._row_of_response[mask]))

    def mean(self, values: np.ndarray, mask: np.ndarray | None = None) -> Record | None:
        """Estimate the mean of `values` over the responses in `mask`; by default over all."""
        if mask is None:
            mask = np.ones(len(values), bool)
        return _estimate(self._means(values, mask))

    def difference(self, values: np.ndarray, first: np.ndarray, second: np.ndarray) -> Record | None:
        """Estimate the mean of `values` in the mask `first`, minus that in the mask `second`."""
        return _estimate(self._means(values, first) - self._means(values, second))

    def accuracy(self, right: np.ndarray, mask: np.ndarray) -> Record | None:
        """Estimate the share of right responses in `mask`. Rows that are all alike get Wilson's interval."""
        estimate = self.mean(right, mask)
        num_rows = self.count_rows(mask)
        if estimate and estimate["low"] is None and num_rows >= MIN_ROWS:
            estimate["low"], estimate["high"] = wilson(estimate["value"] * num_rows, num_rows)
        return estimate

    def _means(self, values: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Return the mean [1 + RESAMPLES] in the sample and in each resample; NaN where there is none."""
        row_totals = np.bincount(self._row_of_response, np.where(mask, values, 0))
        row_sizes = np.bincount(self._row_of_response, mask)
        with np.errstate(invalid="ignore"):
            means = (self._row_counts @ row_totals) / (self._row_counts @ row_sizes)
        if self.count_rows(mask) < MIN_ROWS:
            means[1:] = np.nan
        return means


def _estimate(means: np.ndarray) -> Record | None:
    """Turn the sample's mean, followed by the resamples' means, into a value with its percentile interval."""
    if np.isnan(means[0]):
        return None
    estimate: Record = {"value": float(means[0]), "low": None, "high": None}
    resampled = means[1:]
    resampled = resampled[~np.isnan(resampled)]
    if len(resampled):
        low, high = np.quantile(resampled, [0.025, 0.975]).tolist()
        # Where all rows are alike, so are all resamples. That is no interval, and no certainty either.
        if high - low > _ROUNDING:
            estimate.update(low=low, high=high)
    return estimate


def diagnose(trajectories: Sequence[Trajectory], answers: Sequence[Answers], bins: int = 5) -> Record:
    """Compute the figures, findings and verdict that diagnosis.json holds.

    A response's margin is the positive teacher's mean log-probability minus the negative teacher's. Its
    attention ratio is its attention on image tokens over that on all other tokens.

    Args:
        trajectories: Every sampled response of every row.
        answers: Each row's greedy responses.
        bins: Into how many intervals of the margin the responses are sorted.
    """

    def column(field: str) -> np.ndarray:
        """Return one field of every trajectory, as an array [responses]."""
        return np.array([getattr(trajectory, field) for trajectory in trajectories])

    rows = [trajectory.row for trajectory in trajectories]
    margins = column("margin")
    right = np.array([trajectory.correct is True for trajectory in trajectories])
    wrong = np.array([trajectory.correct is False for trajectory in trajectories])
    has_answer = right | wrong
    ratios = {}
    for role in ROLES:
        ratios[role] = np.array([trajectory.ratios[role] for trajectory in trajectories])
    ratio_gaps = ratios["positive"] - ratios["negative"]

    bootstrap = _Bootstrap(rows)
    intervals = []
    for in_bin in _equal_bins(margins, bins):
        interval = {
            "from": float(margins[in_bin].min()),
            "to": float(margins[in_bin].max()),
            "responses": int(in_bin.sum()),
            "accuracy": bootstrap.accuracy(right, in_bin & has_answer),
            "ratio_gap": bootstrap.mean(ratio_gaps, in_bin),
        }
        intervals.append(interval)

    figures: Record = {
        "rows": len(set(rows)),
        "ratios": {role: bootstrap.mean(values) for role, values in ratios.items()},
        "ratio_gap": bootstrap.mean(ratio_gaps),
        "accuracy": bootstrap.accuracy(right, has_answer),
        "margin": bootstrap.mean(margins),
        "weight": bootstrap.mean(column("weight")),
        "trust_fraction": bootstrap.mean(column("trust_fraction")),
        "margin_right_minus_wrong": bootstrap.difference(margins, right, wrong),
        "teacher_gain_right_minus_wrong": bootstrap.difference(column("teacher_gain"), right, wrong),
        "intervals": intervals,
    }
    enough_rows = min(bootstrap.count_rows(right), bootstrap.count_rows(wrong)) >= MIN_ROWS
    figures["findings"] = _findings(figures, enough_rows)
    figures["trajectories"] = [asdict(trajectory) for trajectory in trajectories]
    verdict = give_verdict(answers, _has_signal(figures))
    return DIAGNOSIS.stamp({"verdict": verdict, **figures})


def _equal_bins(values: np.ndarray, bins: int) -> list[np.ndarray]:
    """Return the masks of up to `bins` ascending bins of about equal size. Equal values stay together."""
    edges = np.quantile(values, np.arange(1, bins) / bins)
    bin_of_value = np.searchsorted(edges, values)
    return [bin_of_value == index for index in np.unique(bin_of_value)]


def _has_signal(figures: Record) -> bool:
    """Return whether the two teachers differ enough that OPD-V gives some tokens a non-zero loss weight."""
    enough_tokens = figures["trust_fraction"]["value"] >= _MIN_TRUST_FRACTION
    return enough_tokens and figures["weight"]["value"] >= _MIN_WEIGHT


def _findings(figures: Record, enough_rows: bool) -> list[str]:
    """Put the figures into sentences. Right and wrong responses are compared only with `enough_rows`."""
    if not _has_signal(figures):
        return [
            "No signal: hardly any token is likelier under the Positive Teacher than under the Negative, "
            "so OPD-V would learn next to nothing. "
            "Look at the views with `opdv data check FILE --dump-views DIR`."
        ]
    findings = [f"{figures['trust_fraction']['value']:.0%} of a response's tokens are in the trust region."]
    if enough_rows:
        for key, sentences in _FINDINGS.items():
            findings.append(_finding_by_sign(figures[key], *sentences))
    else:
        findings.append(
            f"To tell whether margins favour right responses takes {MIN_ROWS} rows with a right response and "
            f"{MIN_ROWS} with a wrong one. Give rows an answer, or raise --limit."
        )
    findings.append(_finding_on_ratios(figures["ratios"]))
    return findings


def _finding_by_sign(estimate: Record, if_above: str, if_below: str, if_unclear: str) -> str:
    """Choose a sentence by the side of 0 on which the estimate's interval lies, and append the estimate."""
    low = estimate["value"] if estimate["low"] is None else estimate["low"]
    high = estimate["value"] if estimate["high"] is None else estimate["high"]
    if low > _ROUNDING:
        sentence = if_above
    elif high < -_ROUNDING:
        sentence = if_below
    else:
        sentence = if_unclear
    return f"{sentence}: {show(estimate, '+.2f')} nats."


def _finding_on_ratios(ratios: Mapping[str, Record]) -> str:
    """Say in which order the three views' attention ratios rise, and whether that is the paper's."""
    values = {role: estimate["value"] for role, estimate in ratios.items()}
    ascending = sorted(values, key=lambda role: values[role])
    order = ", ".join(ROLES[role] for role in ascending)
    as_in_paper = values["negative"] < values["student"] < values["positive"]
    remark = "as in the paper" if as_in_paper else "unlike the paper's"
    return f"Attention ratios rise in the order {order}, {remark}."


def margin_span(interval: Mapping[str, Any], style: str) -> str:
    """Return the label of one bin of margins, such as "+0.10 to +0.25". `style` is a format like "+.2f"."""
    ends = format_ends(interval["from"], interval["to"], style)
    if ends is None:
        return format(interval["from"], style)
    return " to ".join(ends)


def format_diagnosis(diagnosis: Mapping[str, Any]) -> str:
    """Format the result of `diagnose` for a terminal: the verdict, two tables and the findings."""
    counts = f"{diagnosis['rows']} rows, {len(diagnosis['trajectories'])} responses"
    overall = [[counts, "mean (95% interval)"]]
    for role, estimate in diagnosis["ratios"].items():
        overall.append([f"attention ratio, {ROLES[role]}", show(estimate)])
    overall.append(["ratio gap, Positive minus Negative", show(diagnosis["ratio_gap"], "+.3f")])
    overall.append(["margin", show(diagnosis["margin"], "+.3f")])
    overall.append(["accuracy of the sampled responses", show(diagnosis["accuracy"], ".0%")])

    by_margin = [["mean margin", "responses", "accuracy", "ratio gap"]]
    for interval in diagnosis["intervals"]:
        cells = [
            margin_span(interval, "+.3f"),
            str(interval["responses"]),
            show(interval["accuracy"], ".0%"),
            show(interval["ratio_gap"], "+.3f"),
        ]
        by_margin.append(cells)

    parts = [
        format_verdict(diagnosis["verdict"]),
        markdown(overall),
        markdown(by_margin),
        "\n".join(diagnosis["findings"]),
    ]
    return "\n\n".join(parts)
