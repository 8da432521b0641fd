"""Keeps a few rows of a few steps with their images and tokens, for the report.

A view is the text and images that the student or a teacher is shown, and a rollout is one response sampled
from the student. Its `margins` are, for each token, the Positive minus the Negative Teacher's
log-probability.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import ImageOps

from megatron_opdv.data.types import Row, View
from megatron_opdv.storage import RUN_FOLDER, Record, write_records

_SAMPLED_STEPS = 8  # about so many in a run
_ROWS_PER_STEP = 2
_THUMBNAIL_SIDE = 512  # pixels
_VIEW_NAMES = ("student", "positive", "negative")


def rows_to_keep(step: int, last: int) -> int:
    """Return how many rows of `step` to keep as samples, in a run whose last step is `last`."""
    interval = max(1, last // _SAMPLED_STEPS)
    if step in (1, last) or step % interval == 0:
        return _ROWS_PER_STEP
    return 0


def write_sample(
    run: Path, step: int, row: Row, views: Sequence[View], rollouts: list[Record], tokenizer: Any
) -> None:
    """Store one row's responses token by token, and a thumbnail of each view's first image.

    Args:
        run: The run folder.
        step: The step that trained on the row.
        row: The row.
        views: The student's view, and then those of the teacher that the method has: positive, negative.
        rollouts: The row's records of the step's rollouts file.
        tokenizer: Decodes the responses' ids.
    """
    folder = run / f"samples/step_{step:06d}/{row.index}"
    responses = []
    for rollout in rollouts:
        tokens = [tokenizer.decode([token_id]) for token_id in rollout["response_ids"]]
        responses.append({"tokens": tokens, "margins": rollout["margins"], "correct": rollout["correct"]})
    sample = {
        "step": step,
        "row": row.index,
        "problem": row.problem,
        "answer": row.answer,
        "responses": responses,
    }
    write_records(folder / "sample.json", [RUN_FOLDER.stamp(sample)])

    for name, view in zip(_VIEW_NAMES, views, strict=False):
        if not view.shows_images:
            continue
        image = view.images[0]
        if max(image.size) > _THUMBNAIL_SIDE:
            image = ImageOps.contain(image, (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
        image.save(folder / f"{name}.jpg", quality=85)
