"""The stored formats and their versions, and writes that a crash cannot leave half done."""

import fcntl
import json
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from megatron_opdv.errors import UserError

type Record = dict[str, Any]


@dataclass(frozen=True)
class Format:
    version: int  # the one that this release writes, and the newest that it reads

    def stamp(self, record: Record) -> Record:
        return {"format_version": self.version, **record}

    def check(self, record: Record, where: str | Path) -> None:
        version = record.get("format_version", 1)
        if type(version) is not int or version > self.version:
            raise UserError(
                f"{where} has format version {version!r}, and this release reads up to {self.version}. "
                "Upgrade megatron-opdv."
            )

    def read(self, path: Path) -> Record:
        try:
            record = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise UserError(f"{path} cannot be read: {error}") from None
        if not isinstance(record, dict) or "format_version" not in record:
            raise UserError(f"{path} was not written by megatron-opdv. Choose another folder.")
        self.check(record, path)
        return record

    def write(self, path: Path, record: Record) -> None:
        write_whole(path, json.dumps(self.stamp(record), indent=1) + "\n")


RUN_FOLDER = Format(1)  # config.json, and the metrics, validations and samples beside it
RUN_SPLIT = Format(1)  # a run folder's split.json
CHECKPOINT = Format(2)  # opdv.json, and the tensors that it lists; one without adapters is still version 1
MODEL_COPY = Format(2)  # a run folder's model/; version 1, unless its experts are stored in another form
ROLLOUT_LINE = Format(1)
EVALUATION = Format(1)
DIAGNOSIS = Format(1)
MADE_ROWS = Format(1)  # make.json, and the files of `opdv data make` beside it

# In the metadata of an export's weights: the --split whose held-out rows it has not trained on, or "".
EXPORT_SPLIT_KEY = "opdv_split"


class Line(NamedTuple):
    number: int  # from 1
    offset: int
    record: Record | None  # None where it is no JSON object
    ended: bool  # False for a last line that a crash has cut, or that is still being written


def parse_object(text: bytes) -> Record | None:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return content if isinstance(content, dict) else None


def read_lines(path: Path) -> Iterator[Line]:
    """The lines of a JSON lines file that are not blank."""
    with path.open("rb") as file:
        for number, text in enumerate(iter(file.readline, b""), start=1):
            if text.strip():
                yield Line(number, file.tell() - len(text), parse_object(text), text.endswith(b"\n"))


def read_records(path: Path) -> list[Record]:
    """The whole records of a JSON lines file; none if it does not exist."""
    return [line.record for line in read_lines(path) if line.record] if path.exists() else []


def write_records(path: Path, records: Iterable[Record]) -> None:
    write_whole(path, "".join(map(json_line, records)))


def json_line(record: dict[str, Any]) -> str:
    """JSON has no NaN, so a number that is not finite becomes null."""

    def finite(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [finite(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps({key: finite(value) for key, value in record.items()}) + "\n"


def write_whole(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    flush(partial)
    partial.replace(path)


def lock_or_refuse(file: BinaryIO, refusal: str) -> None:
    """Lock a file until it is closed. `refusal` is the error if another process holds the lock."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UserError(refusal) from None
    except OSError:
        pass  # some cluster file systems have no locks


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
