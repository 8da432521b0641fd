"""The part of a response that holds its answer, without markup."""

import re
import unicodedata

_LATEX_WRAPPER = re.compile(r"\\(?:text|math)[a-z]*\s*\{([^{}]*)\}")
_MARKED = re.compile(
    r"<answer>((?:(?!<answer>).)*?)(?:</answer>|\Z)"
    r"|\\(?:boxed|fbox)\s*\{((?:[^{}]|\{[^{}]*\})*)\}"
    r"|<\|begin_of_box\|>([^<]*)<\|end_of_box\|>",
    re.IGNORECASE | re.DOTALL,
)
_EITHER_BOX = re.compile(r"\}[$ ]*(?:or|and|,|或)[$ ]*\\boxed\{")  # two boxes that offer two answers
_SPECIAL_TOKEN = re.compile(r"<\|\w+\|>|<end_of_utterance>|</s>")


def plain(text: str) -> str:
    """One form for full-width letters, quotes and white space; line breaks stay."""
    text = unicodedata.normalize("NFKC", text).translate(str.maketrans("’‘“”【】−", "''\"\"[]-"))
    return "\n".join(" ".join(line.split()) for line in text.splitlines() if line.strip())


def visible_text(response: str) -> str:
    """All that follows the thinking, with LaTeX's spaces gone. Unfinished thinking is empty."""
    text = plain(response).rpartition("</think>")[2].partition("<think>")[0]
    text = _LATEX_WRAPPER.sub(r"\1", text)
    text = re.sub(r" ?\\[,;! ] ?", " ", re.sub(r"\\[(\[] ?| ?\\[)\]]", "`", text))
    return _EITHER_BOX.sub(" or ", re.sub(r"\^\{?\\circ\}?", "°", text))


def answer_text(response: str) -> str:
    """The last tagged or boxed answer, else all of the visible text."""
    text = visible_text(response)
    for _ in range(2):  # a box may stand inside a tag
        marked = [inner for groups in _MARKED.findall(text) if (inner := "".join(groups).strip())]
        text = marked[-1] if marked else text
    return _SPECIAL_TOKEN.sub("", text).strip()


def after_marks(response: str) -> str:
    """The visible text after the last tagged or boxed answer; empty if there is none."""
    text = visible_text(response)
    ends = [match.end() for match in _MARKED.finditer(text)]
    return _SPECIAL_TOKEN.sub("", text[ends[-1] :]) if ends else ""
