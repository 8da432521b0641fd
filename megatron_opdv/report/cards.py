"""A row with its images and a few responses, as the evaluation and the diagnosis show it."""

import base64
import io
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from PIL.Image import Image

from megatron_opdv.data.types import IMAGE_MARK, Row
from megatron_opdv.data.views import Sample, positive_view
from megatron_opdv.errors import RowError

# These bound a page's size, however many rows there are.
MAX_CARDS = 48
MAX_CHARACTERS = 600
THUMBNAIL_SIDE = 448


@dataclass(frozen=True)
class Reply:
    """One response on a card."""

    label: str  # whose it is, such as "Before"
    text: str
    verdict: str  # right, wrong, unread or skipped; empty where the row has no answer
    wrong_fields: Sequence[str] = ()  # of an answer that is a JSON object


@dataclass(frozen=True)
class Card:
    """One row on a page."""

    where: str  # its file and line
    problem: str
    answers: Sequence[str]  # the accepted ones
    images: list[tuple[str, str]]  # a caption and the base64 of a JPEG
    replies: Sequence[Reply]


class Section(NamedTuple):
    """The rows that fall under one title, such as "Fixed"."""

    title: str
    row_count: int
    cards: list[Card]  # of the rows that are shown


def make_card(row: Row, answers: Sequence[str], replies: Sequence[Reply], crop_view: str = "zoom") -> Card:
    """Build a row's card, with its first image and its crop. A damaged image or a missing crop is left out.

    Args:
        crop_view: How the teacher's crop is made, as a value of --positive-view.
    """
    sample = Sample(row)
    images = []
    if row.images:
        with suppress(RowError):
            images.append(("Image", _thumbnail(sample.load(row.images[0]))))
            crop = positive_view(crop_view, sample).images[0]
            images.append(("Crop", _thumbnail(crop)))
    problem = row.problem.replace(IMAGE_MARK, "").strip()
    return Card(row.where, problem, answers, images, replies)


def sample_evenly[T](groups: Sequence[Sequence[T]], total: int = MAX_CARDS) -> list[list[T]]:
    """Pick up to `total` items, shared evenly among the groups, and evenly spaced within each.

    Returns:
        The items that were picked from each group.
    """
    picked: list[list[T]] = [[] for _ in groups]
    # Small groups go first, so that the share they cannot use goes to the larger ones.
    smallest_first = sorted(range(len(groups)), key=lambda index: len(groups[index]))
    items_left = total
    groups_left = len(groups)
    for index in smallest_first:
        group = groups[index]
        count = min(len(group), items_left // groups_left)
        picked[index] = [group[number * len(group) // count] for number in range(count)]
        items_left -= count
        groups_left -= 1
    return picked


def shorten(text: str) -> str:
    """Cut the middle out of a long text. Both ends stay, as a long response gives its answer last."""
    if len(text) <= MAX_CHARACTERS:
        return text
    half = MAX_CHARACTERS // 2
    return f"{text[:half]} … {text[-half:]}"


def _thumbnail(image: Image) -> str:
    """Return a small copy of the image, as the base64 of a JPEG."""
    small = image.copy()
    small.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    buffer = io.BytesIO()
    small.save(buffer, "JPEG", quality=80)
    return base64.b64encode(buffer.getvalue()).decode()
