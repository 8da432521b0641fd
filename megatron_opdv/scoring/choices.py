"""Which option a response chose, in English or Chinese.

An option counts only where it is a whole statement: after "the answer is", on the first or the last line,
or at the end of the only sentence. One that is merely mentioned never counts, as it may be a step of the
working. A wrong letter is a fault and an unread response is not: leave rarer forms to the judge.
"""

import re
from collections.abc import Mapping

from megatron_opdv.scoring.text import marks_as_declarations, plain
from megatron_opdv.scoring.words import DOUBT, NEGATION, SECOND_THOUGHT

_MARKUP = re.compile(r'[*_`$"]')
# "The answer is" must open its clause: what stands before it, as in "Some say", may change its meaning.
_CLAUSE_START = (
    r"(?:^|(?<=[.,;:!。\n])|(?<=<answer>)|\b(?:so|thus|therefore|hence|but|I think)\b)[^\w\n]{0,8}"
)
_ENGLISH = (
    r"(?:(?:the|my|final|correct|best|right) )*(?:answer|(?<=[a-z] )(?:option|choice))(?: is\b:?| ?[:\n]| - )"
    r"|I (?:choose|select|pick)\b"
)
_CHINESE = (
    r"(?:所以|因此|故|我|应该?|正确的?|最佳|最终)*(?:答案\]?[是为]?:?|选项[是为]:?|选择?(?=[ (]*[A-Z]))"
)
_DECLARATION = re.compile(rf"(?:{_CLAUSE_START}(?:{_ENGLISH}|{_CHINESE})|<answer>)\s*", re.IGNORECASE)
_SUBJECT = re.compile(r"(?i)(?:I think )?(?:(?P<it>it)|this|the [\w ]+?)(?: is| are|'s) |\w*?是")
_END_OF_STATEMENT = r"(?=[ .。}]*(?:\n|\Z)|[.,;] |。|,? ?(?:because|since|因为))"
_SENTENCE_BREAK = re.compile(r"[.!?] |[。\n]")
_CLAUSE_BREAK = re.compile(r"[.!?] |[,;:。\n]")


def extract_choice(response: str, options: Mapping[str, str]) -> str | None:
    """Read which option a response chose.

    Args:
        response: The model's text. Its thinking is ignored.
        options: Each option's text by its key, such as `{"A": "red", "B": "blue"}`.

    Returns:
        The key, or None if the response chose no option, several, or unclearly.
    """
    texts = {key: _MARKUP.sub("", plain(str(text))).strip(" .。") for key, text in options.items() if key}
    text = _MARKUP.sub("", marks_as_declarations(response)).strip()
    if key := _whole_option(text, texts):
        return key

    if declarations := list(_DECLARATION.finditer(text)):
        last = declarations[-1]  # models correct themselves
        if _is_qualified(text[: last.end()].rstrip(": \n")):
            return None
        statement = text[last.end() :]
        return (
            _whole_option(statement, texts)
            or _opening_letter(statement, texts, declared=True)
            or _predicate(statement, texts)
        )
    return _opening_letter(text, texts) or _closing_letter(text, texts) or _predicate(text, texts)


def _letter_pattern(key: str, option: str) -> str:
    """Matches "B", "(B)", "Option B", "B. blue" and "B is correct"."""
    letter = rf"(?i:option |选项)?[(\[]?{re.escape(key)}[)\]]?"
    own_text = rf"[ .:,、-]*\(?(?i:{re.escape(option)})\)?"
    return rf"{letter}(?:{own_text})??(?: is correct| is the (?:correct|best) answer)?"


def _whole_option(text: str, texts: dict[str, str]) -> str | None:
    """The option that is all of `text`, by its letter or by its own text."""
    text = text.strip(" \n.。")
    patterns = {key: _letter_pattern(key, option) for key, option in texts.items()}
    keys = [key for key in texts if re.fullmatch(patterns[key], text)]
    if not keys and len(text) > 1:  # before a lower-case letter, as "(a)" may be another option's text
        keys = [key for key in texts if texts[key] == text]
    if not keys:
        keys = [key for key in texts if re.fullmatch(patterns[key], text, re.IGNORECASE)]
        keys += [key for key in texts if text and _without_article(texts[key]) == _without_article(text)]
    return keys[0] if len(set(keys)) == 1 else None


def _opening_letter(text: str, texts: dict[str, str], declared: bool = False) -> str | None:
    """The option whose letter opens `text` as a statement of its own, if the rest stands by it."""
    for key, option in texts.items():
        match = re.match(_letter_pattern(key, option) + _END_OF_STATEMENT, text)
        if not match:
            continue
        rest = text[match.end() :]
        # In "A. Lincoln is shown" it is no label. A label goes on with its option's text, which may be cut.
        line = rest.partition("\n")[0].strip(" .。").casefold()
        is_label = option.casefold() in line or option.casefold().startswith(line)
        if (declared or is_label) and _stands_by(key, rest, texts):
            return key
    return None


def _closing_letter(text: str, texts: dict[str, str]) -> str | None:
    """The option whose letter is the last line, unless that line is an item of a list."""
    *earlier, last = text.split("\n")
    if not earlier or _is_qualified(earlier[-1].rstrip(":")):
        return None
    if re.search(r"(?im)^[(\[ -]*[A-Z](?:[.:)\]]|$)|(?:options|choices):$", "\n".join(earlier)):
        return None
    return _opening_letter(last, texts)


def _predicate(text: str, texts: dict[str, str]) -> str | None:
    """The option that ends a lone sentence such as "The car is blue."."""
    text = text.rpartition("而")[2] if text.startswith("不是") else text  # "not this, but that"
    subject = _SUBJECT.match(text)
    if not subject or _is_qualified(subject[0]):
        return None
    predicate = text[subject.end() :].rstrip(".。的")
    key = _whole_option(predicate, texts)
    if key is None:
        return None
    # A number may be a step of the working, and in "The centre is C" the letter names a point.
    if _without_article(predicate) == _without_article(texts[key]):
        return None if re.search(r"\d|^[A-Za-z]$", predicate) else key
    return key if subject["it"] or (texts[key] and texts[key] in predicate) else None


def _is_qualified(before: str) -> bool:
    """Whether the words before a statement deny it, or only suppose it."""
    sentence = _SENTENCE_BREAK.split(before)[-1]
    clause = _CLAUSE_BREAK.split(before)[-1]
    return bool(DOUBT.search(sentence) or NEGATION.search(clause))


def _stands_by(key: str, rest: str, texts: dict[str, str]) -> bool:
    """Whether the text after a choice leaves it standing: it denies only other options, and backs none."""
    if SECOND_THOUGHT.search(rest):
        return False
    for clause in _CLAUSE_BREAK.split(rest):
        named = {other for other, option in texts.items() if _mentions(clause, other, option)}
        if NEGATION.search(clause):
            if key in named or not named:
                return False
        elif named - {key}:
            return False
    return True


def _mentions(clause: str, key: str, option: str) -> bool:
    names = [re.escape(key), f"(?i:{re.escape(_without_article(option))})"] if option else [re.escape(key)]
    return any(re.search(rf"(?<![0-9A-Za-z]){name}(?![0-9A-Za-z])", clause) for name in names)


def _without_article(text: str) -> str:
    return re.sub(r"^(?:the|an?) ", "", text.casefold())
