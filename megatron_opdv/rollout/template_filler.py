"""Has a model fill in a JSON template, a field at a time, so that its answer always has the template's keys.

For each field the response is begun for the model, as in `{"total": "`, and the model goes on from there.
That beginning is the field's "opening". A "literal" is a value as JSON writes it.
"""

import json
import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from megatron_opdv.config.json_template import Kind, Template
from megatron_opdv.data.prompts import PromptBuilder
from megatron_opdv.errors import UserError
from megatron_opdv.rollout.protocol import Engine, Request, Response, Rollouts, Sampling

log = logging.getLogger(__name__)

type _Field = tuple[int, str]  # a request's index, and a key

# A model goes on after the value. So it first gets few tokens, and more only where the value has not ended.
_FIRST_TRY_TOKENS = 16
_UNREAD = "null"
_ROWS_BEFORE_WARNING = 16
# What may follow the colon, by the kind of value.
_LITERALS: dict[Kind, re.Pattern[str]] = {
    "text": re.compile(
        r"""
        (?P<literal> " (?: [^"\\\x00-\x1f] | \\["\\/bfnrt] | \\u[0-9a-fA-F]{4} )* " )
        """,
        re.VERBOSE,
    ),
    "number": re.compile(
        r"""
        \s* "? (?P<literal> -? (?: 0 | [1-9][0-9]* ) (?: \.[0-9]+ )? )   # 12.50, perhaps in quotes
        (?: " | \s* \} | ,\s*["\n] )                                     # its end, unlike in 1,234
        """,
        re.VERBOSE,
    ),
    "boolean": re.compile(r"""\s* "? (?P<literal> true | false )""", re.VERBOSE),
}


class TemplateFiller(Engine):
    """An engine whose one response to a prompt is the template, with the values that another engine decodes.

    A value that is not of its field's kind, or does not end, becomes null.

    Args:
        engine: An embedded engine, which takes a prompt's token ids as they are.
        prompts: The prompt builder of its model.
        end_ids: That model's end-of-sequence tokens.
    """

    def __init__(
        self, engine: Engine, template: Template, prompts: PromptBuilder, end_ids: Sequence[int]
    ) -> None:
        self._engine = engine
        self._template = template
        self._prompts = prompts
        self._end_ids = end_ids
        self._rows_filled = 0
        self._unread_counts: Counter[str] = Counter()  # by key
        self._openings = {}
        for key, kind in template.items():
            opening = "{" + _quoted(key) + (': "' if kind == "text" else ":")
            self._openings[key] = torch.tensor(prompts.encode(opening))

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Rollouts:
        """Return the filled-in template for each request. `sampling.n` must be 1."""
        fields = [(index, key) for index in range(len(requests)) for key in self._template]
        # An opening counts as part of the response, so that no sequence is longer than was planned for.
        room = sampling.max_tokens - max(len(opening) for opening in self._openings.values())
        first_try = replace(sampling, max_tokens=min(room, _FIRST_TRY_TOKENS))
        literals, unfinished = self._decode(requests, fields, first_try)
        if room > _FIRST_TRY_TOKENS:  # also with no field left: other replicas may need this one's experts
            longer_literals, _ = self._decode(requests, unfinished, replace(sampling, max_tokens=room))
            literals |= longer_literals

        rollouts = []
        for index, request in enumerate(requests):
            values = {key: literals.get((index, key), _UNREAD) for key in self._template}
            self._count_unread(values)
            rollouts.append([self._as_response(request, values, sampling.max_tokens)])
        return rollouts

    def _decode(
        self, requests: Sequence[Request], fields: Sequence[_Field], sampling: Sampling
    ) -> tuple[dict[_Field, str], list[_Field]]:
        """Decode after each field's opening.

        Returns:
            The literal of each field that gave one; and the other fields that ran out of tokens.
        """
        opened = []
        for index, key in fields:
            prompt = requests[index].prompt
            token_ids = torch.cat([prompt.token_ids, self._openings[key]])
            opened.append(replace(requests[index], prompt=replace(prompt, token_ids=token_ids)))

        literals = {}
        unfinished = []
        for (index, key), (response,) in zip(fields, self._engine.generate(opened, sampling), strict=True):
            literal = self._literal_in(response, self._template[key])
            if literal:
                literals[index, key] = literal
            elif response.truncated:
                unfinished.append((index, key))
        return literals, unfinished

    def _literal_in(self, response: Response, kind: Kind) -> str | None:
        """Return the value with which a response goes on from its opening, or None if there is none."""
        text = self._prompts.decode(response.token_ids)
        if kind == "text":
            text = '"' + text
        if not response.truncated:
            text += "}"  # the end token ends a number too
        match = _LITERALS[kind].match(text)
        if not match:
            return None
        try:
            self._prompts.check_answer(match["literal"])
        except UserError:  # it spells out a special token, which the student must not learn to write
            return None
        return match["literal"]

    def _count_unread(self, literals: Mapping[str, str]) -> None:
        """Count one row's null values. After the first few rows, warn of each field that was mostly null."""
        self._rows_filled += 1
        self._unread_counts.update(key for key, literal in literals.items() if literal == _UNREAD)
        if self._rows_filled != _ROWS_BEFORE_WARNING:
            return
        for key, count in self._unread_counts.items():
            if 2 * count > self._rows_filled:
                log.warning(
                    "the teacher gives %s no %s in %d of %d rows, so the student learns null there. "
                    "Check that field in --json-template, or raise --max-response-length.",
                    _quoted(key),
                    self._template[key],
                    count,
                    self._rows_filled,
                )

    def _as_response(self, request: Request, literals: Mapping[str, str], max_tokens: int) -> Response:
        """Return the object with these literals as a response to the request, cut to `max_tokens`."""
        members = [f"{_quoted(key)}: {literal}" for key, literal in literals.items()]
        answer = "{" + ", ".join(members) + "}"
        token_ids = self._prompts.answer_ids(request.prompt.view, answer, self._end_ids)
        return Response(tuple(token_ids[:max_tokens]), truncated=len(token_ids) > max_tokens)


def _quoted(key: str) -> str:
    return json.dumps(key, ensure_ascii=False)
