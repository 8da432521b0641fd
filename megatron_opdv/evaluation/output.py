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
    """Make the --output folder, and raise a UserError if files cannot be written in it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(
            f"--output: cannot write in {folder}: {error.strerror}. Choose another folder."
        ) from None


def write_json(path: Path, content: Record) -> None:
    """Replace a file with `content` as indented JSON, atomically."""
    _replace_file(path, _encode(content, indent=2))


def _encode(content: Record, indent: int | None = None) -> bytes:
    """Return JSON and a newline in UTF-8. A lone surrogate, which UTF-8 cannot hold, becomes "?"."""
    text = json.dumps(content, indent=indent, ensure_ascii=False) + "\n"
    return text.encode(errors="replace")


def _replace_file(path: Path, data: bytes) -> None:
    """Replace a file with the UTF-8 `data` atomically, and raise RunError if that fails."""
    try:
        write_whole(path, data.decode())
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from None


class Journal:
    """A file of JSON lines, one for each row, from which an interrupted command resumes.

    Open one with `open_journal`.

    Attributes:
        path: The file.
        records: Its lines by their `row`, those of earlier commands included.
    """

    def __init__(self, path: Path, file: BinaryIO, fields: dict[str, type]) -> None:
        """Read the stored records of `path`, which is open as `file`, and cut off an incomplete last line.

        `fields` has the keys that every record needs, with their types. A line without them is a UserError.
        """
        self.path = path
        self.records: dict[int, Record] = {}
        self._file = file
        required = {"row": int, **fields}
        for number, offset, parsed, is_complete in read_lines(path):
            if not is_complete:  # the writer was killed in mid-line
                file.truncate(offset)
                break
            record = parsed or {}
            EVALUATION.check(record, path)
            if not all(isinstance(record.get(key), kind) for key, kind in required.items()):
                raise UserError(
                    f"{path}, line {number} is damaged. Delete that line; its row is then done again."
                )
            self.records[record["row"]] = record

    def add(self, record: Record) -> None:
        """Append a record, which must have a `row`, to the file at once."""
        record = EVALUATION.stamp(record)
        unwritten = _encode(record)
        try:
            while unwritten:  # the file is unbuffered, so a write may take only a part
                written = self._file.write(unwritten)
                unwritten = unwritten[written:]
        except OSError as error:
            raise RunError(
                f"cannot write {self.path}: {error.strerror}. The same command goes on from here."
            ) from None
        self.records[record["row"]] = record

    def finish(self, fields: Mapping[int, Record]) -> None:
        """Set further fields in some lines, by row, and close the journal.

        This replaces the file, so nothing can be added afterwards.
        """
        updated = {row: record | fields.get(row, {}) for row, record in self.records.items()}
        if updated != self.records:
            lines = [_encode(record) for record in updated.values()]
            _replace_file(self.path, b"".join(lines))
        self._file.close()


@contextmanager
def open_journal(path: Path, **fields: type) -> Iterator[Journal]:
    """Open or create a journal, and lock it against other processes.

    Args:
        path: Its file.
        **fields: The fields that every stored record must have, with their types.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b", buffering=0)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}. Choose another --output.") from None
    with file:
        lock_or_refuse(file, f"another `opdv eval` is writing {path}. Wait for it to end.")
        yield Journal(path, file, fields)
