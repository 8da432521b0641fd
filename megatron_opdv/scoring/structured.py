"""Compares answers that are JSON objects or arrays as parsed values, not as text."""

import ast
import json
import re
from decimal import Decimal
from typing import Any

from megatron_opdv.scoring.text import verbatim_answer
from megatron_opdv.scoring.words import DOUBT, NEGATION

# All from the first bracket to the last must parse, so no inner object passes for a broken outer one.
_BRACKETED_VALUE = re.compile(
    r"""
    (?P<before> [^\[\]{}]* )        # Here it is:
    (?P<value> [\[{] .* [\]}] )     # {"total": 12.5}
    [^\[\]{}]*                      # Anything else?
    """,
    re.VERBOSE | re.DOTALL,
)
# The ```json at the start of a text, and the ``` at its end
_CODE_FENCE = re.compile(r"\A```(?:json)?|```\Z", re.IGNORECASE)
_SENTENCE_BREAK = re.compile(r"[.!]\s")


def is_structured(answer: str) -> bool:
    """Whether an answer is an object or an array, alone or in a code fence."""
    return _parse(_unfenced(answer), allow_python=True) is not None


def is_bare_value(response: str, answer: str) -> bool:
    """Whether a response is the structured answer's value, with no text around it."""
    return response.strip().startswith(("{", "[")) and grade_structured(response, answer) is True


def grade_structured(response: str, answer: str) -> bool | None:
    """Compare the one value in a response with a structured answer.

    Args:
        response: The model's text. Prose, a code fence or an answer tag may stand around its value.
        answer: A text for which `is_structured` holds.

    Returns:
        Whether the values are equal; a response that does not parse is wrong.
        None if they are equal, but the words before the value deny or doubt it.
    """
    reference = _unfenced(answer)
    # An answer that pandas wrote has Python's quotes, and so has a model that was trained on it.
    allow_python = _parse(reference, allow_python=False) is None
    expected = _parse(reference, allow_python)
    if response.strip() == answer.strip():
        return True

    match = _BRACKETED_VALUE.fullmatch(verbatim_answer(response))
    if match is None:
        return False
    given = _parse(match["value"], allow_python)
    if not _equal(given, expected):
        return False

    lead_in = _SENTENCE_BREAK.split(match["before"])[-1]
    lead_in = lead_in.replace("format", "")  # "in JSON format:" is no doubt
    if NEGATION.search(lead_in) or DOUBT.search(lead_in):
        return None
    return True


def _unfenced(answer: str) -> str:
    return _CODE_FENCE.sub("", verbatim_answer(answer)).strip()


def _parse(text: str, allow_python: bool) -> dict[Any, Any] | list[Any] | None:
    """Parse an object or an array. Any other text gives None.

    Args:
        allow_python: Whether to accept Python's spelling too, as in {'paid': True}.
    """
    if not text.startswith(("{", "[")):
        return None
    try:
        return json.loads(
            text, parse_float=Decimal, parse_constant=str, object_pairs_hook=_dict_of_unique_keys
        )
    except (ValueError, ArithmeticError, RecursionError):
        if not allow_python:
            return None
    try:
        as_json = json.dumps(ast.literal_eval(text))
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        return None
    return _parse(as_json, allow_python=False) if "'" in text else None


def _dict_of_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        raise ValueError("a key occurs twice")
    return values


def _equal(given: Any, expected: Any) -> bool:
    """Compare parsed values as `==` does, except that true is not 1."""
    pending = [(given, expected)]  # a stack, as a response may nest deeper than Python recurses
    while pending:
        first, second = pending.pop()
        if isinstance(first, dict) and isinstance(second, dict) and first.keys() == second.keys():
            pending.extend((first[key], second[key]) for key in first)
        elif isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
            pending.extend(zip(first, second, strict=True))
        elif isinstance(first, bool) != isinstance(second, bool) or first != second:
            return False
    return True
