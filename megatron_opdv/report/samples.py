"""The few rows that a run keeps with their views and the margin of each token."""

import base64
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_opdv.run.reader import Run
from megatron_opdv.run.warnings import number
from megatron_opdv.storage import RUN_FOLDER, parse_object

# These bound the page's size, however long the run.
MAX_STEPS, MAX_ROWS, MAX_RESPONSES, MAX_TOKENS, MAX_CHARACTERS, MAX_IMAGE_BYTES = 4, 4, 8, 1024, 4000, 500_000
VIEWS = {"student": "Student", "positive": "Positive Teacher", "negative": "Negative Teacher"}
LEVELS = (0.02, 0.1, 0.5, 2.0)  # sizes of margin, in nats, at which the colour deepens


@dataclass(frozen=True)
class Token:
    text: str
    margin: float | None

    @property
    def shade(self) -> str:
        if self.margin is None:
            return ""
        return f"{'up' if self.margin > 0 else 'down'} l{sum(abs(self.margin) >= level for level in LEVELS)}"


@dataclass
class ShownResponse:
    tokens: list[Token]
    left_out: int
    correct: bool | None
    count: int = 0  # equal responses are shown once


@dataclass(frozen=True)
class ShownRow:
    row: str
    problem: str
    answer: str | None
    views: list[tuple[str, str]]  # caption, base64 of a JPEG
    responses: list[ShownResponse]


def read_samples(run: Run) -> list[tuple[int, list[ShownRow]]]:
    """Steps from the newest to the oldest, evenly spread. A sample that is half written is left out."""
    last = run.metrics[-1]["step"] if run.metrics else 0
    steps = [(step, path) for step, path in _numbered(run.folder / "samples", "step_") if step <= last][::-1]
    if len(steps) > MAX_STEPS:
        steps = [steps[round(i * (len(steps) - 1) / (MAX_STEPS - 1))] for i in range(MAX_STEPS)]
    found = [(step, [_read_sample(row) for _, row in _numbered(path, "")[:MAX_ROWS]]) for step, path in steps]
    return [(step, list(filter(None, samples))) for step, samples in found if any(samples)]


def _numbered(folder: Path, prefix: str) -> list[tuple[int, Path]]:
    paths = (path for path in folder.glob("*") if re.fullmatch(rf"{prefix}[0-9]+", path.name))
    return sorted((int(path.name.removeprefix(prefix)), path) for path in paths)


def _read(path: Path, limit: int) -> bytes:
    try:
        return path.read_bytes() if path.is_file() and path.stat().st_size <= limit else b""
    except OSError:
        return b""


def _read_sample(folder: Path) -> ShownRow | None:
    content = parse_object(_read(folder / "sample.json", 2**26))
    if content is None:
        return None
    RUN_FOLDER.check(content, folder / "sample.json")
    responses: dict[tuple[Token, ...], ShownResponse] = {}
    for response in _list(content.get("responses")):
        if not isinstance(response, dict):
            continue
        texts, margins = _list(response.get("tokens")), _list(response.get("margins"))
        if len(margins) != len(texts):
            margins = [None] * len(texts)
        tokens = [Token(_cut(text), number(margin)) for text, margin in zip(texts, margins, strict=True)]
        key = tuple(Token(token.text, None) for token in tokens)
        correct = None if response.get("correct") is None else bool(response["correct"])
        shown = ShownResponse(tokens[:MAX_TOKENS], max(0, len(tokens) - MAX_TOKENS), correct)
        responses.setdefault(key, shown).count += 1
    images = {caption: _read(folder / f"{name}.jpg", MAX_IMAGE_BYTES) for name, caption in VIEWS.items()}
    views = [(caption, base64.b64encode(data).decode()) for caption, data in images.items() if _is_jpeg(data)]
    return ShownRow(
        row=folder.name,
        problem=_cut(content.get("problem") or "").replace("<image>", "").strip(),
        answer=None if content.get("answer") is None else _cut(content["answer"]),
        views=views,
        responses=sorted(responses.values(), key=lambda each: -each.count)[:MAX_RESPONSES],
    )


def _is_jpeg(data: bytes) -> bool:
    return data.startswith(b"\xff\xd8") and data.endswith(b"\xff\xd9")


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _cut(value: Any) -> str:
    text = str(value)
    return text if len(text) <= MAX_CHARACTERS else text[:MAX_CHARACTERS] + "…"
