"""Unpack a tar archive, whole or split in parts, so that it cannot write outside its folder."""

import gzip
import io
import shutil
import tarfile
import zlib
from collections.abc import Buffer, Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from tqdm import tqdm

from megatron_opdv.errors import UserError

_MAX_GROWTH = 100  # images hardly compress, so an archive that grows a hundredfold holds something else
_ALWAYS_ALLOWED_BYTES = 2**26  # unpacked, however small the archive is
_BUFFER_BYTES = 2**20
_GZIP_MAGIC = b"\x1f\x8b"


class _ConcatenatedFiles(io.RawIOBase):
    """Several files as one stream, as `cat` would give it. `on_read` is told the bytes of each read."""

    def __init__(self, paths: Sequence[Path], on_read: Callable[[int], object]) -> None:
        self._remaining = list(paths)
        self._offset = 0  # in the first of the remaining files
        self._on_read = on_read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        """Read the next bytes into `buffer`, and return their number; 0 after the last file."""
        while self._remaining:
            with self._remaining[0].open("rb", buffering=0) as file:
                file.seek(self._offset)
                count = file.readinto(buffer)
            if count:
                self._offset += count
                self._on_read(count)
                return count
            self._remaining.pop(0)
            self._offset = 0
        return 0


def unpack(parts: Sequence[Path], folder: Path) -> None:
    """Write a tar archive's plain files under `folder`.

    Args:
        parts: The archive, gzipped or not, as one file or as its parts in order.
        folder: Where to unpack it; created if it is missing.

    Raises:
        UserError: If the archive is damaged, grows too much, or holds a link, a device or a path that
            leads outside `folder`.
    """
    archive_path = parts[0]
    size = sum(part.stat().st_size for part in parts)
    max_bytes = max(size * _MAX_GROWTH, _ALWAYS_ALLOWED_BYTES)
    folder.mkdir(parents=True, exist_ok=True)
    progress = tqdm(total=size, desc=archive_path.name, unit="B", unit_scale=True, delay=2, disable=None)
    try:
        with progress:
            stream: Any = io.BufferedReader(_ConcatenatedFiles(parts, progress.update), _BUFFER_BYTES)
            if stream.peek(2).startswith(_GZIP_MAGIC):  # test the content: a ".tar.gz" may be a plain tar
                stream = gzip.GzipFile(fileobj=stream)  # tarfile's own streaming skips the checksum
            _extract_all(stream, folder.resolve(), max_bytes, archive_path)
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError) as error:
        cause = f"{archive_path} is damaged, or one of its parts is missing ({error})"
        raise UserError(f"{cause}; delete it and fetch it again") from None


def _extract_all(stream: Any, folder: Path, max_bytes: int, archive_path: Path) -> None:
    """Write every member of a tar stream under `folder`, reading no more than about `max_bytes`."""
    bytes_left = max_bytes
    with tarfile.open(fileobj=stream, mode="r|") as archive:
        for member in archive:
            bytes_left -= member.size + tarfile.BLOCKSIZE
            if bytes_left < 0:
                raise UserError(f"{archive_path} unpacks to over {_MAX_GROWTH} times its size; it is refused")
            _extract(archive, member, folder, archive_path)
    # Read on to the end, where gzip verifies its checksum.
    while bytes_left > 0:
        rest = stream.read(_BUFFER_BYTES)
        if not rest:
            break
        bytes_left -= len(rest)


def _extract(archive: tarfile.TarFile, member: tarfile.TarInfo, folder: Path, archive_path: Path) -> None:
    """Write one member under the resolved `folder` if it is a plain file; skip a folder; refuse the rest."""
    relative = PurePosixPath(member.name)
    target = folder / relative
    if "\0" in member.name or ".." in relative.parts or not target.resolve().is_relative_to(folder):
        raise UserError(f"{archive_path} would write {member.name!r} outside {folder}; it is refused")
    if member.isdir():
        return
    source = archive.extractfile(member) if member.isfile() else None
    if source is None:
        raise UserError(f"{archive_path} holds the link or device {member.name!r}; it is refused")
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("wb") as file:
        shutil.copyfileobj(source, file, _BUFFER_BYTES)
