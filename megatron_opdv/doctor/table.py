"""The doctor's findings as a Markdown table."""

import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from megatron_opdv.doctor.findings import FAILED, Finding
from megatron_opdv.errors import UserError

_HEADER = "| check | result | detail | at, s |\n| --- | --- | --- | ---: |"


class Table:
    """Formats findings as they arrive.

    Args:
        started: The `time.monotonic()` from which the last column counts seconds.
        output: A file that gets a copy of the table, or None.

    Attributes:
        has_failure: Whether any finding so far is FAILED.
    """

    def __init__(self, started: float, output: Path | None) -> None:
        """Start an empty table, whose times count from `started`, and which is copied to `output`."""
        self.has_failure = False
        self._started = started
        self._output = output
        self._text = ""  # all lines so far

    def lines(self, findings: Iterable[Finding]) -> Iterator[str]:
        """Yield the header, then a line for each finding. Raise UserError if `output` cannot be written."""
        self._save(_HEADER)
        yield _HEADER
        for finding in findings:
            if finding.verdict == FAILED:
                self.has_failure = True
            elapsed = time.monotonic() - self._started
            cells = [_as_cell(text) for text in finding]
            line = f"| {' | '.join(cells)} | {elapsed:.0f} |"
            self._save(line)
            yield line

    def _save(self, line: str) -> None:
        """Add a line to the file at once, so that a run that is cut short leaves what it found."""
        self._text += line + "\n"
        if self._output is None:
            return
        try:
            self._output.write_text(self._text, encoding="utf-8")
        except OSError as error:
            raise UserError(f"--output {self._output}: {error.strerror}") from error


def _as_cell(text: str) -> str:
    """`text` on one line, with Markdown's column separator escaped."""
    return " ".join(text.split()).replace("|", r"\|")
