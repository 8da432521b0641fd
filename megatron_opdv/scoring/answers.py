"""Whether a response is right: the one rule behind `accuracy`, GRPO's reward and `opdv eval`.

A `problem` is a question's text, with any options that it lists. An "open" answer is free text, not a choice
among options, and a "structured" one is a JSON object or array.
"""

import json
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

from megatron_opdv.data.types import Row
from megatron_opdv.scoring.choices import extract_choice
from megatron_opdv.scoring.options import list_options
from megatron_opdv.scoring.sentences import grade_sentence
from megatron_opdv.scoring.structured import grade_fields, grade_structured, is_bare_value, is_structured
from megatron_opdv.scoring.text import answer_text, normalize
from megatron_opdv.scoring.tokens import ACCOUNTING_NEGATIVE, answer_tokens

_STATED_ANSWER = re.compile(
    r"""
    (?: \banswer \** (?: [ ]is\b:? | : )    # "answer is", "**Answer**:"
      | 答案 (?: 是:? | 为:? | : )
    )
    [\s*]*
    ([^\n]*)                                # the rest of the line
    """,
    re.VERBOSE | re.IGNORECASE,
)
# A hyphen or a dash, with a space on either side or without
_HYPHEN = " ?[-‐–] ?"
# One that joins two parts, as in "555-010" and "(02) - 555". A minus is none.
_JOINING_HYPHEN = re.compile(rf"(?<=[\w)]){_HYPHEN}(?=\w)")
# The other ways to write each unit's sign.
_UNIT_NAMES = {
    "$": re.compile(r"\b(usd|dollars?)\b", re.IGNORECASE),
    "€": re.compile(r"\b(eur|euros?)\b", re.IGNORECASE),
    "£": re.compile(r"\bgbp\b", re.IGNORECASE),
    "%": re.compile(r"%|\bper ?cent\b", re.IGNORECASE),
}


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
    """Whether a response gives one of the row's accepted answers. None if the row has no answer."""
    if not row.answers:
        return None
    return any(is_correct(response, answer, row.problem) for answer in row.answers)


def verdicts_of(response: str, row: Row) -> dict[str, Any]:
    """Return a response's `correct`, and where the row's answer is a JSON object its `fields`, to store."""
    verdicts: dict[str, Any] = {"correct": solves(response, row)}
    fields = grade_fields(response, row.answers)
    if fields:
        verdicts["fields"] = fields
    return verdicts


def grade(response: str, answer: str, problem: str, options: Mapping[str, str]) -> bool | None:
    """Compare a response with one answer: as a choice, as JSON, or as an open answer.

    Args:
        response: The model's text.
        answer: The right answer.
        problem: The question.
        options: The question's options by their letters. Empty for an open question.

    Returns:
        True or False, or None where no single answer can be read from the response.
    """
    right_choice = extract_choice(answer, options) if options else None
    if right_choice:
        choice = extract_choice(response, options)
        return None if choice is None else choice == right_choice
    if is_structured(answer):
        return grade_structured(response, answer)
    if exact_match(response, answer):
        return True

    text = _with_hyphens_of(answer, _stated_answer(response))
    if _units_conflict(text, answer):
        return False
    # If the answer writes a negative amount as "(12.50)", read the response's brackets as a minus too.
    if ACCOUNTING_NEGATIVE.fullmatch(normalize(answer).strip(" .")):
        text = ACCOUNTING_NEGATIVE.sub(r" -\1", text)
    return grade_sentence(text, answer, problem)


def grade_any(response: str, answers: Iterable[str], problem: str, options: Mapping[str, str]) -> bool | None:
    """Grade a response against each of a question's accepted answers, with the arguments of `grade`.

    Returns:
        True if the response gives any accepted answer. None if `grade` returns None for every one of
        them, as it could read no single answer from the response. False otherwise.
    """
    verdicts = {grade(response, answer, problem, options) for answer in answers}
    verdicts.discard(None)
    return any(verdicts) if verdicts else None


def same_answer(first: str, second: str, problem: str) -> bool:
    """Whether two responses to a problem agree: either is graded right with the other as the reference."""
    if normalize(first) == normalize(second):
        return True
    options = list_options(problem)
    for response, other in ((first, second), (second, first)):
        answer = other if is_structured(other) else _stated_answer(other)
        if grade(response, answer, problem, options):
            return True
    return False


def exact_match(response: str, answer: str) -> bool:
    """Whether the response is the answer alone, but for case, spacing, punctuation and a leading article."""
    if is_structured(answer):
        return is_bare_value(response, answer)
    response = _with_hyphens_of(answer, response)
    if _units_conflict(response, answer):
        return False
    expected = answer_tokens(answer)
    if expected:
        return answer_tokens(response) == expected
    # An answer such as "?" or "→" has no tokens, and is compared as it is written.
    return bool(answer.strip()) and normalize(response) == normalize(answer)


def _stated_answer(response: str) -> str:
    """Return what follows a response's last "the answer is", or else all of its answer text.

    `answer_text` first drops any thinking, and keeps only the last tagged or boxed answer if there is one.
    """
    text = answer_text(response)
    statements = _STATED_ANSWER.findall(text)
    return statements[-1] if statements else text


def _with_hyphens_of(answer: str, response: str) -> str:
    """Return the response with its hyphens spaced as the answer's, so "555 -010" and "555-010" read alike."""
    answer = normalize(answer).strip(" .")
    parts = _JOINING_HYPHEN.split(answer)
    if len(parts) == 1:
        return response
    any_spacing = _HYPHEN.join(map(re.escape, parts))
    return re.sub(any_spacing, lambda _: answer, normalize(response), flags=re.IGNORECASE)


def _units_conflict(response: str, answer: str) -> bool:
    """Whether the two name different currencies or units. Either may leave its unit out."""
    given = _units(response)
    expected = _units(answer)
    return bool(given and expected) and given.isdisjoint(expected)


def _units(text: str) -> set[str]:
    """Return the signs of the currencies that a text names, and "%" if it has a percentage."""
    text = normalize(text)
    named = {sign for sign, names in _UNIT_NAMES.items() if names.search(text)}
    currency_signs = {character for character in text if unicodedata.category(character) == "Sc"}
    return named | currency_signs
