"""Whether a response is right: the one rule behind `accuracy`, GRPO's reward and `opdv eval`."""

import json
import re
import unicodedata
from collections.abc import Iterable, Mapping
from decimal import Decimal
from itertools import pairwise
from string import ascii_uppercase
from typing import Any

from megatron_opdv.data.types import Row
from megatron_opdv.scoring.choices import extract_choice
from megatron_opdv.scoring.structured import grade_structured, is_bare_value, is_structured
from megatron_opdv.scoring.text import answer_text, plain
from megatron_opdv.scoring.words import DOUBT, NEGATION

_LABEL = re.compile(r"(?:^|(?<=[\s?:;,。]))(?:[(\[]([A-Z])[)\]][.:]?|([A-Z])(?:[):、]|\.(?![A-Z]\.)))")
_NUMBER = r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)"
_TOKEN = re.compile(rf"{_NUMBER}|[一-鿿]|(?:(?![一-鿿])[^\W\d_])+(?:'t)?|[+#<>=]")
_STATED = re.compile(r"(?i)(?:\banswer\**(?: is\b:?|:)|答案(?:是:?|为:?|:))[\s*]*([^\n]*)")
_IN_BRACKETS = re.compile(r"[$€£¥]?\([$€£¥]? ?(\d[\d,]*(?:\.\d+)?)\)")  # as accounts write a negative number
_UNITS = {"$": r"\b(usd|dollars?)\b", "€": r"\b(eur|euros?)\b", "£": r"\bgbp\b", "%": r"%|\bper ?cent\b"}
_SPELLED = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
_NUMERALS = {
    **{
        word: str(n)
        for n, word in enumerate((_SPELLED + "sixteen seventeen eighteen nineteen twenty").split())
    },
    **{word: str(n) for n, word in enumerate("零一二三四五六七八九十")},
    "两": "2",
}
_ARTICLES = {"a", "an", "the"}
_DOUBT = {"not", "no", "never", "or", "cannot", "can't", "isn't", "don't", "than", "不", "没", "非", "或"}
# Filler words around an answer, which never count as a second candidate.
_FILLER = (
    "a an the it its s this that there they is are was were be of in on at to has have says reads shows "
    "shown written appears seems looks like i see can think answer final image picture photo text word color "
    "colour colored 是 为 的 了 有 在 这 那 它 个 图 片 中 上 面 写 着 答 案 显 示 颜"
)
_FRAMING = set(_FILLER.split())
_LINKING_VERBS = {"is", "are", "s", "shows", "contains", "holds", "has", "see"}
_PREPOSITIONS = {"of", "in", "on", "at", "with", "from", "inside"}
_ASKS_FOR_TEXT = {"text", "written", "printed", "say", "says", "read", "name", "title", "transcribe"}
_SECOND_CLAUSE = re.compile(r"[.,;:!] |[\n/&]|\b(?:and|or|but|than|except)\b", re.IGNORECASE)


def list_options(problem: str) -> dict[str, str]:
    """The options that a problem lists as "A. red", "(A) red" and the like; empty when it lists none."""
    text = plain(problem)
    runs: list[list[re.Match[str]]] = []
    labels = list(_LABEL.finditer(text))
    # Options on lines of their own go first: their texts may hold "plan B." or "J. Smith".
    for candidates in ([m for m in labels if m.start() == 0 or text[m.start() - 1] == "\n"], labels):
        for label in candidates:
            letter = label[1] or label[2]
            if letter == "A":
                runs.append([label])
            elif runs and ascii_uppercase.index(letter) == len(runs[-1]):
                runs[-1].append(label)
        for run in reversed(runs):
            ends = [label.start() for label in run[1:]] + [len(text)]
            texts = [text[m.end() : end].strip().partition("\n")[0] for m, end in zip(run, ends, strict=True)]
            if len(run) > 1 and all(texts):
                return {key: value.strip(" ,;") for key, value in zip(ascii_uppercase, texts, strict=False)}
        runs = []
    return {}


