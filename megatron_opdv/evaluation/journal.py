"""A file of JSON lines that only grows, so that an interrupted evaluation loses nothing."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from megatron_opdv.errors import RunError, UserError
from megatron_opdv.storage import EVALUATION


class Journal:
    """Records by their `row`."""

    def __init__(self, path: Path, file: BinaryIO, fields: dict[str, type]) -> None:
        self.path, self._file = path, file
        self.records: dict[int, dict[str, Any]] = {}
        file.seek(0)
        whole = file.read().rpartition(b"\n")[0]
        for number, line in enumerate(whole.split(b"\n") if whole else [], 1):
            record = None
            with suppress(ValueError, RecursionError):
                record = json.loads(line)
            if isinstance(record, dict):
                EVALUATION.check(record, path)
            kinds = {"row": int, **fields}.items()
            if not (
                isinstance(record, dict) and all(isinstance(record.get(key), kind) for key, kind in kinds)
            ):
                raise UserError(
                    f"{path}, line {number} is damaged. Delete that line; its row is then done again."
                )
            self.records[record["row"]] = record
        file.truncate(len(whole) + bool(whole))  # a line that a kill cut short

    def add(self, record: dict[str, Any]) -> None:
        line = json.dumps({"format_version": EVALUATION.version, **record}, ensure_ascii=False) + "\n"
        data = line.encode(errors="replace")
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            raise RunError(
                f"cannot write {self.path}: {error.strerror}. The same command goes on from here."
            ) from None
        self.records[record["row"]] = record


@contextmanager
def open_journal(path: Path, **fields: type) -> Iterator[Journal]:
    """`fields` are those that every record must have, with their types."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b", buffering=0)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}. Choose another --output.") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another `opdv eval` is writing {path}. Wait for it to end.") from None
        except OSError:
            pass  # some cluster file systems have no locks
        yield Journal(path, file, fields)
