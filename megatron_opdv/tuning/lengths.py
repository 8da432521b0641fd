"""Makes room for responses that are longer than the recipe's, such as JSON or a transcript.

The recipe is the set of trainer flags that `opdv tune` starts from.
"""

import logging
import math
from collections.abc import Sequence

from megatron_opdv.config.json_template import Template, blank_answer
from megatron_opdv.data.prompts import PromptBuilder
from megatron_opdv.data.types import Row
from megatron_opdv.tuning.trial import Ask

log = logging.getLogger(__name__)

_SHARE_TOO_LONG = 0.1  # of the rows' answers; a few long ones do not slow every step
_GENEROUS_LIMIT = 512  # tokens
_ROWS_MEASURED = 8
_TOKENS_PER_VALUE = 12  # of a JSON field, on average
_HEADROOM = 1.5
_LENGTH_STEP = 16


def limit_for_answers(rows: Sequence[Row], prompts: PromptBuilder, limit: int) -> int:
    """Return `limit`, or a higher limit on a response's tokens if it would cut many of the rows' answers."""
    lengths = [len(prompts.encode(row.answer)) + 1 for row in rows if row.answer]  # with the end token
    too_long = [length for length in lengths if length > limit]
    if len(too_long) <= _SHARE_TOO_LONG * len(lengths):
        return limit
    return _with_headroom(max(too_long))


def limit_for_template(template: Template, rows: Sequence[Row], prompts: PromptBuilder) -> int:
    """Return a limit on a response's tokens that holds the filled-in template, and most rows' answers."""
    length = len(prompts.encode(blank_answer(template))) + _TOKENS_PER_VALUE * len(template)
    return limit_for_answers(rows, prompts, _with_headroom(length))


def limit_for_replies(rows: Sequence[Row], limit: int, ask_student: Ask) -> int:
    """Return `limit`, or a higher one if it cuts most of the model's responses, and those do end later.

    A few of the cut rows are asked again with _GENEROUS_LIMIT. If most then end, the limit fits the longest,
    with headroom. Otherwise it warns, and keeps `limit`.

    Args:
        ask_student: Returns the model's replies to some rows, under a limit.
    """
    replies = ask_student(rows, limit)
    cut = [row for row in rows if row.index in replies and replies[row.index].truncated]
    if 2 * len(cut) <= len(replies) or limit >= _GENEROUS_LIMIT:
        return limit
    longer = ask_student(cut[:_ROWS_MEASURED], _GENEROUS_LIMIT)
    lengths = [reply.tokens for reply in longer.values() if not reply.truncated]
    if 2 * len(lengths) > len(longer):
        return _with_headroom(max(lengths))
    log.warning(
        "most responses do not end within %d tokens, and training cuts them at %d. "
        "If they are meant to be so long, set --max-response-length.",
        _GENEROUS_LIMIT,
        limit,
    )
    return limit


def _with_headroom(length: int) -> int:
    """Return _HEADROOM times `length`, rounded up to a multiple of _LENGTH_STEP."""
    return _LENGTH_STEP * math.ceil(_HEADROOM * length / _LENGTH_STEP)
