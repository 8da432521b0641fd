"""A run folder's search/: what --positive-view search has found for each row so far.

For each row, the search tries candidate crops, and keeps one on which the model answers differently and with
more certainty. The teacher is then shown that crop. The `sharp` view, which is the fallback, is the whole
image at a higher resolution. The "basis" (search.json) is the settings that the search depends on, and the
journal (crops.jsonl) has a line for each row that was searched.
"""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from megatron_opdv.data.types import Box
from megatron_opdv.storage import FOUND_CROPS, Record, json_line, read_lines, write_records

FOLDER = "search"
SHEET = "sheet.png"
_BASIS = "search.json"
_JOURNAL = "crops.jsonl"


class Crop(NamedTuple):
    """A crop, and what it does to the model's answer. The three figures are in nats.

    Attributes:
        box: x1, y1, x2, y2 in pixels of the row's first image.
        origin: The kind of candidate that it was.
        divergence: The mean Jensen-Shannon divergence of the answer's tokens on it from those on the image.
        entropy_drop: How much more certain the answer's first token is on it.
        erased_divergence: Like `divergence`, for the image with the crop's region erased.
    """

    box: Box
    origin: str
    divergence: float
    entropy_drop: float
    erased_divergence: float = 0.0

    @property
    def score(self) -> float:
        """Highest for a region that tells the model much, but that it makes little use of in the image."""
        return self.divergence + self.entropy_drop - self.erased_divergence


class Finding(NamedTuple):
    """The result of searching one row.

    Attributes:
        row: The row's index.
        crop: None if no candidate passed. The row then takes the `sharp` view.
        left_out: Whether there is no crop and `sharp` adds nothing either, so that the row is not trained on.
    """

    row: int
    crop: Crop | None
    left_out: bool = False


def read_findings(run: Path, basis: Record) -> dict[int, Finding]:
    """Return the stored result of a run's crop search for each row, by the row's index.

    `basis` has the settings that the search depends on. If the stored ones differ, the result is empty.

    An incomplete line is skipped, so its row is searched again.

    Raises:
        UserError: If the search is unreadable, or was stored by a later release.
    """
    folder = run / FOLDER
    if not (folder / _BASIS).exists() or not (folder / _JOURNAL).exists():
        return {}
    stored = FOUND_CROPS.read(folder / _BASIS)
    if any(stored.get(key) != value for key, value in basis.items()):
        return {}
    findings = {}
    for line in read_lines(folder / _JOURNAL):
        if line.record and line.ended:
            finding = _from_record(line.record)
            findings[finding.row] = finding
    return findings


def start_journal(run: Path, basis: Record, findings: Iterable[Finding]) -> None:
    """Replace the run's stored crop search with these findings, made under the settings in `basis`."""
    folder = run / FOLDER
    # In this order, a kill never leaves earlier findings beside a basis that is not theirs.
    write_records(folder / _JOURNAL, map(_as_record, findings))
    FOUND_CROPS.write(folder / _BASIS, basis)


def add_findings(run: Path, findings: Iterable[Finding]) -> None:
    """Append findings to the journal that `start_journal` began, and wait until they are on the disk."""
    with (run / FOLDER / _JOURNAL).open("a", encoding="utf-8") as file:
        file.writelines(json_line(_as_record(finding)) for finding in findings)
        file.flush()
        os.fsync(file.fileno())


def _as_record(finding: Finding) -> Record:
    """Return one row's search result as a line of the journal."""
    crop = finding.crop._asdict() if finding.crop else None
    return {"row": finding.row, "crop": crop, "left_out": finding.left_out}


def _from_record(record: Record) -> Finding:
    """Return the search result that a line of the journal holds."""
    fields = record["crop"]
    crop = Crop(**fields | {"box": tuple(fields["box"])}) if fields else None
    return Finding(record["row"], crop, record["left_out"])