def is_correct(response: str, answer: Any, problem: str = "") -> bool:
    """Score one response by the rule that training and `opdv eval` use.

    Args:
        response: The model's text.
        answer: The right answer: a text, an option's letter, or JSON. A value that is not text, such as a
            number, a dict or a list, stands for its JSON.
        problem: The question. If it lists options, the response is read as a choice among them.

    Returns:
        Whether the response gives that answer and no other. One that cannot be read is not correct.
    """
    if not isinstance(answer, str):
        answer = json.dumps(answer, ensure_ascii=False)
    return grade(response, answer, problem, list_options(problem)) is True


def solves(response: str, row: Row) -> bool | None:
    """Whether it gives one of the row's answers. None where the row has none."""
    return any(is_correct(response, answer, row.problem) for answer in row.answers) if row.answers else None


def grade(response: str, answer: str, problem: str, options: Mapping[str, str]) -> bool | None:
    """Right, wrong, or None where the rule cannot read one answer from the response."""
    if options and (key := extract_choice(answer, options)):
        choice = extract_choice(response, options)
        return None if choice is None else choice == key
    if is_structured(answer):
        return grade_structured(response, answer)
    if exact_match(response, answer):
        return True
    text = _with_hyphens_of(answer, _stated(response))
    if _other_unit(text, answer):
        return False
    if _IN_BRACKETS.fullmatch(plain(answer).strip(" .")):
        text = _IN_BRACKETS.sub(r" -\1", text)
    said, wanted, asked = _tokens(text), _essence(answer), _tokens(problem.replace("<image>", " "))
    if not said or not wanted:
        return None
    if wanted in (["yes"], ["no"]):
        return said[:1] == wanted if {"yes", "no"} & set(said) == {said[0]} else None
    if len(wanted) == 1 and _is_number(wanted[0]):
        number = _number_given(said, asked)
        return None if number is None else number == wanted[0]
    echo = _FRAMING | (set(asked) - _DOUBT - _alternatives(asked))
    for start in range(len(said) - len(wanted) + 1):
        if said[start : start + len(wanted)] == wanted:
            if set(said) - set(wanted) <= echo or _asserts(text, answer, asked, echo):
                return True
            return None
    news = [token for token in said if token not in echo]
    return False if len(news) <= len(wanted) + 1 and not _DOUBT & set(news) else None


def grade_any(response: str, answers: Iterable[str], problem: str, options: Mapping[str, str]) -> bool | None:
    """Right if it gives any of the accepted answers; None only if it can be read against none of them."""
    verdicts = {grade(response, answer, problem, options) for answer in answers} - {None}
    return any(verdicts) if verdicts else None


def same_answer(first: str, second: str, problem: str) -> bool:
    """Whether two responses agree: either would be right if the other's answer were the row's."""
    options = list_options(problem)
    return plain(first) == plain(second) or any(
        grade(response, other if is_structured(other) else _stated(other), problem, options)
        for response, other in ((first, second), (second, first))
    )


def _stated(response: str) -> str:
    text = answer_text(response)
    return (_STATED.findall(text) or [text])[-1]


def exact_match(response: str, answer: str) -> bool:
    """Whether the response is the answer alone, but for case, spacing, punctuation and a leading article."""
    if is_structured(answer):
        return is_bare_value(response, answer)
    response = _with_hyphens_of(answer, response)
    wanted = _essence(answer)
    return not _other_unit(response, answer) and (
        _essence(response) == wanted if wanted else bool(answer.strip()) and plain(response) == plain(answer)
    )


def _with_hyphens_of(answer: str, response: str) -> str:
    """Space the response's hyphens as the answer does, so that "555 -010" and "555-010" read alike."""
    answer = plain(answer).strip(" .")
    parts = re.split(r"(?<=[\w)]) ?[-‐–] ?(?=\w)", answer)
    if len(parts) == 1:
        return response
    pattern = " ?[-‐–] ?".join(map(re.escape, parts))
    return re.sub(pattern, lambda _: answer, plain(response), flags=re.IGNORECASE)


