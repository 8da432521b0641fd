"""Reads a source: annotations in any of the formats, bare images or PDFs.

A source is the input of `opdv data make`. It gives entries: each is a `Photo` (an image or a PDF page, with
any boxes) or a `Remark` (why something is left out). A "bare" image has no annotations. A photo's file is
"guessed" if it is only the nearest match for the name that its annotation gives.
"""

import hashlib
import os
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from megatron_opdv.errors import RowError, UserError
from megatron_opdv.labelling.formats import detect, pdf
from megatron_opdv.labelling.formats.coco import is_annotations_folder, read_coco
from megatron_opdv.labelling.formats.files import Folders, is_image
from megatron_opdv.labelling.formats.labelme import read_labelme
from megatron_opdv.labelling.formats.splits import split_of_file, split_of_folders
from megatron_opdv.labelling.formats.voc import read_voc
from megatron_opdv.labelling.formats.yolo import read_yolo
from megatron_opdv.labelling.formats.yolo_folder import read_yolo_folder
from megatron_opdv.labelling.photos import UNREADABLE, Entry, Photo, Remark, looks_like_fractions

_ACCEPTED = "a COCO .json file, a YOLO data.yaml, a PDF, or a folder of annotations, images or PDFs"
_ONE_FILE = "photos of different names that match one file (--images names the parent of their folders)"


