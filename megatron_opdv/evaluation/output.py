"""Writes the files under --output: whole JSON files, and journals that survive an interruption."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from megatron_opdv.errors import RunError, UserError
from megatron_opdv.storage import EVALUATION, Record, lock_or_refuse, read_lines, write_whole


def make_output(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(
            f"--output: cannot write in {folder}: {error.strerror}. Choose another folder."
        ) from None


def write_json(path: Path, content: Record) -> None:
    _write_text(path, _encode(content, indent=2).decode())


def _encode(content: Record, indent: int | None = None) -> bytes:
    return (json.dumps(content, indent=indent, ensure_ascii=False) + "\n").encode(errors="replace")


def _write_text(path: Path, text: str) -> None:
    try:
        write_whole(path, text)
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from None


class Journal:
    """A file of JSON lines that never loses a row. `records` holds them by their `row`."""

    def __init__(self, path: Path, file: BinaryIO, fields: dict[str, type]) -> None:
        self.path, self._file = path, file
        self.records: dict[int, Record] = {}
        for number, offset, record, ended in read_lines(path):
            if not ended:  # the writer was killed in mid-line
                file.truncate(offset)
                break
            EVALUATION.check(record := record or {}, path)
            if not all(isinstance(record.get(key), kind) for key, kind in {"row": int, **fields}.items()):
                raise UserError(
                    f"{path}, line {number} is damaged. Delete that line; its row is then done again."
                )
            self.records[record["row"]] = record

    def add(self, record: Record) -> None:
        data = _encode(record := EVALUATION.stamp(record))
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            raise RunError(
                f"cannot write {self.path}: {error.strerror}. The same command goes on from here."
            ) from None
        self.records[record["row"]] = record

    def finish(self, fields: Mapping[int, Record]) -> None:
        """Set more fields in some rows' lines. This replaces the file, so nothing can be added afterwards."""
        records = {row: record | fields.get(row, {}) for row, record in self.records.items()}
        if records != self.records:
            _write_text(self.path, b"".join(map(_encode, records.values())).decode())
        self._file.close()


@contextmanager
def open_journal(path: Path, **fields: type) -> Iterator[Journal]:
    """`fields` are those that every record must have, with their types."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b", buffering=0)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}. Choose another --output.") from None
    with file:
        lock_or_refuse(file, f"another `opdv eval` is writing {path}. Wait for it to end.")
        yield Journal(path, file, fields)
