"""Notices that the rows ask for a JSON object, and whether the starting model keeps to its keys.

A "template" is that object's keys, each with the kind of its value. `row.problem` is a row's question.
"""

import logging
import re
from collections.abc import Sequence

from megatron_opdv.config.json_template import EXAMPLE, MAX_KEYS, Kind, Template, template_of
from megatron_opdv.data.types import Row
from megatron_opdv.scoring.structured import keys_of
from megatron_opdv.training.planning.data import TrainingData
from megatron_opdv.tuning.trial import Ask

log = logging.getLogger(__name__)

_ROWS_ASKED = 8
_HELD_OUT_ROWS_READ = 100
_MIN_SHARE_WITH_KEYS = 0.75  # of the model's own responses, for them to be worth learning from
_JSON = re.compile(r"\bjson\b", re.IGNORECASE)
# {"total": <number>, "date": "..."}, where it is the question's only bracket
_FLAT_EXAMPLE = re.compile(r"[^{}\[\]]* \{ (?P<members> [^{}\[\]]+ ) \} [^{}\[\]]*", re.VERBOSE)
_MEMBER = re.compile(r'"(?P<key>[^"\\\n]+)"\s*:\s*(?P<value>"[^"]*"|[^,]*)')
_NUMBER = re.compile(r"<?(?:-?\d|number|int|float|amount)", re.IGNORECASE)
_BOOLEAN = re.compile(r"<?(?:true|false|bool)", re.IGNORECASE)
# the keys "total", "shop" and "date"
_KEY_LIST = re.compile(r'\b(?:keys?|fields?):?\s+(?P<keys>(?:"[^"\\\n]+"(?:,? and |, ?)?)+)', re.IGNORECASE)
_QUOTED = re.compile(r'"([^"]+)"')


def find_template(rows: Sequence[Row], data: TrainingData) -> Template | None:
    """Return the template of the object that all these training rows ask for, or None if there is none.

    It is that of their answers; else that of the held-out rows' answers, whose values are not used; else the
    one that their questions give.
    """
    answers = [row.answer for row in rows if row.answer]
    if not answers and data.held_out:
        indices = sorted(data.held_out.lengths)[:_HELD_OUT_ROWS_READ]
        held_out = [data.held_out.rows[index] for index in indices]
        # Their answers say nothing of the training rows unless they ask the same.
        problems = {row.problem for row in held_out}
        if len({row.problem for row in rows} | problems) == 1:
            answers = [row.answer for row in held_out if row.answer]
    if answers:
        return _template_of_answers(answers)

    first, *others = [template_in_question(row.problem) for row in rows]
    if first and all(other == first for other in others):
        return first
    if any(_JSON.search(row.problem) for row in rows):
        log.warning(
            "the question asks for JSON, but its keys are not clear, so the teacher's responses are learned "
            "as they are. For fixed keys, pass a --json-template such as %s.",
            EXAMPLE,
        )
    return None


def template_in_question(problem: str) -> Template | None:
    """Return the template that a question for JSON gives, as one flat example or as a list of quoted keys."""
    if not _JSON.search(problem):
        return None
    example = _FLAT_EXAMPLE.fullmatch(problem)
    key_list = _KEY_LIST.search(problem)
    template: Template = {}
    if example:
        template = {
            member["key"]: _kind_of(member["value"]) for member in _MEMBER.finditer(example["members"])
        }
    elif key_list and not re.search(r"[{\[]|\b(?:lists?|arrays?)\b", problem):
        template = dict.fromkeys(_QUOTED.findall(key_list["keys"]), "text")
    is_usable = 1 <= len(template) <= MAX_KEYS and all(key.isprintable() for key in template)
    return template if is_usable else None


def keeps_to(template: Template, rows: Sequence[Row], limit: int, ask_student: Ask) -> bool:
    """Whether most of the starting model's responses to a few of the rows have just the template's keys."""
    replies = ask_student(rows[:_ROWS_ASKED], limit).values()
    with_keys = sum(keys_of(reply.text) == template.keys() for reply in replies)
    log.info(
        "%d of %d responses of the starting model have the keys that are asked for.", with_keys, len(replies)
    )
    return with_keys >= _MIN_SHARE_WITH_KEYS * len(replies)


def _template_of_answers(answers: Sequence[str]) -> Template | None:
    """Return the template that most of the answers have, if all have its keys. Some values may be null."""
    templates = [template for template in map(template_of, answers) if template]
    if not templates:
        return None
    first = templates[0]
    if 2 * templates.count(first) <= len(answers):
        return None
    return first if all(keys_of(answer) == first.keys() for answer in answers) else None


def _kind_of(placeholder: str) -> Kind:
    """Return the kind of value that an example shows after a colon, such as `"..."`, `0.00` or `<number>`."""
    if _NUMBER.match(placeholder):
        return "number"
    if _BOOLEAN.match(placeholder):
        return "boolean"
    return "text"
