"""The verdict that opens a diagnosis: whether zooming helps, and on which rows it does not.

Each row is answered twice: on the student's view (the full image) and on the Positive Teacher's (normally a
crop of it, which is the "zoom"). The "gain" is the accuracy on the crop minus that on the full image.
Training weighs a token by how much likelier it is on the crop than on a degraded view, the Negative
Teacher's; there is no "signal" if the two score alike.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

import numpy as np
from PIL.Image import Image

from megatron_opdv.evaluation.intervals import SIGNIFICANT, paired, show, wilson
from megatron_opdv.storage import Record

# An image is blank if under BLANK_SHARE of its pixels are more than BLANK_LEVELS from the median colour.
BLANK_LEVELS = 40
BLANK_SHARE = 0.001
SMALL_SHARE = 0.1  # of the rows; zooming does not help where the whole interval of its gain lies below this
# Why a row is listed, the worst first.
FAULTS = {
    "blank": "the crop is blank",
    "hurts": "right on the full image, wrong on the crop",
    "both_wrong": "wrong on both",
}
_ROWS_PRINTED = 10  # for each fault

_HELPS = "Zooming helps."
_DOES_NOT_HELP = "Zooming does not help."
_NOT_SHOWN = "It is not shown that zooming helps."
_ANYTHING_TO_LEARN = {
    True: "There is something to learn.",
    False: "There is little or nothing to learn.",
    None: "There may be something to learn.",
}


@dataclass(frozen=True)
class Answers:
    """One row's greedy responses to the student's view and to the Positive Teacher's."""

    row: int
    where: str  # the row's file and line
    full: str  # the response to the student's view
    crop: str  # the response to the Positive Teacher's view
    full_correct: bool | None  # None where the row has no answer
    crop_correct: bool | None
    agree: bool  # whether the two responses give the same answer
    blank: bool  # whether all of the row's crops are blank
    truncated: bool  # whether either response was cut at --max-response-length

    @property
    def fault(self) -> str | None:
        """The key of FAULTS under which the row is listed, or None."""
        if self.blank:
            return "blank"
        if self.crop_correct is False:
            return "hurts" if self.full_correct else "both_wrong"
        return None


class _Decision(NamedTuple):
    """Whether zooming helps, with the two sentences that tell the user."""

    helps: bool | None  # whether zooming helps; None if that is not known
    headline: str
    reason: str  # with what to do next


