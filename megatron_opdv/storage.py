"""The stored formats and their versions, and writes that a crash cannot leave half done."""

import fcntl
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from megatron_opdv.errors import UserError

type Record = dict[str, Any]  # a JSON object


class NewerFormatError(UserError):
    """A later release wrote this record, in a format that this one cannot read."""


@dataclass(frozen=True)
class Format:
    """One kind of stored record. `megatron_opdv.migrations` turns its older forms into today's."""

    version: int  # the newest that this release writes and reads

    def stamp(self, record: Record) -> Record:
        """Return the record with `format_version` as its first key. A version that it already has stays."""
        return {"format_version": self.version, **record}

    def check(self, record: Record, where: str | Path) -> None:
        """Raise NewerFormatError, naming `where`, unless this release can read the record's version."""
        version = record.get("format_version", 1)  # rollouts that users write need not have one
        if type(version) is not int or version > self.version:
            raise NewerFormatError(
                f"{where} has format version {version!r}, and this release reads up to {self.version}. "
                "Upgrade megatron-opdv."
            )

    def read(self, path: Path) -> Record:
        """Return the record in a JSON file.

        Raises:
            UserError: If the file is unreadable, is not ours, or is of a later release.
        """
        try:
            record = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise UserError(f"{path} cannot be read: {error}") from None
        if not isinstance(record, dict) or "format_version" not in record:
            raise UserError(f"{path} was not written by megatron-opdv. Choose another folder.")
        self.check(record, path)
        return record

    def write(self, path: Path, record: Record) -> None:
        """Write the record, with its version, as a JSON file. The file is replaced atomically."""
        text = json.dumps(self.stamp(record), indent=1)
        write_whole(path, text + "\n")


RUN_FOLDER = Format(1)  # config.json, and the metrics, validations and samples beside it
RUN_SPLIT = Format(1)  # a run folder's split.json
FOUND_CROPS = Format(1)  # a run folder's search/search.json, and the crops beside it
CHECKPOINT = Format(2)  # opdv.json, and the tensors that it lists; one without adapters is still version 1
MODEL_COPY = Format(3)  # a run folder's model/; 2 with experts in another form, 3 with renamed tensors
ROLLOUT_LINE = Format(1)
EVALUATION = Format(1)
DIAGNOSIS = Format(1)
USAGE = Format(1)  # opdv_usage.json, in a run folder and in an export
TUNING = Format(1)  # the tune.json of `opdv tune`
MADE_ROWS = Format(1)  # make.json, and the files of `opdv data make` beside it

# In the metadata of an export's weights: the --split whose held-out rows it has not trained on, or "".
EXPORT_SPLIT_KEY = "opdv_split"


class Line(NamedTuple):
    """One line of a JSON lines file."""

    number: int  # from 1
    offset: int  # of its first byte in the file
    record: Record | None  # None if the line is not a JSON object
    ended: bool  # False for a last line that a crash has cut, or that is still being written


def parse_object(text: bytes) -> Record | None:
    """Return the JSON object in `text`, or None if it holds anything else."""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return content if isinstance(content, dict) else None


def read_lines(path: Path) -> Iterator[Line]:
    """Yield each line of a JSON lines file that is not blank, damaged ones included."""
    offset = 0
    with path.open("rb") as file:
        for number, text in enumerate(file, start=1):
            if text.strip():
                yield Line(number, offset, parse_object(text), ended=text.endswith(b"\n"))
            offset += len(text)


def read_records(path: Path) -> list[Record]:
    """Return the records of a JSON lines file, without its damaged lines. A missing file has none."""
    if not path.exists():
        return []
    return [line.record for line in read_lines(path) if line.record]


def write_records(path: Path, records: Iterable[Record]) -> None:
    """Write the records as a JSON lines file. The file is replaced atomically."""
    lines = [json_line(record) for record in records]
    write_whole(path, "".join(lines))


def json_line(record: Record) -> str:
    """Return the record as one line of JSON. JSON has no NaN, so a number that is not finite becomes null."""
    finite = {key: _null_if_not_finite(value) for key, value in record.items()}
    return json.dumps(finite) + "\n"


def _null_if_not_finite(value: Any) -> Any:
    """Return a value with each NaN or infinity replaced by None, in nested lists and tuples too."""
    if isinstance(value, list | tuple):
        return [_null_if_not_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a hidden path to write. When the block ends, that file atomically takes the place of `target`.

    If the block raises, `target` stays as it was. If `target` is a link, the file behind it is not changed.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.partial")
    try:
        yield partial
        flush(partial)
        partial.replace(target)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


def write_whole(path: Path, text: str) -> None:
    """Write a text file atomically: after a crash, `path` holds either all of `text` or what it held."""
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def copy_whole(source: Path, target: Path) -> None:
    """Copy a file atomically, into a file that has no other hard link. `source` may be `target` itself.

    In that case a file that is hard-linked elsewhere (`st_nlink` above 1) is replaced by a copy of its own,
    so that a later write through the other name cannot change it. Any other file is left alone.
    """
    if source.resolve() == target.resolve() and target.stat().st_nlink == 1:
        return
    with replacing(target) as partial:
        shutil.copyfile(source, partial)


def lock_or_refuse(file: BinaryIO, refusal: str) -> None:
    """Lock a file until it is closed. If another process holds the lock, raise `UserError(refusal)`.

    On a file system that has no locks, it returns with the file unlocked.
    """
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
