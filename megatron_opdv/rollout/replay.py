"""Saved rollouts as an engine: they decide each step's rows, and are given back in place of new responses.

A line holds one response: its `step`, its data `row`, its `response_ids`, and optionally a `group` number,
which tells apart several uses of a row in one step. A group is the responses to one prompt, and a "slot"
is a prompt's index within its step. A "mark" is the first DATA_MARK characters of the data's fingerprint.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from megatron_opdv.errors import UserError
from megatron_opdv.migrations.rollouts import data_fingerprint_of_run
from megatron_opdv.rollout.protocol import Engine, Request, Response, Rollouts, Sampling
from megatron_opdv.storage import ROLLOUT_LINE, Record, read_lines

DATA_MARK = 16  # characters of the data file's fingerprint that each line carries


class _Location(NamedTuple):
    """Where the line of one saved response starts."""

    file: Path
    offset: int


# One step's saved responses, by (row, group), in the order of the step's slots.
type _Groups = dict[tuple[int, int], list[_Location]]


class ReplayEngine(Engine):
    """Checks every line at the start, but keeps only its position, and reads it again when it is needed.

    Args:
        path: A JSONL file of rollouts, a folder of them, or a run folder.
        rows: The number of rows in the training data.
        vocab_size: The model's. Every saved token must be below it.
        end_ids: A response that ends in none of these counts as truncated.
        data: The training data's fingerprint, which must be the one that the rollouts were drawn for.

    Attributes:
        steps: The steps that have rollouts, ascending.
        longest: The most tokens in a response.
        most_rows: The most groups in a step.
        most_responses: The most responses in a group.

    Raises:
        UserError: The rollouts cannot be read, are malformed, or answer other data.
    """

    def __init__(
        self, path: Path, rows: int, vocab_size: int, end_ids: Sequence[int], data: str | None = None
    ) -> None:
        self._row_count = rows
        self._vocab_size = vocab_size
        self._end_ids = set(end_ids)
        self._data_mark = data[:DATA_MARK] if data else None
        self._groups_by_step: dict[int, _Groups] = {}
        self.longest = 0
        self.most_rows = 0
        self.most_responses = 0

        folder, files = _find_files(path)
        run_fingerprint = data_fingerprint_of_run(folder)
        if run_fingerprint:
            self._require_same_data(run_fingerprint[:DATA_MARK], folder)
        for file in files:
            try:
                self._index(file)
            except OSError as error:
                raise UserError(f"--replay-rollouts: cannot read {file}: {error.strerror}") from None
        if not self._groups_by_step:
            raise UserError(
                f"--replay-rollouts: {path} holds no rollouts. Name a file, or a run's rollouts/."
            )
        self.steps = sorted(self._groups_by_step)

    def rows(self, step: int) -> list[int]:
        """Return the data row of each prompt of `step`, in order. It is empty for a step with no rollouts."""
        groups = self._groups_by_step.get(step, {})
        return [row for row, _ in groups]

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Rollouts:
        """Return the saved responses of each request's step and slot, however many. `sampling` is unused."""
        rollouts = []
        for request in requests:
            groups = list(self._groups_by_step[request.step].values())
            rollouts.append([self._read(location) for location in groups[request.slot]])
        return rollouts

    def _index(self, file: Path) -> None:
        """Check each line of a file, and note where it is."""
        for line in read_lines(file):
            record = self._validate_record(line.record, f"{file}, line {line.number}")
            groups = self._groups_by_step.setdefault(record["step"], {})
            key = (record["row"], record.get("group", 0))
            locations = groups.setdefault(key, [])
            locations.append(_Location(file, line.offset))
            self.longest = max(self.longest, len(record["response_ids"]))
            self.most_rows = max(self.most_rows, len(groups))
            self.most_responses = max(self.most_responses, len(locations))

    def _validate_record(self, record: Record | None, where: str) -> Record:
        """Return a line's record if it is valid. Otherwise raise a UserError that starts with `where`."""
        if record is None:
            raise UserError(
                f"{where}: not JSON, or no object with `step`, `row` and `response_ids`. "
                "Rollouts are UTF-8, one response a line."
            )
        ROLLOUT_LINE.check(record, where)
        self._require_same_data(record.get("data"), where)
        if not _is_int_in(record.get("step"), 1, 2**31):
            raise UserError(f"{where}: `step` must be a whole number from 1.")
        if not _is_int_in(record.get("row"), 0, self._row_count):
            raise UserError(f"{where}: `row` must be a row of --data-path, 0 to {self._row_count - 1}.")
        if not _is_int_in(record.get("group", 0), 0, 2**31):
            raise UserError(f"{where}: `group` must be a whole number.")
        if not _are_token_ids(record.get("response_ids"), self._vocab_size):
            last_id = self._vocab_size - 1
            raise UserError(
                f"{where}: `response_ids` must list one or more of this model's ids, 0 to {last_id}."
            )
        return record

    def _require_same_data(self, mark: object, where: str | Path) -> None:
        """Raise UserError if `mark`, the fingerprint of the rollouts' data, is not that of --data-path.

        Nothing is checked if either fingerprint is unknown.
        """
        if self._data_mark and mark and mark != self._data_mark:
            raise UserError(
                f"--replay-rollouts: {where} answers other rows than --data-path has. Give the file that "
                "these rollouts were drawn for."
            )

    def _read(self, location: _Location) -> Response:
        """Read one saved response. Its log-probabilities are kept only if there is a float for each token."""
        with location.file.open("rb") as lines:
            lines.seek(location.offset)
            record = json.loads(lines.readline())
        token_ids = tuple(record["response_ids"])
        saved = record.get("logprobs")
        logprobs = None
        if isinstance(saved, list) and len(saved) == len(token_ids):
            are_floats = all(isinstance(value, float) for value in saved)
            logprobs = tuple(saved) if are_floats else None
        return Response(token_ids, logprobs, truncated=token_ids[-1] not in self._end_ids)


def _find_files(path: Path) -> tuple[Path, list[Path]]:
    """Return the resolved folder that holds the rollouts which `path` names, and their files in order."""
    if (path / "rollouts").is_dir():
        path = path / "rollouts"
    if path.is_dir():
        return path.resolve(), sorted(path.glob("*.jsonl"))
    return path.parent.resolve(), [path]


def _is_int_in(value: Any, start: int, stop: int) -> bool:
    """Return whether a JSON value is an integer, and no boolean, from `start` to `stop - 1`."""
    return type(value) is int and start <= value < stop


def _are_token_ids(value: Any, vocab_size: int) -> bool:
    """Return whether a JSON value is a list of one or more ids of the vocabulary."""
    if not isinstance(value, list) or not value:
        return False
    return all(_is_int_in(token, 0, vocab_size) for token in value)