def is_blank(image: Image) -> bool:
    """Return whether an RGB image is one colour, but for a scanner's grain and a few specks."""
    small = image.reduce((max(1, image.width // 512), max(1, image.height // 512)))  # averages out the grain
    pixels = np.asarray(small, np.int16).reshape(-1, 3)
    distances = np.abs(pixels - np.median(pixels, axis=0)).max(axis=1)
    stands_out = distances > BLANK_LEVELS
    return bool(stands_out.mean() < BLANK_SHARE)


def give_verdict(rows: Sequence[Answers], has_signal: bool = True) -> Record:
    """Decide whether zooming helps, and return the `verdict` of diagnosis.json.

    Args:
        rows: Each row's greedy responses.
        has_signal: Whether the two teachers differ enough to train.
    """
    figures = _figures(rows)
    helps, headline, reason = _decide(figures, rows)
    anything_to_learn = helps if has_signal else False
    if helps is not False and not has_signal:  # `helps` may be None, for not known
        reason = "The two teachers score the responses alike, so no token has weight; see --negative-view."
    summary = _describe_figures(figures, rows)
    summary.append(f"{_ANYTHING_TO_LEARN[anything_to_learn]} {reason}")

    faulty_rows: dict[str, list[int]] = {fault: [] for fault in FAULTS}
    for row in rows:
        if row.fault:
            faulty_rows[row.fault].append(row.row)
    return {
        "zooming_helps": helps,
        "anything_to_learn": anything_to_learn,
        "headline": headline,
        "summary": summary,
        **figures,
        "faulty_rows": faulty_rows,
        "answers": [asdict(row) for row in rows],
    }


def _figures(rows: Sequence[Answers]) -> Record:
    """Return the accuracy on each view, the crop's gain, and how often the two responses disagree."""
    scored = [row for row in rows if row.full_correct is not None]
    full_correct = [bool(row.full_correct) for row in scored]
    crop_correct = [bool(row.crop_correct) for row in scored]
    gain = None
    if scored:
        change = asdict(paired(full_correct, crop_correct))
        gain = {"value": change.pop("difference"), **change}
    return {
        "rows_with_answers": len(scored),
        "full_accuracy": _share(full_correct),
        "crop_accuracy": _share(crop_correct),
        "gain": gain,
        "disagreement": _share([not row.agree for row in rows]),
    }


def _share(outcomes: Sequence[bool]) -> Record | None:
    """Return the share of true outcomes with Wilson's interval, or None if there are no outcomes."""
    if not outcomes:
        return None
    low, high = wilson(sum(outcomes), len(outcomes))
    return {"value": sum(outcomes) / len(outcomes), "low": low, "high": high}


def _decide(figures: Record, rows: Sequence[Answers]) -> _Decision:
    """Decide from the result of `_figures` whether zooming helps. The first rule that applies counts."""
    gain = figures["gain"]
    significant = gain is not None and gain["p_value"] < SIGNIFICANT
    if significant and gain["value"] > 0:
        return _Decision(
            True, _HELPS, "On the crop the model gives right answers that it misses on the image."
        )

    blank_rows = sum(row.blank for row in rows)
    if blank_rows > len(rows) / 2:
        return _Decision(False, _DOES_NOT_HELP, "Most crops are blank. Check the boxes, and --box-format.")
    if significant:
        reason = "The crop makes the answers worse. Check that it holds all that the question needs."
        return _Decision(False, _DOES_NOT_HELP, reason)

    if figures["rows_with_answers"] < len(rows) / 2:
        if figures["disagreement"]["high"] < SMALL_SHARE:
            return _Decision(False, _DOES_NOT_HELP, "The model answers alike on both.")
        reason = "Read the responses that differ, or give the rows an `answer` to have them scored."
        return _Decision(None, "Without answers, it is not known whether zooming helps.", reason)

    full_accuracy = figures["full_accuracy"]["value"]
    crop_accuracy = figures["crop_accuracy"]["value"]
    if max(full_accuracy, crop_accuracy) < SMALL_SHARE:
        reason = (
            "Hardly any response matches its row's answer, on either view. Read them on the page: ask for "
            "the answers' own wording, or use a stronger model."
        )
        return _Decision(None, _NOT_SHOWN, reason)
    if gain["high"] < SMALL_SHARE:
        if full_accuracy >= 1 - SMALL_SHARE:
            reason = "The model is already right on the full image. Use harder rows."
        else:
            reason = "The crop is hardly easier than the image. Try tighter boxes, or a stronger model."
        return _Decision(False, _DOES_NOT_HELP, reason)
    return _Decision(None, _NOT_SHOWN, "These rows are too few to tell; raise --limit.")


def _describe_figures(figures: Record, rows: Sequence[Answers]) -> list[str]:
    """Put the result of `_figures` into sentences."""
    lines = []
    gain = figures["gain"]
    if gain:
        full_accuracy = show(figures["full_accuracy"], ".0%")
        crop_accuracy = show(figures["crop_accuracy"], ".0%")
        lines.append(f"Accuracy is {full_accuracy} on the full image and {crop_accuracy} on the crop.")
        lines.append(
            f"The crop fixes {gain['gained']} and breaks {gain['lost']} of {figures['rows_with_answers']} "
            f"rows, a change of {show(gain, '+.0%')}, p = {gain['p_value']:.2g}."
        )
    if figures["rows_with_answers"] < len(rows):
        disagreement = show(figures["disagreement"], ".0%")
        lines.append(
            f"The responses to the full image and to the crop disagree on {disagreement} of {len(rows)} rows."
        )
    truncated = sum(row.truncated for row in rows)
    if truncated:
        lines.append(f"In {truncated} of {len(rows)} rows, a response was cut at --max-response-length.")
    return lines


def format_verdict(verdict: Record) -> str:
    """Format the result of `give_verdict` for a terminal, with the first few rows of each fault."""
    lines = [f"Verdict: {verdict['headline']}", *verdict["summary"]]
    locations = {answers["row"]: answers["where"] for answers in verdict["answers"]}
    for fault, rows in verdict["faulty_rows"].items():
        if not rows:
            continue
        lines.append(f"\n{len(rows)} of {len(locations)} rows: {FAULTS[fault]}")
        for row in rows[:_ROWS_PRINTED]:
            lines.append(f"  {locations[row]}")
        if len(rows) > _ROWS_PRINTED:
            lines.append(f"  and {len(rows) - _ROWS_PRINTED} more")
    return "\n".join(lines)
