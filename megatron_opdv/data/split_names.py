"""The names of a data set's splits, and how to recognise them in the name of a file or folder."""

import re

# The splits that are used for training and for validation, each in order of preference.
TRAINING = ("train",)
HELD_OUT = ("validation", "test")
SPLITS = (*TRAINING, *HELD_OUT)

# The spellings of each split. The loose ones are for the names of data files, which a user has chosen to
# train on. The strict ones are for folders of images, whose names are often labels.
_LOOSE_SPELLINGS = {
    "train": r"train(ing)?",
    "validation": r"val(id(ation|ate)?)?|dev|minival",
    "test": r"test(s|ing|mini|dev)?|eval(uation)?|h[eo]ld.?out",
}
_STRICT_SPELLINGS = {
    "train": "train|training",
    "validation": "val|valid|validation|dev",
    "test": "test|testing|eval|evaluation|held.?out|hold.?out",
}
_LOOSE_SUFFIX = r"(sets?|data(set)?|split|rows)?"
_STRICT_FILLER = r"obj|images?|imgs?|photos|labels|annotations|dataset|data|set|split|\d|[\s_.-]"


def split_named(name: str) -> str | None:
    """Return the split that some word of `name` stands for: "train", "validation" or "test".

    "trainset.jsonl", "myTestData" and "val2017" name one. "latest.csv" names none, and neither
    does "train_val.csv", which names both a training and a held-out split.
    """
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()  # a space at each camelCase boundary
    found = []
    for split, spellings in _LOOSE_SPELLINGS.items():
        if re.search(rf"(?<![a-z])({spellings}){_LOOSE_SUFFIX}(?![a-z])", words):
            found.append(split)
    if not found:
        return None
    if "train" in found and len(found) > 1:
        return None
    return found[0]


def split_named_strictly(name: str) -> str | None:
    """Return the split that the whole of `name` stands for: "train", "validation" or "test".

    "Validation", "val2017" and "test_images" name one. "blood test" names none.
    """
    for split, spellings in _STRICT_SPELLINGS.items():
        pattern = rf"(?:{_STRICT_FILLER})*+(?:{spellings})(?:{_STRICT_FILLER})*"
        if re.fullmatch(pattern, name.lower()):
            return split
    return None
