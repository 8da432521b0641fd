"""A record's accepted answers. A bad one raises ValueError."""

import ast
import json
import reprlib
from typing import Any

from megatron_opdv.data.records.columns import NAMES, NESTED_ANSWERS, is_blank
from megatron_opdv.data.records.question import checked_text
from megatron_opdv.data.types import JsonNumber

MAX_ANSWERS = 1000


def read_answers(fields: dict[str, Any], reply: Any) -> list[str]:
    nested = [fields[a].get(b) for a, b in NESTED_ANSWERS.items() if isinstance(fields.get(a), dict)]
    single = [fields.get(name) for name in NAMES["answer"] if name != "answers"]
    value = next((item for item in (*single, *nested, reply) if not is_blank(item)), None)
    if value is None:
        value = _from_answers(fields.get("answers"))
    elif isinstance(value, list) and all(isinstance(item, dict) for item in value):
        value = _as_json(value)  # such as a receipt's lines; `answers` lists alternatives
    elif isinstance(value, list) and len(value) > 1 and all(isinstance(each, int | float) for each in value):
        raise ValueError(
            f"`answer` is {reprlib.repr(value)}: if that is one answer, write it as text; "
            "if each number is right, name the column `answers`"
        )
    values = value if isinstance(value, list) else [value]
    if len(values) > MAX_ANSWERS:
        raise ValueError(f"the row has {len(values):,} answers; the limit is {MAX_ANSWERS:,}")
    return list(dict.fromkeys(_text(each) for each in values if not is_blank(each)))


def _from_answers(value: Any) -> Any:
    """A list as VQA, SQuAD or a spreadsheet's cell has it."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            value = ast.literal_eval(checked_text(value).strip())
        except (SyntaxError, ValueError, TypeError, MemoryError):
            raise ValueError(
                f'`answers` must be a list like ["red", "crimson"], not {reprlib.repr(value)}'
            ) from None
    if isinstance(value, dict):
        value = value.get("text", value)
    if isinstance(value, list):
        return [each.get("answer", each) if isinstance(each, dict) else each for each in value]
    return value


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return checked_text(_as_json(value))
    if isinstance(value, list | bytes):
        raise ValueError(f"an answer must be one text, number or object, not {reprlib.repr(value)}")
    if isinstance(value, bool):
        return str(value).lower()
    return checked_text(str(int(value) if isinstance(value, float) and value.is_integer() else value))


def _as_json(value: Any) -> str:
    """Like `json.dumps`, but a decimal number stays as its file wrote it."""
    if isinstance(value, JsonNumber):
        return str(value)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_json(str(key))}: {_as_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_as_json, value)) + "]"
    return json.dumps(value, ensure_ascii=False, default=str)
