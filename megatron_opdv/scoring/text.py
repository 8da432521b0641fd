"""Finds the part of a response that holds its answer, and removes its markup."""

import re
import unicodedata

_ASCII_PUNCTUATION = str.maketrans("’‘“”【】−", "''\"\"[]-")

# \text{red}, \mathrm{B}
_LATEX_TEXT_COMMAND = re.compile(r"\\(?:text|math)[a-z]*\s*\{([^{}]*)\}")
# \( and \[ with the space after them, \) and \] with the space before them
_LATEX_MATH_DELIMITER = re.compile(r"\\[(\[] ?| ?\\[)\]]")
# The thin space in "5\,kg", and the like
_LATEX_SPACE = re.compile(r" ?\\[,;! ] ?")
# 90^\circ, 90^{\circ}
_LATEX_DEGREES = re.compile(r"\^(?:\{\\circ\}|\\circ)")
# What lies between the two answers of "\boxed{A} or \boxed{B}"
_BETWEEN_TWO_BOXES = re.compile(r"\}[$ ]*(?:or|and|,|或)[$ ]*\\boxed\{")
# <|im_end|>, <end_of_utterance>, </s>
_SPECIAL_TOKEN = re.compile(r"<\|\w+\|>|<end_of_utterance>|</s>")

# Each alternative has one group, which holds the answer.
_MARKED_ANSWER = re.compile(
    r"""
      <answer> ( (?:(?!<answer>).)*? ) (?:</answer>|\Z)         # <answer>B</answer>; the end may be cut off
    | \\(?:boxed|fbox) \s* \{ ( (?:[^{}]|\{[^{}]*\})* ) \}      # \boxed{B}, \boxed{\frac{1}{2}}
    | <\|begin_of_box\|> ([^<]*) <\|end_of_box\|>               # <|begin_of_box|>B<|end_of_box|>
    """,
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)


def normalize(text: str) -> str:
    """Replace full-width letters and curly quotes, collapse white space, and drop blank lines."""
    text = unicodedata.normalize("NFKC", text).translate(_ASCII_PUNCTUATION)
    lines = [line for line in text.splitlines() if line.strip()]
    return "\n".join(" ".join(line.split()) for line in lines)


def visible_text(response: str) -> str:
    """Return the normalized text after the thinking, without LaTeX's formatting.

    It is empty if the thinking is unfinished. Two boxed answers in a row become one box, "A or B".
    """
    text = _after_thinking(normalize(response))
    text = _LATEX_TEXT_COMMAND.sub(r"\1", text)
    text = _LATEX_MATH_DELIMITER.sub("`", text)
    text = _LATEX_SPACE.sub(" ", text)
    text = _LATEX_DEGREES.sub("°", text)
    return _BETWEEN_TWO_BOXES.sub(" or ", text)


def answer_text(response: str) -> str:
    """Return a response's last tagged or boxed answer, or all of its visible text if it has none."""
    return _last_marked_answer(visible_text(response))


def verbatim_answer(response: str) -> str:
    """Like `answer_text`, but keep every character of the answer as it was written."""
    return _last_marked_answer(_after_thinking(response))


def with_answer_tags(response: str) -> str:
    """Strip a response's thinking, LaTeX formatting and special tokens, and mark its answers in one way.

    Each tagged or boxed answer becomes `<answer>`, its text and a line break, with no closing tag.
    """

    def as_tag(match: re.Match[str]) -> str:
        content = "".join(match.groups("")).strip()
        return f" <answer>{_last_marked_answer(content)}\n"

    text = _MARKED_ANSWER.sub(as_tag, visible_text(response))
    return _SPECIAL_TOKEN.sub("", text)


def _after_thinking(text: str) -> str:
    """Return the text after the last `</think>`, up to any `<think>` that is never closed."""
    after_last_thought = text.rpartition("</think>")[2]
    return after_last_thought.partition("<think>")[0]


def _last_marked_answer(text: str) -> str:
    """Return the content of the last answer tag or box that is not empty, or else the whole text."""
    for _ in range(2):  # a box may stand inside a tag
        for groups in _MARKED_ANSWER.findall(text):
            content = "".join(groups).strip()
            if content:
                text = content
    return _SPECIAL_TOKEN.sub("", text).strip()