class Source:
    """Iterates over a source's photos, and over remarks on what it leaves out.

    It is read whole at once, so that a mistake shows before any work, and then kept in a temporary file.

    Args:
        path: A file of annotations, a PDF, or a folder.
        images: The folder of the images, if they are not with the annotations.
        ignore_labels: Whether to read a folder as bare images, whatever else it holds.

    Attributes:
        notes: What the user should know about how the source was read.
        count: The number of photos and remarks.
        annotated: Whether the photos have labelled boxes.
        copy_bytes: The disk space that a copy of each box's image takes.
        fingerprint: A hash of the images' names and sizes, and of their boxes.
        split_fingerprint: A hash of the source's own split.
    """

    def __init__(self, path: Path, images: Path | None = None, ignore_labels: bool = False) -> None:
        """Read the whole source into a temporary file, and raise UserError if it gives no usable photo."""
        if images and not images.is_dir():
            raise UserError(f"--images: {images} is not a folder")
        if not (path.is_dir() or path.is_file()):
            raise UserError(f"{path} is no file or folder; give {_ACCEPTED}")
        if ignore_labels and not path.is_dir():
            raise UserError(f"--ignore-labels needs a folder of images, and {path} is a file")
        self.path = path
        self.notes: list[str] = []
        self.count = 0
        self.annotated = False
        self.copy_bytes = 0
        self.fingerprint = ""
        self.split_fingerprint = ""

        self._images = images
        self._folders = Folders(path if path.is_dir() else path.parent, images)
        self._ambiguous_files: set[int] = set()  # hashes of the files that several names led to
        # The pickled entries, which may be too many for the memory.
        self._entries_file = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as this object)
        weakref.finalize(self, self._entries_file.close)
        try:
            entries = self._read_folder(ignore_labels) if path.is_dir() else self._read_file()
            self._store(entries)
        except OSError as error:
            raise UserError(f"{error.filename or path} cannot be read: {error.strerror}") from None
        self._require_photos()
        self._require_pixels()

    def __iter__(self) -> Iterator[Entry]:
        """Yield the stored entries. A photo becomes a remark if several names led to its guessed file."""
        self._entries_file.seek(0)
        for _ in range(self.count):
            entry = pickle.load(self._entries_file)
            if isinstance(entry, Photo) and entry.guessed and hash(entry.path) in self._ambiguous_files:
                entry = Remark(_ONE_FILE, f"{entry.listed_as!r} and another both match {entry.path}")
            yield entry

    def _store(self, entries: Iterator[Entry]) -> None:
        """Write the entries to the temporary file, and set the attributes that sum them up.

        A photo with no split gets the one that a folder above it is named after. Files to which several names
        lead are noted for `__iter__`.
        """
        digest = hashlib.sha256()
        split_digest = hashlib.sha256()
        first_names: dict[int, int] = {}  # each file's first name; hashes take less memory than paths
        for entry in entries:
            self.count += 1
            if isinstance(entry, Photo):
                if entry.split is None:
                    entry = replace(entry, split=split_of_folders(self._folders, entry.path))
                file_hash = hash(entry.path)
                name_hash = hash(entry.listed_as)
                if first_names.setdefault(file_hash, name_hash) != name_hash:
                    self._ambiguous_files.add(file_hash)

                file_bytes = entry.path.stat().st_size if entry.path.exists() else 0
                self.annotated = entry.annotations is not None
                self.copy_bytes += file_bytes * len(entry.annotations or ())
                identity = (self.count, entry.path.name, file_bytes, entry.size, entry.annotations)
                digest.update(repr(identity).encode())
                split_digest.update(repr(entry.split).encode())
            pickle.dump(entry, self._entries_file)
        self.fingerprint = f"{self.count}-{digest.hexdigest()[:16]}"
        self.split_fingerprint = split_digest.hexdigest()[:16]

    def _require_photos(self) -> None:
        """Refuse a source that gives nothing, or only remarks."""
        if any(isinstance(entry, Photo) for entry in self):
            return
        first = next(iter(self), None)
        if isinstance(first, Remark):
            raise UserError(f"{self.path} gives no image. Left out: {first.reason}, first {first.detail}")
        raise UserError(f"{self.path} gives no image. Give {_ACCEPTED}")

    def _require_pixels(self) -> None:
        """Raise UserError if the format's boxes should be in pixels, but most of them run from 0 to 1."""
        boxes = 0
        fractions = 0
        for entry in self:
            if isinstance(entry, Photo) and not entry.fractions:
                for annotation in entry.annotations or ():
                    boxes += 1
                    fractions += looks_like_fractions(annotation.box)
        if fractions > boxes / 2:
            raise UserError(
                f"{self.path}: {fractions:,} of {boxes:,} boxes run from 0 to 1, but this format's are in "
                "pixels. Multiply them by each image's width and height, or export them as YOLO."
            )

    def _read_file(self) -> Iterator[Entry]:
        """Read a source that is a single file, with the reader that its suffix and content call for."""
        suffix = self.path.suffix.lower()
        if suffix == ".json" and detect.json_format(self.path) == detect.LABELME:
            return read_labelme([self.path], self._folders)
        if suffix == ".json":
            return self._read_coco([self.path])
        if suffix in (".yaml", ".yml"):
            return read_yolo(self.path, self._folders)
        if suffix == ".pdf":
            return self._read_bare([self.path])
        raise UserError(f"{self.path} is not {_ACCEPTED}; give one of those")

    def _read_folder(self, ignore_labels: bool) -> Iterator[Entry]:
        """Detect the annotation format of a source that is a folder, and return that format's entries.

        With `ignore_labels`, or if it has no annotations, its images and PDFs are read as bare images.
        """
        folders = self._folders
        files = list(folders.walk(self.path))
        if ignore_labels:
            return self._read_bare(map(folders.require_inside, files))
        by_format = detect.find_annotations(files, folders)
        if not by_format:
            detect.refuse_unread_labels(files, folders)
            self._note_labels_nearby()
            return self._read_bare(map(folders.require_inside, files))

        chosen, *others = by_format
        for other in others:
            self.notes.append(f"{chosen} files are read, and not {other} files such as {by_format[other][0]}")
        paths = by_format[chosen]
        if chosen == detect.YOLO_FOLDER:
            return read_yolo_folder(files, folders)
        if chosen == detect.VOC:
            return self._with_unlabelled(read_voc(paths, folders))
        if chosen == detect.LABELME:
            return self._with_unlabelled(read_labelme(paths, folders))
        if chosen == detect.COCO:
            self._note_damaged_splits(files, paths)
            return self._with_unlabelled(self._read_coco(paths))
        if len(paths) > 1:
            raise UserError(f"{self.path} has both {paths[0]} and {paths[1]}; give the one that you mean")
        return read_yolo(paths[0], Folders(paths[0].parent, self._images))

    def _read_coco(self, paths: list[Path]) -> Iterator[Entry]:
        """Yield the photos of several COCO files, each once.

        If the files lie in a folder named `annotations`, `self._folders` is moved up to that folder's parent.
        """
        folder = self._folders.source
        if is_annotations_folder(folder):  # the images lie beside that folder
            if not folder.name:  # "." has no parent
                folder = folder.absolute()
            self._folders = Folders(folder.parent, self._images)
            paths = [path if path.is_relative_to(folder) else path.absolute() for path in paths]

        # A file of all the photos may lie beside the files of its splits.
        first_files: dict[int, Path] = {}
        for path in paths:
            for entry in read_coco(path, self._folders):
                if isinstance(entry, Photo) and len(paths) > 1:
                    key = hash((entry.path, entry.annotations, entry.split or "train"))
                    if first_files.setdefault(key, path) != path:
                        entry = Remark("photos that another file lists too", f"{path}: {entry.listed_as!r}")
                yield entry

    def _with_unlabelled(self, entries: Iterator[Entry]) -> Iterator[Entry]:
        """Yield `entries`, and then a photo with no boxes for each image that none of them names.

        Those images are later counted as left out.
        """
        folders = self._folders
        named = set()
        for entry in entries:
            if isinstance(entry, Photo):
                named.add(hash(entry.path))
            yield entry
        for path in folders.walk(folders.images):
            if is_image(path) and hash(path) not in named:
                yield Photo(path, annotations=())

    def _note_damaged_splits(self, files: list[Path], coco_files: list[Path]) -> None:
        """Add a note on each JSON file that is named after a split, such as val.json, and does not parse."""
        for file in files:
            if file.suffix.lower() != ".json" or file in coco_files or not split_of_file(file.stem):
                continue
            if error := detect.json_error(file):
                self.notes.append(f"a file is not read: {error}")

    def _note_labels_nearby(self) -> None:
        """Add a note if the source is a data set's folder of images, and its labels lie beside it."""
        folder = self.path.absolute()
        for parent in (folder, folder.parent):
            if parent.name.lower() not in ("images", "jpegimages"):
                continue
            for name in ("labels", "annotations", "Annotations"):
                labels = parent.with_name(name)
                if os.path.isdir(labels):  # noqa: PTH112 (Path's raises on a forbidden folder)
                    self.notes.append(f"{labels} is not read; to use it, give {parent.parent}")

    def _read_bare(self, files: Iterable[Path]) -> Iterator[Entry]:
        """Yield a photo with no annotations for each image, and for each page of a PDF."""
        if self._images:
            raise UserError(f"--images has no effect, as {self.path} has no annotations; remove it")
        for file in files:
            if is_image(file):
                yield Photo(file)
            elif file.suffix.lower() == ".pdf":
                try:
                    for page in range(1, pdf.page_count(file) + 1):
                        yield Photo(file, page=page)
                except RowError as error:
                    yield Remark(UNREADABLE, str(error))
            else:
                yield Remark("files that are neither an image nor a PDF", str(file))
