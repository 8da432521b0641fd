"""The version that every stored file carries, and writes that a crash cannot leave half done."""

import json
import math
import os
from pathlib import Path
from typing import Any

from megatron_opdv.errors import UserError

FORMAT_VERSION = 1


def check_version(record: dict[str, Any], where: str | Path) -> None:
    version = record.get("format_version", FORMAT_VERSION)
    if type(version) is not int or version > FORMAT_VERSION:
        raise UserError(
            f"{where} has format version {version!r}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade megatron-opdv."
        )


def read_record(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read: {error}") from None
    if not isinstance(record, dict) or "format_version" not in record:
        raise UserError(f"{path} was not written by megatron-opdv. Choose another folder.")
    check_version(record, path)
    return record


def write_record(path: Path, record: dict[str, Any]) -> None:
    write_whole(path, json.dumps({"format_version": FORMAT_VERSION, **record}, indent=1) + "\n")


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


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
