"""Saved rollouts as an engine: they decide each step's rows, and are given back in place of new responses."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron_opdv.errors import UserError
from megatron_opdv.migrations.rollouts import data_fingerprint_of_run
from megatron_opdv.rollout.protocol import Engine, Request, Response, Sampling
from megatron_opdv.storage import ROLLOUT_LINE, Record, read_lines

DATA_MARK = 16  # characters of the data file's fingerprint that each line carries

type Groups = dict[tuple[int, int], list[tuple[Path, int]]]  # (row, group) -> each response's file and offset


class ReplayEngine(Engine):
    """Checks every line at the start, but keeps only its position, and reads it again when it is needed."""

    def __init__(
        self, path: Path, rows: int, vocab_size: int, end_ids: Sequence[int], data: str | None = None
    ) -> None:
        self._rows, self._vocab_size, self._end_ids = rows, vocab_size, set(end_ids)
        folder = path / "rollouts" if (path / "rollouts").is_dir() else path
        self._data = data and data[:DATA_MARK]
        files_folder = (folder if folder.is_dir() else folder.parent).resolve()
        if run_data := data_fingerprint_of_run(files_folder):
            self._require_data(run_data[:DATA_MARK], files_folder)
        self._places: dict[int, Groups] = defaultdict(lambda: defaultdict(list))  # by step
        self.longest = 0
        for file in sorted(folder.glob("*.jsonl")) if folder.is_dir() else [path]:
            try:
                self._index(file)
            except OSError as error:
                raise UserError(f"--replay-rollouts: cannot read {file}: {error.strerror}") from None
        if not self._places:
            raise UserError(
                f"--replay-rollouts: {path} holds no rollouts. Name a file, or a run's rollouts/."
            )
        self.steps = sorted(self._places)
        self.most_rows = max(map(len, self._places.values()))
        self.most_responses = max(len(lines) for groups in self._places.values() for lines in groups.values())

    def rows(self, step: int) -> list[int]:
        return [row for row, _ in self._places[step]]

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Response]]:
        groups = (list(self._places[request.step].values())[request.slot] for request in requests)
        return [[self._read(*place) for place in group] for group in groups]

    def _index(self, file: Path) -> None:
        for line in read_lines(file):
            record = self._checked(line.record, f"{file}, line {line.number}")
            self._places[record["step"]][record["row"], record.get("group", 0)].append((file, line.offset))
            self.longest = max(self.longest, len(record["response_ids"]))

    def _checked(self, record: Record | None, where: str) -> Record:
        if record is None:
            raise UserError(
                f"{where}: not JSON, or no object with `step`, `row` and `response_ids`. "
                "Rollouts are UTF-8, one response a line."
            )
        ROLLOUT_LINE.check(record, where)
        self._require_data(record.get("data"), where)
        if not _within(record.get("step"), 1, 2**31):
            raise UserError(f"{where}: `step` must be a whole number from 1.")
        if not _within(record.get("row"), 0, self._rows):
            raise UserError(f"{where}: `row` must be a row of --data-path, 0 to {self._rows - 1}.")
        if not _within(record.get("group", 0), 0, 2**31):
            raise UserError(f"{where}: `group` must be a whole number.")
        ids, size = record.get("response_ids"), self._vocab_size
        if not (isinstance(ids, list) and ids and all(_within(token, 0, size) for token in ids)):
            raise UserError(
                f"{where}: `response_ids` must list one or more of this model's ids, 0 to {size - 1}."
            )
        return record

    def _require_data(self, mark: object, where: str | Path) -> None:
        if self._data and mark and mark != self._data:
            raise UserError(
                f"--replay-rollouts: {where} answers other rows than --data-path has. Give the file that "
                "these rollouts were drawn for."
            )

    def _read(self, file: Path, offset: int) -> Response:
        with file.open("rb") as lines:
            lines.seek(offset)
            record = json.loads(lines.readline())
        ids, logprobs = record["response_ids"], record.get("logprobs")
        usable = isinstance(logprobs, list) and [type(each) for each in logprobs] == [float] * len(ids)
        truncated = ids[-1] not in self._end_ids
        return Response(tuple(ids), tuple(logprobs) if usable else None, truncated)


def _within(value: Any, low: int, high: int) -> bool:
    return type(value) is int and low <= value < high
