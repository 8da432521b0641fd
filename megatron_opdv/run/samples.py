"""Keeps a few rows of a few steps with their images and tokens, for the report."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import ImageOps

from megatron_opdv.data.types import Row, View
from megatron_opdv.storage import RUN_FOLDER, Record, write_records

_STEPS, _THUMBNAIL = 8, (512, 512)


def rows_to_keep(step: int, last: int) -> int:
    return 2 if step in (1, last) or step % max(1, last // _STEPS) == 0 else 0


def write_sample(
    run: Path, step: int, row: Row, views: Sequence[View], rollouts: list[Record], tokenizer: Any
) -> None:
    """`views` are the student's, and then the teachers'."""
    folder = run / f"samples/step_{step:06d}/{row.index}"
    responses = [
        {"tokens": [tokenizer.decode([token]) for token in record["response_ids"]]}
        | {key: record[key] for key in ("margins", "correct")}
        for record in rollouts
    ]
    sample = {"step": step, "row": row.index, "problem": row.problem, "answer": row.answer}
    write_records(folder / "sample.json", [RUN_FOLDER.stamp(sample | {"responses": responses})])
    for name, view in zip(("student", "positive", "negative"), views, strict=False):
        for image in view.images[:1]:
            small = ImageOps.contain(image, _THUMBNAIL) if max(image.size) > _THUMBNAIL[0] else image
            small.save(folder / f"{name}.jpg", quality=85)
