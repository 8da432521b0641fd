"""Whether the views carry signal: margins, attention ratios and accuracy on the student's responses."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from megatron_opdv.evaluation.diagnosis.verdict import Answers, format_verdict, give_verdict
from megatron_opdv.evaluation.intervals import ends, show, wilson
from megatron_opdv.evaluation.results import markdown
from megatron_opdv.storage import DIAGNOSIS

ROLES = {"negative": "Negative Teacher", "student": "Student", "positive": "Positive Teacher"}
RESAMPLES = 2000
FEWEST_ROWS = 5  # below this, resampling says nothing
_ROUNDING = 1e-9  # a smaller difference between two means is rounding error


@dataclass(frozen=True)
class Trajectory:
    row: int
    response_ids: Sequence[int]
    text: str
    correct: bool | None
    margin: float  # mean over its tokens
    weight: float  # mean of the margins' positive parts
    trust_fraction: float
    teacher_gain: float  # log-probability of the response under the Positive Teacher, minus under the student
    ratios: Mapping[str, float]  # by role


class _Resampler:
    """Means with 95% intervals. Whole rows are resampled, as a row's responses are far from independent."""

    def __init__(self, rows: Sequence[int]) -> None:
        _, self._row = np.unique(rows, return_inverse=True)
        count = self._row.max() + 1
        draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
        self._times = np.vstack([np.ones(count), draws])  # the first is the sample itself

    def means(self, values: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        totals = self._times @ np.bincount(self._row, np.where(chosen, values, 0))
        with np.errstate(invalid="ignore"):
            means = totals / (self._times @ np.bincount(self._row, chosen))
        if len(set(self._row[chosen])) < FEWEST_ROWS:
            means[1:] = np.nan
        return means


def _estimate(means: np.ndarray) -> dict[str, float | None] | None:
    if np.isnan(means[0]):
        return None
    drawn = means[1:][~np.isnan(means[1:])]
    low, high = np.quantile(drawn, [0.025, 0.975]).tolist() if len(drawn) else (math.nan, math.nan)
    # Where all rows are alike, so are all resamples. That is no interval, and no certainty either.
    spread = high - low > _ROUNDING
    return {"value": float(means[0]), "low": low if spread else None, "high": high if spread else None}


def diagnose(trajectories: Sequence[Trajectory], answers: Sequence[Answers], bins: int = 5) -> dict[str, Any]:
    """What diagnosis.json holds."""
    resampler = _Resampler([t.row for t in trajectories])
    margin, weight, trust, gain = (
        np.array([getattr(t, name) for t in trajectories])
        for name in ("margin", "weight", "trust_fraction", "teacher_gain")
    )
    ratios = {role: np.array([t.ratios[role] for t in trajectories]) for role in ROLES}
    gap = ratios["positive"] - ratios["negative"]
    right, wrong = (np.array([t.correct is verdict for t in trajectories]) for verdict in (True, False))
    everything = np.ones(len(trajectories), bool)

    def mean(values: np.ndarray, chosen: np.ndarray = everything) -> Any:
        return _estimate(resampler.means(values, chosen))

    def count_rows(chosen: np.ndarray) -> int:
        return len({t.row for t, inside in zip(trajectories, chosen, strict=True) if inside})

    def accuracy(chosen: np.ndarray) -> Any:
        estimate, rows = mean(right, chosen), count_rows(chosen)
        if estimate and estimate["low"] is None and rows >= FEWEST_ROWS:
            estimate["low"], estimate["high"] = wilson(estimate["value"] * rows, rows)
        return estimate

    def right_minus_wrong(values: np.ndarray) -> Any:
        return _estimate(resampler.means(values, right) - resampler.means(values, wrong))

    # About equally many responses in each interval; equal margins stay together.
    interval = np.searchsorted(np.quantile(margin, np.arange(1, bins) / bins), margin)
    intervals = [
        {
            "from": float(margin[inside].min()),
            "to": float(margin[inside].max()),
            "responses": int(inside.sum()),
            "accuracy": accuracy(inside & (right | wrong)),
            "ratio_gap": mean(gap, inside),
        }
        for inside in (interval == index for index in np.unique(interval))
    ]
    found: dict[str, Any] = {
        "rows": len({t.row for t in trajectories}),
        "ratios": {role: mean(values) for role, values in ratios.items()},
        "ratio_gap": mean(gap),
        "accuracy": accuracy(right | wrong),
        "margin": mean(margin),
        "weight": mean(weight),
        "trust_fraction": mean(trust),
        "margin_right_minus_wrong": right_minus_wrong(margin),
        "teacher_gain_right_minus_wrong": right_minus_wrong(gain),
        "intervals": intervals,
    }
    found["findings"] = _findings(found, min(count_rows(right), count_rows(wrong)) >= FEWEST_ROWS)
    found["trajectories"] = [asdict(t) for t in trajectories]
    return DIAGNOSIS.stamp({"verdict": give_verdict(answers, _has_signal(found)), **found})


def margin_span(interval: Mapping[str, Any], style: str) -> str:
    """The label of one of a diagnosis's `intervals`."""
    return " to ".join(ends(interval["from"], interval["to"], style) or [f"{interval['from']:{style}}"])


def _has_signal(found: Mapping[str, Any]) -> bool:
    return found["trust_fraction"]["value"] >= 0.05 and found["weight"]["value"] >= 1e-3


def _findings(found: Mapping[str, Any], enough_rows: bool) -> list[str]:
    if not _has_signal(found):
        return [
            "No signal: hardly any token is likelier under the Positive Teacher than under the Negative, "
            "so OPD-V "
            "would learn next to nothing. Look at the views with `opdv data check FILE --dump-views DIR`."
        ]
    findings = [f"{found['trust_fraction']['value']:.0%} of a response's tokens are in the trust region."]
    claims = {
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
    for key, (above, below, unclear) in claims.items() if enough_rows else ():
        estimate = found[key]
        low, high = (estimate["value" if estimate[end] is None else end] for end in ("low", "high"))
        claim = above if low > _ROUNDING else below if high < -_ROUNDING else unclear
        findings.append(f"{claim}: {show(estimate, '+.2f')} nats.")
    if not enough_rows:
        findings.append(
            f"To tell whether margins favour right responses takes {FEWEST_ROWS} rows with a right "
            "response and "
            f"{FEWEST_ROWS} with a wrong one. Give rows an answer, or raise --limit."
        )
    values = {ROLES[role]: estimate["value"] for role, estimate in found["ratios"].items()}
    order = sorted(values, key=values.__getitem__)
    same = order == list(ROLES.values()) and len(set(values.values())) == 3
    remark = "as in the paper" if same else "unlike the paper's"
    return [*findings, f"Attention ratios rise in the order {', '.join(order)}, {remark}."]


def format_diagnosis(found: Mapping[str, Any]) -> str:
    overall = [
        [f"{found['rows']} rows, {len(found['trajectories'])} responses", "mean (95% interval)"],
        *([f"attention ratio, {ROLES[role]}", show(estimate)] for role, estimate in found["ratios"].items()),
        ["ratio gap, Positive minus Negative", show(found["ratio_gap"], "+.3f")],
        ["margin", show(found["margin"], "+.3f")],
        ["accuracy of the sampled responses", show(found["accuracy"], ".0%")],
    ]
    intervals = [["mean margin", "responses", "accuracy", "ratio gap"]] + [
        [
            margin_span(i, "+.3f"),
            str(i["responses"]),
            show(i["accuracy"], ".0%"),
            show(i["ratio_gap"], "+.3f"),
        ]
        for i in found["intervals"]
    ]
    parts = format_verdict(found["verdict"]), markdown(overall), markdown(intervals)
    return "\n\n".join([*parts, "\n".join(found["findings"])])
