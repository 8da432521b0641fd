"""A record's accepted answers. A bad one raises ValueError.

A record is one row as its file holds it, and `fields` are its filled columns under their known names.
"""

import json
import re
import reprlib
from typing import Any

from megatron_opdv.data.records.columns import NAMES, NESTED_ANSWERS, Fields, is_blank
from megatron_opdv.data.records.question import checked_text, parse_literal
from megatron_opdv.data.types import JsonNumber

MAX_ANSWERS = 1000


def read_answers(fields: Fields, reply: Any) -> list[str]:
    """Return the record's distinct accepted answers as text; none if it has no answer.

    Args:
        fields: The record's columns. A column for one answer is preferred to `answers`.
        reply: The chat's final reply, or None. It is the answer if no column such as `answer` is filled.
    """
    value = _single_answer(fields, reply)
    if value is None:
        value = _parse_answers_column(fields.get("answers"))
    elif _is_list_of(value, dict):
        value = _to_json(value)  # one answer, such as a receipt's lines; `answers` lists alternatives
    elif _is_list_of(value, int, float) and len(value) > 1:
        raise ValueError(
            f"`answer` is {reprlib.repr(value)}: if that is one answer, write it as text; "
            "if each number is right, name the column `answers`"
        )
    answers = value if isinstance(value, list) else [value]
    if len(answers) > MAX_ANSWERS:
        raise ValueError(f"the row has {len(answers):,} answers; the limit is {MAX_ANSWERS:,}")
    texts = [_to_text(answer) for answer in answers if not is_blank(answer)]
    return list(dict.fromkeys(texts))


def refuse_option_indices(answers: list[str], options: list[str]) -> None:
    """Raise ValueError if an answer to a multiple-choice question is a number that no option holds."""
    if not options:
        return
    for answer in answers:
        if not answer.isdecimal():
            continue
        if not any(answer in re.findall(r"\d+", option) for option in options):
            raise ValueError(
                f"the answer {answer} is no option, and may count from 0 or from 1; write its letter"
            )


def _single_answer(fields: Fields, reply: Any) -> Any:
    """Return the first that is filled of: a column for one answer, a nested answer, and the chat's reply."""
    candidates = [fields.get(name) for name in NAMES["answer"] if name != "answers"]
    for column, key in NESTED_ANSWERS.items():
        if isinstance(fields.get(column), dict):
            candidates.append(fields[column].get(key))
    candidates.append(reply)
    for candidate in candidates:
        if not is_blank(candidate):
            return candidate
    return None


def _is_list_of(value: Any, *item_types: type) -> bool:
    return isinstance(value, list) and all(isinstance(item, item_types) for item in value)


def _parse_answers_column(value: Any) -> Any:
    """Unwrap `answers` as a spreadsheet's cell, SQuAD ({"text": [...]}) or VQA ([{"answer": ...}]) has it."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            value = parse_literal(value)
        except ValueError:
            raise ValueError(
                f'`answers` must be a list like ["red", "crimson"], not {reprlib.repr(value)}'
            ) from None
    if isinstance(value, dict):
        value = value.get("text", value)
    if isinstance(value, list):
        return [item.get("answer", item) if isinstance(item, dict) else item for item in value]
    return value


def _to_text(answer: Any) -> str:
    """Return one answer as text: an object as JSON, a boolean in lower case, 3.0 as "3"."""
    if isinstance(answer, dict):
        return checked_text(_to_json(answer))
    if isinstance(answer, list | bytes):
        raise ValueError(f"an answer must be one text, number or object, not {reprlib.repr(answer)}")
    if isinstance(answer, bool):
        return str(answer).lower()
    if isinstance(answer, float) and answer.is_integer():
        answer = int(answer)
    return checked_text(str(answer))


def _to_json(value: Any) -> str:
    """Like `json.dumps`, but a decimal number stays as its file wrote it."""
    if isinstance(value, JsonNumber):
        return str(value)
    if isinstance(value, dict):
        members = [f"{_to_json(str(key))}: {_to_json(item)}" for key, item in value.items()]
        return "{" + ", ".join(members) + "}"
    if isinstance(value, list):
        items = [_to_json(item) for item in value]
        return "[" + ", ".join(items) + "]"
    return json.dumps(value, ensure_ascii=False, default=str)
