"""--json-template: an example of the JSON object that every answer is, such as {"total": 0, "date": ""}.

Only its keys, their order and the kinds of their values count.
"""

import json
from typing import Any, Literal

from megatron_opdv.errors import UserError

type Kind = Literal["text", "number", "boolean"]
type Template = dict[str, Kind]  # the kind of each key's value, in the answer's order

EXAMPLE = """'{"total": 0, "date": ""}'"""
MAX_KEYS = 64

_KINDS: dict[type, Kind] = {str: "text", int: "number", float: "number", bool: "boolean"}
_BLANKS: dict[Kind, Any] = {"text": "", "number": 0, "boolean": False}


def parse_template(text: str) -> Template:
    """Return the template that the flag's value gives. Raises UserError if it gives none."""
    template = template_of(text)
    if template is None:
        raise UserError(
            f"--json-template must be a JSON object of 1 to {MAX_KEYS} keys, whose values are texts, numbers "
            f"or booleans, as in {EXAMPLE}. For lists or inner objects, use --method seq-kd."
        )
    return template


def template_of(text: str) -> Template | None:
    """Return the template of a JSON object; None for any other text, or if a value is of no `Kind`."""
    try:
        example = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(example, dict) or not 1 <= len(example) <= MAX_KEYS:
        return None
    if not all(key.isprintable() and type(value) in _KINDS for key, value in example.items()):
        return None
    return {key: _KINDS[type(value)] for key, value in example.items()}


def blank_answer(template: Template) -> str:
    """Return the template as a value of the flag."""
    return json.dumps({key: _BLANKS[kind] for key, kind in template.items()}, ensure_ascii=False)
