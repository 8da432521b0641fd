"""A source's own split, as the names of its folders, files and lists tell it."""

import re
from collections.abc import Mapping
from pathlib import Path

from megatron_opdv.data.split_names import split_named_strictly
from megatron_opdv.labelling.formats.files import Folders

MAX_LIST_BYTES = 256 * 2**20  # of a file that lists a split's images


def split_of_folders(folders: Folders, file: Path) -> str | None:
    """Return the split that a folder above `file` is named after, such as "train"; the innermost wins."""
    for name in reversed(folders.relative_parts(file)[:-1]):
        if split := split_named_strictly(name):
            return split
    return None


def split_of_file(stem: str) -> str | None:
    """Return the one split that an annotation file's name holds, as `instances_val2017` does."""
    words = re.findall("[a-z]+", stem.lower())
    splits = {split_named_strictly(word) for word in words}
    splits.discard(None)
    return splits.pop() if len(splits) == 1 else None


def splits_by_member[T](listed: Mapping[str, set[T]]) -> dict[T, str]:
    """Turn each split's images into each image's split.

    An image that both `train` and a held-out split list is held out. But a held-out list that contains all of
    `train` is only a placeholder, so those images stay in `train`.
    """
    training = listed.get("train", set())
    splits = dict.fromkeys(training, "train")
    for split in ("validation", "test"):
        members = listed.get(split, set())
        if training and members >= training:
            members = members - training
        splits.update(dict.fromkeys(members, split))
    return splits
