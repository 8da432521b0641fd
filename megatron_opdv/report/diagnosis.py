"""The page of `opdv diagnose`.

A card shows one data row with its images and responses. `crop_view` is the --positive-view by which the
teacher's crop was made.
"""

from pathlib import Path

from megatron_opdv.data.types import Row, RowSource
from megatron_opdv.evaluation.diagnosis.figures import margin_span
from megatron_opdv.evaluation.diagnosis.verdict import FAULTS
from megatron_opdv.report.cards import Card, Reply, Section, make_card, sample_evenly
from megatron_opdv.report.page import write_page
from megatron_opdv.storage import Record

_VERDICTS = {True: "right", False: "wrong", None: ""}


def write_diagnosis(diagnosis: Record, rows: RowSource, output: Path) -> None:
    """Write the page of a diagnosis.

    Args:
        diagnosis: What diagnosis.json holds.
        rows: The data that was diagnosed.
        output: The HTML file to write.
    """
    spans = [margin_span(interval, "+.2f") for interval in diagnosis["intervals"]]
    write_page("diagnosis", output, **diagnosis, sections=_sections(diagnosis, rows), spans=spans)


def _sections(diagnosis: Record, rows: RowSource) -> list[Section]:
    """Return the page's sections of rows that the user should look at, each with a few cards.

    There is one for each fault of a crop, such as being blank. A last one has the rows with no reference
    answer whose responses on the image and on the crop disagree.
    """
    verdict = diagnosis["verdict"]
    crop_view = diagnosis["settings"]["positive_view"]
    records = {record["row"]: record for record in verdict["answers"]}

    groups = {FAULTS[fault].capitalize(): indices for fault, indices in verdict["faulty_rows"].items()}
    groups["The responses disagree"] = [
        index for index, record in records.items() if record["full_correct"] is None and not record["agree"]
    ]

    sections = []
    shown_groups = sample_evenly(list(groups.values()))
    for (title, indices), shown in zip(groups.items(), shown_groups, strict=True):
        if indices:
            cards = [_card(rows[index], records[index], crop_view) for index in shown]
            sections.append(Section(title, len(indices), cards))
    return sections


def _card(row: Row, record: Record, crop_view: str) -> Card:
    """Return a row's card, with the model's responses on the full image and on the crop from `record`."""
    replies = [
        Reply("Full image", record["full"], _VERDICTS[record["full_correct"]]),
        Reply("Crop", record["crop"], _VERDICTS[record["crop_correct"]]),
    ]
    return make_card(row, row.answers, replies, crop_view)
