"""Compares answers that are JSON objects or arrays as parsed values, not as text.

Such an answer is called "structured".
"""

import ast
import json
import re
from collections.abc import Sequence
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

type _Fields = dict[tuple[str, ...], Any]  # an object's values, by the keys that lead to each


def is_structured(answer: str) -> bool:
    """Whether an answer is an object or an array, alone or in a code fence."""
    return _parse(_unfenced(answer), allow_python=True) is not None


def is_bare_value(response: str, answer: str) -> bool:
    """Whether a response is the structured answer's value, with no text around it."""
    return response.strip().startswith(("{", "[")) and grade_structured(response, answer) is True


def keys_of(response: str) -> set[str] | None:
    """Return the keys of the one JSON object in a response, or None if it holds no such object."""
    match = _BRACKETED_VALUE.fullmatch(verbatim_answer(response))
    value = _parse(match["value"], allow_python=False) if match else None
    return set(value) if isinstance(value, dict) else None


def grade_structured(response: str, answer: str) -> bool | None:
    """Compare the one value in a response with a structured answer.

    Args:
        response: The model's text. Prose, a code fence or an answer tag may stand around its value.
        answer: A text for which `is_structured` holds.

    Returns:
        Whether the values are equal; a response that does not parse is wrong.
        None if they are equal, but the words before the value deny or doubt it.
    """
    if response.strip() == answer.strip():
        return True
    expected, given, is_doubted = _values(response, answer)
    if not _equal(given, expected):
        return False
    return None if is_doubted else True


def grade_fields(response: str, answers: Sequence[str]) -> dict[str, bool]:
    """Score each field of an answer that is a JSON object on its own.

    A field of an inner object is named as in "address.city". An array is one field. Keys that only the
    response has are ignored. If the response does not parse, or doubts its value, every field is wrong.

    Args:
        response: The model's text.
        answers: The accepted answers. The first that is an object names the fields.

    Returns:
        For each field, whether the response gives one of the answers' values. Empty if none is an object.
    """
    verdicts: dict[tuple[str, ...], bool] = {}
    for answer in filter(is_structured, answers):
        expected, given, is_doubted = _values(response, answer)
        expected_fields = _fields(expected)
        given_fields = {} if is_doubted else _fields(given)
        verdicts = verdicts or dict.fromkeys(expected_fields, False)
        for keys in verdicts.keys() & expected_fields.keys() & given_fields.keys():
            verdicts[keys] |= _equal(given_fields[keys], expected_fields[keys])

    by_name: dict[str, bool] = {}
    for keys, is_right in verdicts.items():
        name = ".".join(keys).encode(errors="replace").decode()  # JSON allows lone surrogates; logs do not
        by_name[name] = is_right and by_name.get(name, True)  # a key may itself hold a dot
    return by_name


def _values(response: str, answer: str) -> tuple[Any, Any, bool]:
    """Parse a structured answer, and the one value in a response.

    Returns:
        The answer's value; the response's, or None if it has none; and whether the words before that deny
        or doubt it.
    """
    reference = _unfenced(answer)
    # An answer that pandas wrote has Python's quotes, and so has a model that was trained on it.
    allow_python = _parse(reference, allow_python=False) is None
    expected = _parse(reference, allow_python)
    match = _BRACKETED_VALUE.fullmatch(verbatim_answer(response))
    if match is None:
        return expected, None, False
    lead_in = _SENTENCE_BREAK.split(match["before"])[-1]
    lead_in = lead_in.replace("format", "")  # "in JSON format:" is no doubt
    is_doubted = bool(NEGATION.search(lead_in) or DOUBT.search(lead_in))
    return expected, _parse(match["value"], allow_python), is_doubted


def _fields(value: Any) -> _Fields:
    """Flatten a parsed JSON object: return each leaf value by its path of keys, in the object's order.

    An array is one leaf. Any value but an object gives an empty result.
    """
    fields: _Fields = {}
    pending: list[tuple[tuple[str, ...], Any]] = [((), value)]  # a stack, as in `_equal`
    while pending:
        keys, inner = pending.pop()
        if isinstance(inner, dict) and inner:
            pending.extend(((*keys, key), inner[key]) for key in reversed(inner))
        elif keys:
            fields[keys] = inner
    return fields


def _unfenced(answer: str) -> str:
    """Return an answer without any thinking, answer tag or box, or Markdown code fence around it."""
    return _CODE_FENCE.sub("", verbatim_answer(answer)).strip()


def _parse(text: str, allow_python: bool) -> dict[Any, Any] | list[Any] | None:
    """Parse an object or an array. Any other text gives None.

    Args:
        allow_python: Whether to accept Python's spelling too, as in {'paid': True}.
    """
    if not text.startswith(("{", "[")):
        return None
    try:
        # Decimal compares fractions exactly, and NaN is kept as text so that it equals itself.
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
    # Text with no single quote is not Python's spelling, but broken JSON.
    return _parse(as_json, allow_python=False) if "'" in text else None


def _dict_of_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object from its keys and values, and raise ValueError if a key occurs twice."""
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
