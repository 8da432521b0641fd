"""Tells what kind of source a path is, and reads it."""

import hashlib
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path

from megatron_opdv.errors import RowError, UserError
from megatron_opdv.labelling.formats import pdf
from megatron_opdv.labelling.formats.coco import read_coco
from megatron_opdv.labelling.formats.files import Folders, is_image
from megatron_opdv.labelling.formats.voc import read_voc
from megatron_opdv.labelling.formats.yolo import read_yolo
from megatron_opdv.labelling.photos import UNREADABLE, Photo, Remark

_KINDS = "a COCO .json file, a YOLO data.yaml, a PDF, or a folder of Pascal VOC files, images or PDFs"


class Source:
    """Read whole at once, so that a mistake shows before any work, and then kept in a temporary file."""

    def __init__(self, path: Path, images: Path | None = None) -> None:
        if images and not images.is_dir():
            raise UserError(f"--images: {images} is not a folder")
        if not (path.is_dir() or path.is_file()):
            raise UserError(f"{path} is no file or folder; give {_KINDS}")
        self.path, self.folders = path, Folders(path if path.is_dir() else path.parent, images)
        self.notes: list[str] = []
        self.count = self.photos = 0  # with and without the remarks
        self.annotated = False
        self.copy_bytes = 0  # of one copy of its image for each box
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as this object)
        weakref.finalize(self, self._spool.close)
        digest = hashlib.sha256()
        try:
            for entry in self._read(images):
                pickle.dump(entry, self._spool)
                self.count += 1
                if isinstance(entry, Photo):
                    size = entry.path.stat().st_size if entry.path.exists() else 0
                    self.photos += 1
                    self.annotated = entry.annotations is not None
                    self.copy_bytes += size * len(entry.annotations or ())
                    digest.update(
                        repr((self.count, entry.path.name, size, entry.size, entry.annotations)).encode()
                    )
        except OSError as error:
            raise UserError(f"{error.filename or path} cannot be read: {error.strerror}") from None
        self.fingerprint = f"{self.count}-{digest.hexdigest()[:16]}"
        if not self.photos:
            first = next(iter(self), None)
            why = (
                f"Left out: {first.reason}, first {first.detail}"
                if isinstance(first, Remark)
                else f"Give {_KINDS}"
            )
            raise UserError(f"{path} gives no image. {why}")

    def __iter__(self) -> Iterator[Photo | Remark]:
        self._spool.seek(0)
        return (pickle.load(self._spool) for _ in range(self.count))

    def _read(self, images: Path | None) -> Iterator[Photo | Remark]:
        path, folders = self.path, self.folders
        suffix = "" if path.is_dir() else path.suffix.lower()
        if suffix == ".json":
            return read_coco(path, folders)
        if suffix in (".yaml", ".yml"):
            return read_yolo(path, folders)
        if path.is_dir() and any(file.suffix.lower() == ".xml" for file in folders.walk(path)):
            return read_voc(folders)
        if not (path.is_dir() or suffix == ".pdf"):
            raise UserError(f"{path} is not {_KINDS}; give one of those")
        if images:
            raise UserError(f"--images has no effect, as {path} has no annotations; remove it")
        return self._bare(map(folders.inside, folders.walk(path)) if path.is_dir() else [path])

    def _bare(self, files: Iterable[Path]) -> Iterator[Photo | Remark]:
        for file in files:
            if is_image(file):
                yield Photo(file)
            elif file.suffix.lower() == ".pdf":
                try:
                    yield from (Photo(file, page=page + 1) for page in range(pdf.page_count(file)))
                except RowError as error:
                    yield Remark(UNREADABLE, str(error))
            else:
                if file.suffix.lower() in (".json", ".yaml", ".yml") and not self.notes:
                    self.notes.append(
                        f"{file} is not read; if it holds boxes, give it in place of the folder"
                    )
                yield Remark("files that are neither an image nor a PDF", str(file))
