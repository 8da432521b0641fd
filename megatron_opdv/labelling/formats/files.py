"""Finds the files that annotations name, and never one outside the folders that the user named."""

import os
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path, PureWindowsPath

from megatron_opdv.errors import UserError

IMAGE_SUFFIXES = ".jpg .jpeg .jfif .png .webp .gif .bmp .tif .tiff .ppm .pgm .jp2 .avif".split()  # noqa: SIM905
RECORD = "make.json"  # marks a folder that `opdv data make` wrote


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


class Folders:
    """The source's folder, and the one of --images."""

    def __init__(self, source: Path, images: Path | None) -> None:
        self.source, self.images = source, images or source
        self._allowed = source.resolve(), self.images.resolve()
        self._listing = lru_cache(8)(_by_folded_name)

    def inside(self, path: Path) -> Path:
        if not self._holds(path):
            raise UserError(
                f"{path} is a link out of {self.source}. Copy the files in (cp -rL), "
                "or name the folder that it leads to with --images."
            )
        return path

    def walk(self, folder: Path) -> Iterator[Path]:
        """Its files in order, less hidden ones and earlier outputs."""
        for parent, folders, names in os.walk(self.inside(folder), onerror=_raise):
            if RECORD in names:
                folders.clear()
                continue
            folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
            for name in folders:
                self.inside(Path(parent, name))
            yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))

    def read(self, path: Path, limit: int) -> bytes:
        if not self.inside(path).is_file():  # opening a pipe would hang
            raise UserError(f"{path} is not a plain file; replace or remove it")
        if path.stat().st_size > limit:
            raise UserError(
                f"{path} is over {limit // 2**10:,} KiB, too large for its kind; check what it is"
            )
        return path.read_bytes()

    def find(self, name: str, bases: Iterable[Path], where: str | Path) -> Path | None:
        """The file or folder that `name` means. A path from another machine is matched by its last parts."""
        written = PureWindowsPath(name.strip())  # takes both kinds of slash
        parts = written.parts[bool(written.anchor) :]
        if "\0" in name or len(name) > 4096 or any(len(os.fsencode(part)) > 255 for part in parts):
            return None
        bases = list(bases)
        for start in range(len(parts)):
            tail = parts[start:]
            if ".." in tail:
                continue
            folders = [folder for base in bases if (folder := base.joinpath(*tail[:-1])).is_dir()]
            for folder in folders:
                if found := self.in_folder(folder, tail[-1]):
                    return found
            if folders:  # a shorter match could be another photo with the same name
                break
        literal = bases[0] / written.as_posix()
        if not os.path.exists(literal):  # noqa: PTH110 (Path's raises on a forbidden folder)
            return None
        if not self._holds(literal):
            raise UserError(
                f"{where}: {name[:200]!r} leads out of {self.images}. "
                "Name the folder that holds the images with --images."
            )
        return self.inside(Path(os.path.normpath(literal)))

    def in_folder(self, folder: Path, name: str) -> Path | None:
        """Under that name, or else in another letter case."""
        if not (folder / name).exists():
            name = self._listing(folder).get(name.casefold(), "")
        return self.inside(folder / name) if name else None

    def _holds(self, path: Path) -> bool:
        real = Path(os.path.realpath(path))
        return any(map(real.is_relative_to, self._allowed))


def _by_folded_name(folder: Path) -> dict[str, str]:
    names = sorted(os.listdir(folder)) if folder.is_dir() else []  # noqa: PTH208
    return {name.casefold(): name for name in names}


def _raise(error: OSError) -> None:
    raise error
