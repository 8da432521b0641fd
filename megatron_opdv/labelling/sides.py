"""Decides which photos are held out. The source's own split comes first, and then each photo's content."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from megatron_opdv.data.collection.image_identity import group_by_keys, make_key, split_position

# Later choices serve where `validation` or `test` only repeats `train`, or where there is no `train`.
_HELD_OUT_SPLITS = ({"validation", "test"}, {"test"}, {"validation"})


class Member(NamedTuple):
    """A photo that has rows."""

    keys: Sequence[str]  # as `image_keys` gives them
    split: str | None  # the source's own


@dataclass(frozen=True)
class Sides:
    source_keys: list[str]  # for each photo; copies of one photo have the same
    held_out: set[str]  # of those keys
    held_out_splits: set[str]  # the source's splits that were kept; empty where a share was held out

    def is_stray_copy(self, source_key: str, split: str | None) -> bool:
        """Whether the source trains on this photo although it holds a copy of it out."""
        return (
            bool(self.held_out_splits) and source_key in self.held_out and split not in self.held_out_splits
        )


def choose_sides(photos: Sequence[Member], share: float, seed: int, has_train: bool) -> Sides:
    """Keep the source's split if it has one, or else hold out about `share`. A share of 0 holds out none.

    Args:
        has_train: Whether the source has a training split, even one that gave no rows.
    """

    def position(key: str) -> float:
        return split_position(make_key(f"seed {seed}", key.encode()))

    # A group takes the highest position of its photos, so a new copy never moves a trained photo to the test.
    groups = group_by_keys(photo.keys for photo in photos)
    first_keys = defaultdict(list)
    for group, photo in zip(groups, photos, strict=True):
        first_keys[group].append(photo.keys[0])
    group_keys = {group: max(keys, key=position) for group, keys in first_keys.items()}
    source_keys = [group_keys[group] for group in groups]
    if not share:
        return Sides(source_keys, set(), set())

    # Held-out photos never stand in for training photos that were all left out.
    if has_train and all(photo.split in _HELD_OUT_SPLITS[0] for photo in photos):
        return Sides(source_keys, set(source_keys), _HELD_OUT_SPLITS[0])

    for splits in _HELD_OUT_SPLITS:
        held_out = {source_keys[index] for index, photo in enumerate(photos) if photo.split in splits}
        if 0 < len(held_out) < len(group_keys):
            return Sides(source_keys, held_out, splits)

    # In a small source no photo may fall on a side. The nearest one then goes there.
    ordered = sorted(group_keys.values(), key=position)
    count = sum(position(source_key) < share for source_key in ordered)
    count = min(max(count, 1), len(ordered) - 1)
    return Sides(source_keys, set(ordered[:count]), set())
