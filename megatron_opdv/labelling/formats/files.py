"""Finds the files that annotations name, and never one outside the folders that the user named."""

import os
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path, PureWindowsPath

from megatron_opdv.errors import UserError
from megatron_opdv.labelling.photos import clean_name

LOSSY_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".heic", ".heif", ".hif")
IMAGE_SUFFIXES = (*LOSSY_SUFFIXES, ".png", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".jp2")
RECORD = "make.json"  # marks a folder that `opdv data make` wrote

_MAX_PATH_LENGTH = 4096
_MAX_NAME_BYTES = 255


def is_image(path: Path) -> bool:
    """Whether a file's suffix is that of an image."""
    return path.suffix.lower() in IMAGE_SUFFIXES


class Folders:
    """Finds and reads files in the two folders that may be read.

    Args:
        source: The folder of the annotations.
        images: The folder of --images. Without one, the images are in `source` too.
    """

    def __init__(self, source: Path, images: Path | None) -> None:
        self.source = source
        self.images = images or source
        self._allowed_folders = (source.resolve(), self.images.resolve())  # no file outside these is read
        self._names_in = lru_cache(maxsize=8)(_names_by_key)  # the listings of the last few folders

    def require_inside(self, path: Path) -> Path:
        """Return the path, or raise a UserError if a link leads it out of both folders."""
        if not self._is_inside(path):
            raise UserError(
                f"{path} is a link out of {self.source}. Copy the files in (cp -rL), "
                "or name the folder that it leads to with --images."
            )
        return path

    def walk(self, folder: Path) -> Iterator[Path]:
        """Yield the files below a folder in order, without hidden ones and earlier output folders.

        It raises UserError if a subfolder is a link out of both allowed folders. Files are not checked.
        """
        for parent, subfolders, names in os.walk(self.require_inside(folder), onerror=_raise):
            if RECORD in names:  # an output folder of `opdv data make`
                subfolders.clear()
                continue
            subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", "__MACOSX")))
            for name in subfolders:
                self.require_inside(Path(parent, name))
            for name in sorted(names):
                if not name.startswith("."):
                    yield Path(parent, name)

    def read_bytes(self, path: Path, max_bytes: int) -> bytes:
        """Return a file's content, or raise a UserError if it is too large or no plain file."""
        if not self.require_inside(path).is_file():  # opening a pipe would hang
            raise UserError(f"{path} is not a plain file; replace or remove it")
        if path.stat().st_size > max_bytes:
            raise UserError(
                f"{path} is over {max_bytes // 2**10:,} KiB, too large for its kind; check what it is"
            )
        return path.read_bytes()

    def read_lines(self, path: Path, max_bytes: int) -> Iterator[tuple[str, str]]:
        """Yield each line of a text file, blank ones too: its location for messages and its stripped text."""
        try:
            text = self.read_bytes(path, max_bytes).decode("utf-8-sig")
        except UnicodeDecodeError:
            raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None
        for number, line in enumerate(text.splitlines(), 1):
            yield f"{path}, line {number}", line.strip()

    def relative_parts(self, path: Path) -> tuple[str, ...]:
        """Return the parts of a path below --images or the source, or only its name if it is in neither."""
        for root in (self.images, self.source):
            if path.is_relative_to(root):
                return path.relative_to(root).parts
        return (path.name,)

    def find_image_of(self, annotation: Path, stated_names: list[str]) -> Path | None:
        """Find the image of a file that annotates one photo.

        The image named like the annotation file comes first: renaming a pair leaves the stated names stale.

        Args:
            annotation: A Pascal VOC or LabelMe file.
            stated_names: The names or paths that the file gives for its image.
        """
        bases = self._image_folders_of(annotation)
        stated_suffixes = [PureWindowsPath(name).suffix for name in stated_names if is_image(Path(name))]
        for base in filter(Path.is_dir, bases):
            for suffix in (*stated_suffixes, *IMAGE_SUFFIXES):
                if image := self.find_in_folder(base, annotation.stem + suffix):
                    return image
        for name in stated_names:
            if image := self.find(name, bases, annotation):
                return image
        return None

    def find(self, name: str, bases: Sequence[Path], where: str | Path) -> Path | None:
        """Find the file or folder that an annotation names.

        Args:
            name: A path with either kind of slash. One from another machine is matched by its last parts.
            bases: The folders that it may be relative to, the likeliest first.
            where: Where the name is written, for messages.

        Raises:
            UserError: If the name leads to a file outside both folders.
        """
        written = PureWindowsPath(name.strip())
        parts = written.parts[1:] if written.anchor else written.parts  # without a drive or a root
        name_too_long = any(len(os.fsencode(part)) > _MAX_NAME_BYTES for part in parts)
        if "\0" in name or len(name) > _MAX_PATH_LENGTH or name_too_long:
            return None
        if match := self._find_by_last_parts(parts, bases):
            return match

        # What is left is an absolute path, or one with "..": take it as it is written.
        literal = bases[0] / written.as_posix()
        if not os.path.exists(literal):  # noqa: PTH110 (Path's raises on a forbidden folder)
            return None
        if not self._is_inside(literal):
            raise UserError(
                f"{where}: {name[:200]!r} leads out of {self.images}. "
                "Name the folder that holds the images with --images."
            )
        return self.require_inside(Path(os.path.normpath(literal)))

    def find_in_folder(self, folder: Path, name: str) -> Path | None:
        """Find a folder's entry under that name, or else in another letter case or Unicode spelling."""
        if not (folder / name).exists():
            name = self._names_in(folder).get(_name_key(name), "")
        return self.require_inside(folder / name) if name else None

    def _image_folders_of(self, annotation: Path) -> list[Path]:
        """Return the folders in which an annotation file's image may lie, the likeliest first."""
        parts = annotation.parent.relative_to(self.source).parts
        beside = self.images.joinpath(*parts)
        folders = [beside]
        for depth in range(len(parts)):  # Annotations/a/1.xml goes with JPEGImages/a/1.jpg
            for name in ("JPEGImages", "images"):
                folders.append(self.images.joinpath(*parts[:depth], name, *parts[depth + 1 :]))
        return [*folders, beside / "JPEGImages", beside / "images", self.images]

    def _find_by_last_parts(self, parts: tuple[str, ...], bases: Sequence[Path]) -> Path | None:
        """Find the file of a path that may come from another machine, or return None.

        Leading `parts` are dropped one by one until the remaining folders exist below one of `bases`. The
        file is looked for there only: "C:/old/images/a.jpg" matches images/a.jpg.
        """
        for start in range(len(parts)):
            *parents, name = parts[start:]
            if ".." in parts[start:]:
                continue
            candidates = [base.joinpath(*parents) for base in bases]
            folders = [folder for folder in candidates if folder.is_dir()]
            for folder in folders:
                if match := self.find_in_folder(folder, name):
                    return match
            if folders:  # a shorter match could be another photo with the same name
                break
        return None

    def _is_inside(self, path: Path) -> bool:
        """Whether a path, with its links followed, lies in the source's folder or in that of the images."""
        real = Path(os.path.realpath(path))
        return any(real.is_relative_to(folder) for folder in self._allowed_folders)


def _name_key(name: str) -> str:
    """Return the form in which file names are compared: with one letter case, spacing and Unicode form."""
    return clean_name(name).casefold()


def _names_by_key(folder: Path) -> dict[str, str]:
    """Return the names of a folder's entries, each under its `_name_key`. A missing folder has none."""
    if not folder.is_dir():
        return {}
    names = sorted(os.listdir(folder))  # noqa: PTH208 (a Path for each would be slower)
    return {_name_key(name): name for name in names}


def _raise(error: OSError) -> None:
    """Raise the error that `os.walk` passes, which would otherwise skip an unreadable folder silently."""
    raise error
