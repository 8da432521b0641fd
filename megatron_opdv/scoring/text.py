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
    text = _after_thinking(plain(response))
    text = _LATEX_WRAPPER.sub(r"\1", text)
    text = re.sub(r" ?\\[,;! ] ?", " ", re.sub(r"\\[(\[] ?| ?\\[)\]]", "`", text))
    return _EITHER_BOX.sub(" or ", re.sub(r"\^(?:\{\\circ\}|\\circ)", "°", text))


def answer_text(response: str) -> str:
    """The last tagged or boxed answer, else all of the visible text."""
    return _last_marked(visible_text(response))


def marks_as_declarations(response: str) -> str:
    """The visible text, with each tagged or boxed answer written as `<answer>`, its text and a line break."""

    def declare(match: re.Match[str]) -> str:
        inner = "".join(match.groups("")).strip()
        return f" <answer>{_last_marked(inner)}\n"

    return _SPECIAL_TOKEN.sub("", _MARKED.sub(declare, visible_text(response)))


def verbatim_answer(response: str) -> str:
    """Like `answer_text`, but with every character of the answer as it was written."""
    return _last_marked(_after_thinking(response))


def _after_thinking(text: str) -> str:
    return text.rpartition("</think>")[2].partition("<think>")[0]


def _last_marked(text: str) -> str:
    for _ in range(2):  # a box may stand inside a tag
        marked = [inner for groups in _MARKED.findall(text) if (inner := "".join(groups).strip())]
        text = marked[-1] if marked else text
    return _SPECIAL_TOKEN.sub("", text).strip()
