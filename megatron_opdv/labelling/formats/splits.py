"""A source's own split, as the names of its folders, files and lists tell it."""

import re
from collections.abc import Mapping
from pathlib import Path

from megatron_opdv.labelling.formats.files import Folders

SPLITS = ("train", "validation", "test")
MAX_LIST_BYTES = 256 * 2**20  # of a file that lists a split's images

_WORDS = {
    "train": "train|training",
    "validation": "val|valid|validation|dev",
    "test": "test|testing|eval|evaluation|held.?out|hold.?out",
}
_FILLER = r"obj|images?|imgs?|photos|labels|annotations|dataset|data|set|split|\d|[\s_.-]"


def split_of_folder(name: str) -> str | None:
    """Return the split that a name says and nothing else: `Validation`, `val2017`, not `blood test`."""
    for split, words in _WORDS.items():
        if re.fullmatch(rf"(?:{_FILLER})*+(?:{words})(?:{_FILLER})*", name.lower()):
            return split
    return None


def split_of_folders(folders: Folders, file: Path) -> str | None:
    """Return the split of the innermost folder that has one, among those between the source and `file`."""
    for name in reversed(folders.parts(file)[:-1]):
        if split := split_of_folder(name):
            return split
    return None


def split_of_file(stem: str) -> str | None:
    """Return the one split that an annotation file's name holds, as `instances_val2017` does."""
    splits = {split_of_folder(word) for word in re.findall("[a-z]+", stem.lower())} - {None}
    return splits.pop() if len(splits) == 1 else None


def splits_by_member[T](listed: Mapping[str, set[T]]) -> dict[T, str]:
    """Turn each split's images into each image's split.

    An image in two lists is held out, unless that list repeats all of `train`, as a placeholder does.
    """
    training = listed.get("train", set())
    splits = dict.fromkeys(training, "train")
    for split in SPLITS[1:]:
        members = listed.get(split, set())
        if training and members >= training:
            members = members - training
        splits.update(dict.fromkeys(members, split))
    return splits
