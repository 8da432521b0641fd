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

# Images hardly compress, so an archive that grows a hundredfold holds something else.
_MAX_GROWTH, _ALWAYS_ALLOWED = 100, 2**26


class _Joined(io.RawIOBase):
    """The parts as one stream, as `cat` would give it."""

    def __init__(self, parts: Sequence[Path], on_read: Callable[[int], object]) -> None:
        self._parts, self._on_read, self._offset = list(parts), on_read, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        while self._parts:
            with self._parts[0].open("rb", buffering=0) as file:
                file.seek(self._offset)
                count = file.readinto(buffer)
            if count:
                self._offset += count
                self._on_read(count)
                return count
            self._parts, self._offset = self._parts[1:], 0
        return 0


def unpack(parts: Sequence[Path], folder: Path) -> None:
    """Write the archive's plain files and folders under `folder`; anything else in it is refused."""
    name, size = parts[0], sum(part.stat().st_size for part in parts)
    allowed = max(size * _MAX_GROWTH, _ALWAYS_ALLOWED)
    folder.mkdir(parents=True, exist_ok=True)
    folder = folder.resolve()
    try:
        with tqdm(total=size, desc=name.name, unit="B", unit_scale=True, delay=2, disable=None) as progress:
            stream: Any = io.BufferedReader(_Joined(parts, progress.update), 2**20)
            if stream.peek(2).startswith(b"\x1f\x8b"):  # test the content: a ".tar.gz" may be a plain tar
                stream = gzip.GzipFile(fileobj=stream)  # tarfile's own streaming skips the checksum
            with tarfile.open(fileobj=stream, mode="r|") as archive:
                for member in archive:
                    allowed -= member.size + tarfile.BLOCKSIZE
                    if allowed < 0:
                        raise UserError(f"{name} unpacks to over {_MAX_GROWTH} times its size; it is refused")
                    _write(archive, member, folder, name)
            while allowed > 0 and (rest := stream.read(2**20)):  # the checksum is at the very end
                allowed -= len(rest)
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError) as error:
        cause = f"{name} is damaged, or one of its parts is missing ({error})"
        raise UserError(f"{cause}; delete it and fetch it again") from None


def _write(archive: tarfile.TarFile, member: tarfile.TarInfo, folder: Path, name: Path) -> None:
    inside = PurePosixPath(member.name)
    target = folder / inside
    if "\0" in member.name or ".." in inside.parts or not target.resolve().is_relative_to(folder):
        raise UserError(f"{name} would write {member.name!r} outside {folder}; it is refused")
    if member.isdir():
        return
    if not member.isfile() or (source := archive.extractfile(member)) is None:
        raise UserError(f"{name} holds the link or device {member.name!r}; it is refused")
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("wb") as file:
        shutil.copyfileobj(source, file, 2**20)
