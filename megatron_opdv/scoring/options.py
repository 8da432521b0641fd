"""Reads the options of a multiple-choice question from its text.

A `problem` is that text. A "label" is a match of `_OPTION_LABEL`, such as "A." or "(B)".
"""

import re
from string import ascii_uppercase

from megatron_opdv.scoring.text import normalize

_OPTION_LABEL = re.compile(
    r"""
    (?: ^ | (?<=[\s?:;,。]) )
    (?: [(\[] (?P<bracketed>[A-Z]) [)\]] [.:]?          # "(A)", "[A]:"
      | (?P<bare>[A-Z]) (?: [):、] | \.(?![A-Z]\.) )    # "A)", "A:", "A.", but not "A.M."
    )
    """,
    re.VERBOSE,
)


def list_options(problem: str) -> dict[str, str]:
    """Find the options that a problem lists as "A. red", "(A) red" and the like.

    Returns:
        Each option's text by its letter. It is empty if the problem lists fewer than two.
    """
    text = normalize(problem)
    labels = list(_OPTION_LABEL.finditer(text))
    # Options on lines of their own go first: their texts may hold "plan B." or "J. Smith".
    at_line_start = [label for label in labels if label.start() == 0 or text[label.start() - 1] == "\n"]
    return _last_list(text, at_line_start) or _last_list(text, labels)


def _last_list(text: str, labels: list[re.Match[str]]) -> dict[str, str]:
    """Return the options of the last sequence of two or more labels that each have some text."""
    for sequence in reversed(_alphabetical_sequences(labels)):
        ends = [label.start() for label in sequence[1:]]
        ends.append(len(text))
        options = {}
        for letter, label, end in zip(ascii_uppercase, sequence, ends, strict=False):
            following = text[label.end() : end].strip()
            options[letter] = following.partition("\n")[0]
        if len(options) > 1 and all(options.values()):
            return {letter: option.strip(" ,;") for letter, option in options.items()}
    return {}


def _alphabetical_sequences(labels: list[re.Match[str]]) -> list[list[re.Match[str]]]:
    """Group labels into sequences A, B, C and so on. A label that is out of turn is skipped."""
    sequences: list[list[re.Match[str]]] = []
    for label in labels:
        letter = label["bracketed"] or label["bare"]
        if letter == "A":
            sequences.append([label])
        elif sequences and ascii_uppercase.index(letter) == len(sequences[-1]):
            sequences[-1].append(label)
    return sequences
