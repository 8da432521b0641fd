"""The verdict that opens a diagnosis: whether zooming helps, and on which rows it does not."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np
from PIL.Image import Image

from megatron_opdv.evaluation.intervals import SIGNIFICANT, paired, show, wilson
from megatron_opdv.storage import Record

BLANK_LEVELS, BLANK_SHARE = 40, 0.001  # a blank image has under this share of pixels that stand out so much
SMALL = 0.1  # of the rows; zooming does not help where the whole interval of its gain lies below this
# Why a row is listed, the worst first.
FAULTS = {
    "blank": "the crop is blank",
    "hurts": "right on the full image, wrong on the crop",
    "both_wrong": "wrong on both",
}
_ROWS_PRINTED = 10


@dataclass(frozen=True)
class Answers:
    """One row's greedy responses to the student's view (`full`) and to the Positive Teacher's (`crop`)."""

    row: int
    where: str
    full: str
    crop: str
    full_correct: bool | None  # None where the row has no answer
    crop_correct: bool | None
    agree: bool
    blank: bool
    truncated: bool

    @property
    def fault(self) -> str | None:
        if self.blank:
            return "blank"
        if self.crop_correct is False:
            return "hurts" if self.full_correct else "both_wrong"
        return None


def is_blank(image: Image) -> bool:
    """Whether it is one colour, but for a scanner's grain and a few specks."""
    pixels = np.asarray(image.reduce([max(1, side // 512) for side in image.size]), np.int16).reshape(-1, 3)  # type: ignore[arg-type]
    stands_out = np.abs(pixels - np.median(pixels, axis=0)).max(axis=1) > BLANK_LEVELS
    return bool(stands_out.mean() < BLANK_SHARE)


def give_verdict(rows: Sequence[Answers], has_signal: bool = True) -> Record:
    """The `verdict` of diagnosis.json. `has_signal` says whether the two teachers differ enough to train."""
    scored = [row for row in rows if row.full_correct is not None]
    full, crop = [bool(row.full_correct) for row in scored], [bool(row.crop_correct) for row in scored]
    figures: Record = {
        "rows_with_answers": len(scored),
        "full_accuracy": _share(full),
        "crop_accuracy": _share(crop),
        "gain": None,
        "disagreement": _share([not row.agree for row in rows]),
    }
    if scored:
        gain = asdict(paired(full, crop))
        figures["gain"] = {"value": gain.pop("difference"), **gain}
    helps, headline, reason = _decide(figures, rows)
    learn = helps if has_signal else False
    if helps is not False and not has_signal:
        reason = "The two teachers score the responses alike, so no token has weight; see --negative-view."
    openings = {
        True: "There is something to learn.",
        False: "There is little or nothing to learn.",
        None: "There may be something to learn.",
    }
    return {
        "zooming_helps": helps,
        "anything_to_learn": learn,
        "headline": headline,
        "summary": [*_measured(figures, rows), f"{openings[learn]} {reason}"],
        **figures,
        "faulty_rows": {fault: [row.row for row in rows if row.fault == fault] for fault in FAULTS},
        "answers": [asdict(row) for row in rows],
    }


def _share(outcomes: Sequence[bool]) -> Record | None:
    if not outcomes:
        return None
    low, high = wilson(sum(outcomes), len(outcomes))
    return {"value": sum(outcomes) / len(outcomes), "low": low, "high": high}


def _decide(figures: Record, rows: Sequence[Answers]) -> tuple[bool | None, str, str]:
    """Whether zooming helps (None: not known), the headline, and the reason with what to do next."""
    gain, no = figures["gain"], "Zooming does not help."
    clear = gain and gain["p_value"] < SIGNIFICANT
    if clear and gain["value"] > 0:
        return (
            True,
            "Zooming helps.",
            "On the crop the model gives right answers that it misses on the image.",
        )
    if 2 * sum(row.blank for row in rows) > len(rows):
        return False, no, "Most crops are blank. Check the boxes, and --box-format."
    if clear:
        return False, no, "The crop makes the answers worse. Check that it holds all that the question needs."
    if 2 * figures["rows_with_answers"] < len(rows):
        if figures["disagreement"]["high"] < SMALL:
            return False, no, "The model answers alike on both."
        reason = "Read the responses that differ, or give the rows an `answer` to have them scored."
        return None, "Without answers, it is not known whether zooming helps.", reason
    if max(figures["full_accuracy"]["value"], figures["crop_accuracy"]["value"]) < SMALL:
        reason = (
            "Hardly any response matches its row's answer, on either view. Read them on the page: ask for "
            "the answers' own wording, or use a stronger model."
        )
        return None, "It is not shown that zooming helps.", reason
    if gain["high"] < SMALL:
        if figures["full_accuracy"]["value"] >= 1 - SMALL:
            return False, no, "The model is already right on the full image. Use harder rows."
        return False, no, "The crop is hardly easier than the image. Try tighter boxes, or a stronger model."
    return (
        None,
        "It is not shown that zooming helps.",
        "These rows are too few to tell; raise --limit.",
    )


def _measured(figures: Record, rows: Sequence[Answers]) -> list[str]:
    lines = []
    if gain := figures["gain"]:
        lines += [
            f"Accuracy is {show(figures['full_accuracy'], '.0%')} on the full image and "
            f"{show(figures['crop_accuracy'], '.0%')} on the crop.",
            f"The crop fixes {gain['gained']} and breaks {gain['lost']} of {figures['rows_with_answers']} "
            f"rows, a change of {show(gain, '+.0%')}, p = {gain['p_value']:.2g}.",
        ]
    if figures["rows_with_answers"] < len(rows):
        lines.append(
            f"The responses to the full image and to the crop disagree on "
            f"{show(figures['disagreement'], '.0%')} of {len(rows)} rows."
        )
    if truncated := sum(row.truncated for row in rows):
        lines.append(f"In {truncated} of {len(rows)} rows, a response was cut at --max-response-length.")
    return lines


def format_verdict(verdict: Record) -> str:
    lines = [f"Verdict: {verdict['headline']}", *verdict["summary"]]
    places = {answers["row"]: answers["where"] for answers in verdict["answers"]}
    for fault, rows in verdict["faulty_rows"].items():
        if rows:
            lines.append(f"\n{len(rows)} of {len(places)} rows: {FAULTS[fault]}")
            lines += [f"  {places[row]}" for row in rows[:_ROWS_PRINTED]]
            lines += [f"  and {len(rows) - _ROWS_PRINTED} more"] * (len(rows) > _ROWS_PRINTED)
    return "\n".join(lines)
