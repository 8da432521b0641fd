"""How the first release read rows. A run that it began must keep its prompts, and its bad rows.

A `Dialect` is a set of rules for turning records into rows. A run's "identity" is its stored flags and
hashes; `real_chats` there is false for a run that the first release began.
"""

from megatron_opdv.data.dialect import STANDARD, Dialect
from megatron_opdv.storage import Record

FIRST_RELEASE = Dialect(
    ignored_columns=("instruction", "answers", "completion", "system", "system_prompt"),
    pastes_system_message=True,
    multiple_values_error="this run began with a release that took one turn, one box and one answer a row",
    notice="Rows are read as by the release that began this run: system messages go into the question.",
)


def dialect_of(identity: Record) -> Dialect:
    """Return the rules by which a run reads its rows: today's, or the first release's if it began then."""
    return STANDARD if identity["real_chats"] else FIRST_RELEASE


def dialect_entry(dialect: Dialect) -> Record:
    """Return the part of a run's identity from which `dialect_of` gets this dialect back."""
    return {"real_chats": dialect != FIRST_RELEASE}
