"""Finds the files that annotations name, and never one outside the folders that the user named."""

import os
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path, PureWindowsPath

from megatron_opdv.errors import UserError

LOSSY_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".heic", ".heif", ".hif")
IMAGE_SUFFIXES = (*LOSSY_SUFFIXES, ".png", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".jp2")
RECORD = "make.json"  # marks a folder that `opdv data make` wrote


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


class Folders:
    """The source's folder, and the one of --images."""

    def __init__(self, source: Path, images: Path | None) -> None:
        self.source = source
        self.images = images or source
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

    def lines(self, path: Path, limit: int) -> Iterator[tuple[str, str]]:
        """Yield where each line of a text file is, as messages name it, and its text. Blank lines too."""
        try:
            text = self.read(path, limit).decode("utf-8-sig")
        except UnicodeDecodeError:
            raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None
        for number, line in enumerate(text.splitlines(), 1):
            yield f"{path}, line {number}", line.strip()

    def parts(self, path: Path) -> tuple[str, ...]:
        """Return the parts of a path below --images or the source, or only its name if it is in neither."""
        for root in (self.images, self.source):
            if path.is_relative_to(root):
                return path.relative_to(root).parts
        return (path.name,)

    def image_of(self, annotation: Path, names: list[str]) -> Path | None:
        """Find the image of a file that annotates one photo, and that calls it one of `names`.

        The image named like the annotation file comes first: renaming a pair leaves `names` stale.
        """
        parts = annotation.parent.relative_to(self.source).parts
        bases = [self.images.joinpath(*parts)]
        for depth in range(len(parts)):  # Annotations/a/1.xml goes with JPEGImages/a/1.jpg
            for folder in ("JPEGImages", "images"):
                bases.append(self.images.joinpath(*parts[:depth], folder, *parts[depth + 1 :]))
        bases += [bases[0] / "JPEGImages", bases[0] / "images", self.images]

        stated = [PureWindowsPath(name).suffix for name in names if is_image(Path(name))]
        for base in filter(Path.is_dir, bases):
            for suffix in (*stated, *IMAGE_SUFFIXES):
                if found := self.in_folder(base, annotation.stem + suffix):
                    return found
        for name in names:
            if found := self.find(name, bases, annotation):
                return found
        return None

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
