"""Reads the few rows that a run keeps with their views and the margin of each token.

They are in samples/step_N/ROW/ of the run folder. A view is the image that the student or a teacher saw. A
token's margin is the Positive Teacher's log-probability of it minus the Negative Teacher's.
"""

import base64
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_opdv.run.reader import Run
from megatron_opdv.run.warnings import finite_number
from megatron_opdv.storage import RUN_FOLDER, Record, parse_object

# These bound the page's size, however long the run.
MAX_STEPS = 4
MAX_ROWS = 4  # of a step
MAX_RESPONSES = 8  # of a row
MAX_TOKENS = 1024  # of a response
MAX_CHARACTERS = 4000  # of any one text
MAX_IMAGE_BYTES = 500_000
MAX_SAMPLE_BYTES = 2**26

VIEW_CAPTIONS = {"student": "Student", "positive": "Positive Teacher", "negative": "Negative Teacher"}
MARGIN_LEVELS = (0.02, 0.1, 0.5, 2.0)  # sizes of margin, in nats, at which the colour deepens


@dataclass(frozen=True)
class Token:
    """One token of a response."""

    text: str
    margin: float | None  # positive minus negative teacher's log-probability; None if the method has none

    @property
    def css_classes(self) -> str:
        """The classes that colour the token by its margin's sign and size, such as "up l2"."""
        if self.margin is None:
            return ""
        direction = "up" if self.margin > 0 else "down"
        depth = sum(abs(self.margin) >= level for level in MARGIN_LEVELS)
        return f"{direction} l{depth}"


@dataclass
class ShownResponse:
    """A response, which stands for all of a row's responses that have the same tokens."""

    tokens: list[Token]
    left_out: int  # the number of tokens beyond MAX_TOKENS
    correct: bool | None  # None where the row has no answer
    count: int = 0  # of the responses that it stands for


@dataclass(frozen=True)
class ShownRow:
    """A training row, with what the models saw and what the student answered."""

    row: str  # its index in the data
    problem: str
    answer: str | None
    views: list[tuple[str, str]]  # a caption and the base64 of a JPEG
    responses: list[ShownResponse]  # the most frequent first


def read_samples(run: Run) -> list[tuple[int, list[ShownRow]]]:
    """Read the samples of a few evenly spread steps. A sample that is half written is left out.

    Returns:
        Each step's number and rows, the newest step first.
    """
    # Samples beyond the last logged step belong to a step that did not finish, and are not shown.
    last_step = run.metrics[-1]["step"] if run.metrics else 0
    folders = _numbered_folders(run.folder / "samples", prefix="step_")
    steps = sorted((step for step in folders if step <= last_step), reverse=True)
    if len(steps) > MAX_STEPS:
        positions = [index * (len(steps) - 1) / (MAX_STEPS - 1) for index in range(MAX_STEPS)]
        steps = [steps[round(position)] for position in positions]

    samples = []
    for step in steps:
        rows = _read_step(folders[step])
        if rows:
            samples.append((step, rows))
    return samples


def _numbered_folders(parent: Path, prefix: str = "") -> dict[int, Path]:
    """Return the entries of a folder that are named `prefix` and a number, by that number."""
    folders = {}
    for path in parent.glob("*"):
        if re.fullmatch(rf"{prefix}[0-9]+", path.name):
            folders[int(path.name.removeprefix(prefix))] = path
    return folders


def _read_step(folder: Path) -> list[ShownRow]:
    """Read the first few sampled rows in one step's folder, without those that are unreadable."""
    row_folders = _numbered_folders(folder)
    rows = [_read_row(row_folders[index]) for index in sorted(row_folders)[:MAX_ROWS]]
    return [row for row in rows if row]


def _read_row(folder: Path) -> ShownRow | None:
    """Read a sampled row's folder: its question, responses and thumbnails. None if it is unreadable."""
    path = folder / "sample.json"
    sample = parse_object(_read_or_empty(path, MAX_SAMPLE_BYTES))
    if sample is None:
        return None
    RUN_FOLDER.check(sample, path)
    problem = _truncated(sample.get("problem") or "")
    answer = sample.get("answer")
    return ShownRow(
        row=folder.name,
        problem=problem.replace("<image>", "").strip(),
        answer=None if answer is None else _truncated(answer),
        views=_read_views(folder),
        responses=_distinct_responses(_list_or_empty(sample.get("responses"))),
    )


def _read_views(folder: Path) -> list[tuple[str, str]]:
    """Return the caption and base64 JPEG of the image that the student and each teacher saw, if stored."""
    views = []
    for name, caption in VIEW_CAPTIONS.items():
        data = _read_or_empty(folder / f"{name}.jpg", MAX_IMAGE_BYTES)
        if _is_whole_jpeg(data):
            views.append((caption, base64.b64encode(data).decode()))
    return views


def _distinct_responses(records: list[Any]) -> list[ShownResponse]:
    """Merge the responses that have the same tokens, and return the most frequent ones."""
    responses: dict[tuple[str, ...], ShownResponse] = {}
    for record in records:
        if not isinstance(record, dict):
            continue
        tokens = _tokens(record)
        texts = tuple(token.text for token in tokens)
        if texts not in responses:
            correct = record.get("correct")
            responses[texts] = ShownResponse(
                tokens=tokens[:MAX_TOKENS],
                left_out=max(0, len(tokens) - MAX_TOKENS),
                correct=None if correct is None else bool(correct),
            )
        responses[texts].count += 1
    by_frequency = sorted(responses.values(), key=lambda response: -response.count)
    return by_frequency[:MAX_RESPONSES]


def _tokens(response: Record) -> list[Token]:
    """Pair a stored response's token texts with their margins. A margin is None if they do not line up."""
    texts = _list_or_empty(response.get("tokens"))
    margins = _list_or_empty(response.get("margins"))
    if len(margins) != len(texts):
        margins = [None] * len(texts)
    return [
        Token(_truncated(text), finite_number(margin)) for text, margin in zip(texts, margins, strict=True)
    ]


def _read_or_empty(path: Path, max_bytes: int) -> bytes:
    """Return a file's content, or nothing if it is missing, unreadable or too large."""
    with suppress(OSError):
        if path.is_file() and path.stat().st_size <= max_bytes:
            return path.read_bytes()
    return b""


def _is_whole_jpeg(data: bytes) -> bool:
    """Whether `data` has both a JPEG's start marker and its end marker."""
    return data.startswith(b"\xff\xd8") and data.endswith(b"\xff\xd9")


def _list_or_empty(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _truncated(value: Any) -> str:
    """Return a value as text, cut to MAX_CHARACTERS."""
    text = str(value)
    return text if len(text) <= MAX_CHARACTERS else text[:MAX_CHARACTERS] + "…"
