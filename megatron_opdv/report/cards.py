"""A row with its images and a few responses, as the evaluation and the diagnosis show it."""

import base64
import io
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from PIL.Image import Image

from megatron_opdv.data.types import IMAGE_MARK, Row
from megatron_opdv.data.views import Sample, positive_view
from megatron_opdv.errors import RowError

# These bound a page's size, however many rows there are.
MAX_CARDS, THUMBNAIL, MAX_CHARACTERS = 48, 448, 600


@dataclass(frozen=True)
class Reply:
    label: str
    text: str
    verdict: str  # right, wrong, unread, skipped; empty where the row has no answer


@dataclass(frozen=True)
class Card:
    where: str
    problem: str
    answers: Sequence[str]
    images: list[tuple[str, str]]  # caption, base64 of a JPEG
    replies: Sequence[Reply]


def make_card(row: Row, answers: Sequence[str], replies: Sequence[Reply], crop: str = "zoom") -> Card:
    """`crop` names a positive view. A damaged image, or a crop that the row lacks, is left out."""
    sample, images = Sample(row), []
    with suppress(RowError):
        for source in row.images[:1]:
            images.append(("Image", _thumbnail(sample.load(source))))
            images.append(("Crop", _thumbnail(positive_view(crop, sample).images[0])))
    return Card(row.where, row.problem.replace(IMAGE_MARK, "").strip(), answers, images, replies)


def spread[T](groups: Sequence[Sequence[T]], total: int = MAX_CARDS) -> list[list[T]]:
    """Up to `total` items, shared evenly among the groups, and evenly spaced within each."""
    counts = [0] * len(groups)
    for done, place in enumerate(sorted(range(len(groups)), key=lambda place: len(groups[place]))):
        counts[place] = min(len(groups[place]), (total - sum(counts)) // (len(groups) - done))
    return [
        [group[i * len(group) // count] for i in range(count)]
        for group, count in zip(groups, counts, strict=True)
    ]


def shorten(text: str) -> str:
    """Keeps both ends: a long response gives its answer last."""
    half = MAX_CHARACTERS // 2
    return text if len(text) <= MAX_CHARACTERS else f"{text[:half]} … {text[-half:]}"


def _thumbnail(image: Image) -> str:
    small, buffer = image.copy(), io.BytesIO()
    small.thumbnail((THUMBNAIL, THUMBNAIL))
    small.save(buffer, "JPEG", quality=80)
    return base64.b64encode(buffer.getvalue()).decode()
