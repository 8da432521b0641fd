"""The names of a data set's splits, and which of them serve for training and for validation."""

import re

# The splits that each side takes, in order of preference.
TRAINING = ("train",)
HELD_OUT = ("validation", "test")

_WORDS = {
    "train": r"train(ing)?",
    "validation": r"val(id(ation|ate)?)?|dev|minival",
    "test": r"test(s|ing|mini|dev)?|eval(uation)?|h[eo]ld.?out",
}
_ENDING = r"(sets?|data(set)?|split|rows)?"


def split_named(name: str) -> str | None:
    """The split that a name stands for: "train", "validation" or "test".

    "trainset.jsonl", "myTestData" and "val2017" name one. "latest.csv" names none, and neither
    does "train_val.csv", which names both sides.
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    found = [
        split
        for split, words in _WORDS.items()
        if re.search(rf"(?<![a-z])({words}){_ENDING}(?![a-z])", spaced)
    ]
    if not found or ("train" in found and len(found) > 1):
        return None
    return found[0]
