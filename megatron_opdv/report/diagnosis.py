"""The page of `opdv diagnose`."""

from pathlib import Path

from megatron_opdv.data.types import RowSource
from megatron_opdv.evaluation.diagnosis.figures import margin_span
from megatron_opdv.evaluation.diagnosis.verdict import FAULTS
from megatron_opdv.report.cards import Card, Reply, make_card, spread
from megatron_opdv.report.page import write_page
from megatron_opdv.storage import Record

_VERDICTS = {True: "right", False: "wrong", None: ""}


def write_diagnosis(found: Record, rows: RowSource, output: Path) -> None:
    """`found` is what diagnosis.json holds, and `rows` the data that it is about."""
    verdict = found["verdict"]
    answers = {each["row"]: each for each in verdict["answers"]}

    def card(index: int) -> Card:
        row, each = rows[index], answers[index]
        replies = [
            Reply(label, each[key], _VERDICTS[each[f"{key}_correct"]])
            for key, label in (("full", "Full image"), ("crop", "Crop"))
        ]
        return make_card(row, row.answers, replies, found["settings"]["positive_view"])

    groups = {FAULTS[fault].capitalize(): indices for fault, indices in verdict["faulty_rows"].items()}
    groups["The responses disagree"] = [
        index for index, each in answers.items() if each["full_correct"] is None and not each["agree"]
    ]
    sections = [
        (title, len(indices), list(map(card, shown)))
        for (title, indices), shown in zip(groups.items(), spread(list(groups.values())), strict=True)
        if indices
    ]
    spans = [margin_span(interval, "+.2f") for interval in found["intervals"]]
    write_page("diagnosis", output, **found, sections=sections, spans=spans)
