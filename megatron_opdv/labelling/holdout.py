"""Decides which photos are held out. The source's own split comes first, and then each photo's content.

Held-out photos go to test.jsonl and the others to train.jsonl. The source's "own split" is the train,
validation or test part in which its annotations put a photo. A "source key" is a hash of a photo's content
that all its copies share, so that they are held out together.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from megatron_opdv.data.collection.image_identity import group_by_keys, make_key, split_position

# Later choices serve where `validation` or `test` only repeats `train`, or where there is no `train`.
_HELD_OUT_SPLITS = ({"validation", "test"}, {"test"}, {"validation"})


class PhotoIdentity(NamedTuple):
    """What decides whether a photo is held out."""

    keys: Sequence[str]  # hashes from `image_keys`; copies of a photo share one
    split: str | None  # the source's own


@dataclass(frozen=True)
class Holdout:
    """Which photos go to the test file."""

    source_keys: list[str]  # one for each photo; copies of one photo have the same
    held_out: set[str]  # the source keys of the photos that go to the test file
    held_out_splits: set[str]  # the source's splits that were kept; empty where a share was held out

    def is_stray_copy(self, source_key: str, split: str | None) -> bool:
        """Whether a photo is outside the source's held-out splits, while a copy of it is in one of them.

        Training on it would leak a test photo. `source_key` and `split` are the photo's own.
        """
        if not self.held_out_splits:
            return False
        return source_key in self.held_out and split not in self.held_out_splits


def choose_holdout(photos: Sequence[PhotoIdentity], share: float, seed: int, has_train: bool) -> Holdout:
    """Choose the photos for the test file: by the source's own split, or else about `share` of them.

    The share is chosen by a hash of each photo's content and `seed`. A share of 0 holds out none.

    Args:
        photos: Those that have rows.
        has_train: Whether the source has a training split, even one that gave no rows.
    """
    source_keys = _source_keys(photos, seed)
    distinct_keys = list(dict.fromkeys(source_keys))
    if not share:
        return Holdout(source_keys, held_out=set(), held_out_splits=set())

    # If no training photo gave a row, hold out all the others, and do not train on any of them.
    if has_train and all(photo.split in _HELD_OUT_SPLITS[0] for photo in photos):
        return Holdout(source_keys, held_out=set(source_keys), held_out_splits=_HELD_OUT_SPLITS[0])

    for splits in _HELD_OUT_SPLITS:
        held_out = {key for key, photo in zip(source_keys, photos, strict=True) if photo.split in splits}
        if 0 < len(held_out) < len(distinct_keys):
            return Holdout(source_keys, held_out, splits)

    ordered = sorted(distinct_keys, key=lambda key: _position(key, seed))
    count = sum(_position(key, seed) < share for key in ordered)
    # In a small source, the hashes may leave either file empty. Give each file at least one photo.
    count = min(max(count, 1), len(ordered) - 1)
    return Holdout(source_keys, held_out=set(ordered[:count]), held_out_splits=set())


def _source_keys(photos: Sequence[PhotoIdentity], seed: int) -> list[str]:
    """Return one key for each photo, the same for all copies of it."""
    groups = group_by_keys(photo.keys for photo in photos)
    first_keys = defaultdict(list)
    for group, photo in zip(groups, photos, strict=True):
        first_keys[group].append(photo.keys[0])

    # A group of copies takes the key with the highest `_position`. Low positions are held out, so adding a
    # copy never moves a training photo into the test file.
    group_keys = {}
    for group, keys in first_keys.items():
        group_keys[group] = max(keys, key=lambda key: _position(key, seed))
    return [group_keys[group] for group in groups]


def _position(key: str, seed: int) -> float:
    """Hash a key to a number from 0 to 1. Those below the held-out share are held out."""
    return split_position(make_key(f"seed {seed}", key.encode()))