def _asserts(text: str, answer: str, asked: list[str], echo: set[str]) -> bool:
    """Whether `text` is one clause that names the answer, as "The card is the ace of hearts." names "ace".

    Only the first words of what the clause asserts count, so a response cannot be right for two answers
    by naming both. `echo` holds the words that add nothing to the question.
    """
    around = re.sub(re.escape(plain(answer)), "_", text, flags=re.IGNORECASE).strip()
    if any(pattern.search(around) for pattern in (_SECOND_CLAUSE, NEGATION, DOUBT)):
        return False
    wanted = _essence(answer)
    claim = _tokens(text)
    verb = next((index for index, token in enumerate(claim) if token in _LINKING_VERBS), None)
    if verb is not None:
        subject = claim[:verb]
        predicate = claim[verb + 1 :]
        claim = subject if set(predicate) <= echo - set(wanted) else predicate
    if claim and claim[0] in _ARTICLES:
        claim = claim[1:]
    if claim[: len(wanted)] != wanted:
        return False

    detail = claim[len(wanted) :]
    if not detail:
        return True
    # In a transcription or a name every word counts: "Bank of America" is not "Bank".
    is_name = not answer.islower() and not around.partition("_")[2].islower()
    if is_name or _ASKS_FOR_TEXT & set(asked):
        return False
    rivals = (_alternatives(asked) - _FRAMING) | _LINKING_VERBS
    return detail[0] in _PREPOSITIONS and not rivals & set(detail)


def _other_unit(response: str, answer: str) -> bool:
    """The response or the answer may leave the currency out, but they must not name different ones."""
    said, wanted = (
        {sign for sign, names in _UNITS.items() if re.search(names, plain(text), re.IGNORECASE)}
        | {sign for sign in plain(text) if unicodedata.category(sign) == "Sc"}
        for text in (response, answer)
    )
    return bool(said and wanted and not said & wanted)


def _tokens(text: str) -> list[str]:
    text = plain(text).casefold().replace("–", "-")
    if alone := _IN_BRACKETS.fullmatch(text.strip(" .")):
        text = f"-{alone[1]}"
    tokens = _TOKEN.findall(re.sub(r"-[$€£¥] ?(?=\d)", "-", text))
    return [_canonical(token) if _is_number(token) else token for token in tokens]


def _is_number(token: str) -> bool:
    return token[-1].isdecimal()


def _canonical(number: str) -> str:
    """1,000.50 is 1000.5. Leading zeros stay: they matter on a plate or a door."""
    number = number.replace(",", "")
    return f"{Decimal(number):f}".rstrip("0").rstrip(".") if "." in number else number


def _essence(text: str) -> list[str]:
    tokens = _tokens(text)
    if len(tokens) > 1 and tokens[0] in _ARTICLES and tokens[1].isalpha():
        tokens = tokens[1:]
    return [_NUMERALS.get(tokens[0], tokens[0])] if len(tokens) == 1 else tokens


def _number_given(said: list[str], asked: list[str]) -> str | None:
    # Beside digits, "one" is a pronoun and 一 a part of many words.
    vague = (
        {"one", "一"} if any(_is_number(t) or t in _NUMERALS.keys() - {"one", "一"} for t in said) else set()
    )
    said = [token if token in vague else _NUMERALS.get(token, token) for token in said]
    # A number repeated from the question with the word before it, as in "row 2", is no candidate.
    echoes = set(pairwise(asked))
    numbers = {
        token
        for previous, token in pairwise(["", *said])
        if _is_number(token)
        and not (
            (previous, token) in echoes and previous not in _FRAMING | _DOUBT and not _is_number(previous)
        )
    }
    if len(numbers) != 1:
        return None
    place = said.index(numbers.pop())
    return None if _DOUBT & {*said[max(0, place - 3) : place], *said[place + 1 : place + 2]} else said[place]


def _alternatives(asked: list[str]) -> set[str]:
    """The words around "or" in a question are its candidates: "Is it red or blue?"."""
    places = [i for i, token in enumerate(asked) if token in ("or", "或", "还")]
    return {token for i in places for token in asked[max(0, i - 1) : i + 4]}
