"""Narrower ways to read records as rows, which a stored run may need in order to keep its prompts."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Dialect:
    """Restrictions on how a record is read. The default has none."""

    ignored_columns: tuple[str, ...] = ()
    pastes_system_message: bool = False  # into the question, in place of a turn of its own
    multiple_values_error: str | None = None  # refuses a row with several turns, boxes or answers
    notice: str | None = None  # tells the user that rows are read this way


STANDARD = Dialect()
