"""The output folder: a journal that grows by a line a photo, and at the end the files made from it."""

import fcntl
import hashlib
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

from megatron_opdv.config.settings import Settings
from megatron_opdv.data.readers import open_rows
from megatron_opdv.data.sheet import contact_sheet
from megatron_opdv.data.survey import views_at
from megatron_opdv.data.views import opd_v_views
from megatron_opdv.errors import UserError
from megatron_opdv.labelling.formats.files import RECORD
from megatron_opdv.labelling.photos import Remark
from megatron_opdv.storage import MADE_ROWS, Record, flush, json_line, read_lines

TRAIN, TEST, LEFT_OUT, SHEET, IMAGES = "train.jsonl", "test.jsonl", "left_out.jsonl", "sheet.png", "images"
NO_ZOOM_NEEDED = "training questions that the model already answers without the zoom"
_JOURNAL = ".journal.jsonl"


class Output:
    def __init__(self, folder: Path, settings: Record, journal: BinaryIO) -> None:
        self.folder, self._settings, self._journal = folder, settings, journal
        self.done = 0  # entries of the source
        for line in read_lines(folder / _JOURNAL):
            if not (line.record and line.ended):  # a kill cut it; the work goes on from there
                journal.truncate(line.offset)
                break
            self.done += 1

    def add(self, identity: str, rows: list[Record], left_out: list[Remark], notes: list[Remark]) -> None:
        entry = {"identity": identity, "rows": rows, "left_out": left_out, "notes": notes}
        self._journal.write(json_line(entry).encode())
        self._journal.flush()

    def finish(self, share: float, seed: int) -> Record:
        """Write the files, and return their counts."""
        held_out = self._held_out(share, seed)
        counts: Record = {
            "rows": {TRAIN: 0, TEST: 0},
            "photos": {TRAIN: 0, TEST: 0},
            "left_out": {},
            "notes": {},
        }
        with ExitStack() as stack:
            files = {
                name: stack.enter_context(_whole(self.folder / name)) for name in (TRAIN, TEST, LEFT_OUT)
            }
            for entry in self._entries():
                name, rows = TEST if entry["identity"] in held_out else TRAIN, []
                for row in entry["rows"]:
                    # Held-out rows all stay: without the easy ones, the model would start at 0% by design.
                    if row.pop("needs_zoom", True) or name == TEST:
                        rows.append(row)
                    else:
                        entry["left_out"].append(
                            (NO_ZOOM_NEEDED, f"{row['source']}, box {row['bbox']}: {row['answer']!r}")
                        )
                for (image,) in {tuple(row["images"]) for row in entry["rows"]} - {
                    tuple(row["images"]) for row in rows
                }:
                    self._remove(image)
                files[name].writelines(json_line(row).encode() for row in rows)
                files[LEFT_OUT].writelines(
                    json_line(Remark(*each)._asdict()).encode() for each in entry["left_out"]
                )
                counts["rows"][name] += len(rows)
                counts["photos"][name] += bool(rows)
                for kind in ("left_out", "notes"):
                    for reason, detail in entry[kind]:
                        counts[kind].setdefault(reason, {"count": 0, "first": detail})["count"] += 1
        if total := counts["rows"][TRAIN]:
            _draw_sheet(self.folder, total)
            MADE_ROWS.write(self.folder / RECORD, {"settings": self._settings, "counts": counts})
        else:  # so that the corrected command can use this folder
            shutil.rmtree(self.folder / IMAGES, ignore_errors=True)
            for name in (TRAIN, TEST, LEFT_OUT, RECORD):
                (self.folder / name).unlink()
        (self.folder / _JOURNAL).unlink()
        return counts

    def _remove(self, image: str) -> None:
        if (path := (self.folder / image).resolve()).is_relative_to(self.folder.resolve() / IMAGES):
            path.unlink(missing_ok=True)

    def _entries(self) -> Iterator[Record]:
        return (line.record for line in read_lines(self.folder / _JOURNAL) if line.record)

    def _held_out(self, share: float, seed: int) -> set[str]:
        """That share of the photos, but at least one and never all."""
        photos = {entry["identity"] for entry in self._entries() if entry["rows"]}
        count = min(max(round(share * len(photos)), share > 0), len(photos) - 1)
        return set(
            sorted(photos, key=lambda photo: hashlib.sha256(f"{seed}/{photo}".encode()).digest())[:count]
        )


def finished_counts(folder: Path, settings: Record) -> Record | None:
    """Those of the same job, if it has ended there. A folder that holds anything else is refused."""
    if not (folder / RECORD).exists():
        if folder.exists() and not folder.is_dir():
            raise UserError(f"--output: {folder} is a file. Name a new folder.")
        if taken := [name for name in (TRAIN, TEST, LEFT_OUT, SHEET, IMAGES) if (folder / name).exists()]:
            raise UserError(f"--output: {folder} already holds {taken[0]}. Name a new folder.")
        return None
    record = MADE_ROWS.read(folder / RECORD)
    earlier, journal = record.get("settings", {}), folder / _JOURNAL
    begun = "counts" in record or (journal.exists() and journal.stat().st_size)
    if begun and (changed := [name for name in settings if earlier.get(name) != settings[name]]):
        name = changed[0]
        was = (
            f"{name} {earlier.get(name)!r}, not {settings[name]!r}"
            if name.startswith("--")
            else f"other {name}"
        )
        raise UserError(
            f"--output: {folder} holds rows made with {was}. Name a new folder, or repeat that command."
        )
    if "counts" in record and (
        lost := [name for name in (TRAIN, TEST, IMAGES) if not (folder / name).exists()]
    ):
        raise UserError(f"--output: {folder} has lost its {lost[0]}. Name a new folder, or delete this one.")
    return record.get("counts")


@contextmanager
def open_output(folder: Path, settings: Record) -> Iterator[Output]:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / _JOURNAL).open("ab") as journal:
        try:
            fcntl.flock(journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another `opdv data make` is writing {folder}. Wait for it to end.") from None
        except OSError:
            pass  # some cluster file systems have no locks
        MADE_ROWS.write(folder / RECORD, {"settings": settings})
        yield Output(folder, settings, journal)


def _draw_sheet(folder: Path, rows: int) -> None:
    defaults = Settings(hf_model="", data_path=(), save=folder)
    views = views_at(1, partial(opd_v_views, defaults))
    contact_sheet(open_rows(folder / TRAIN), range(rows), views).save(folder / SHEET, compress_level=1)


@contextmanager
def _whole(path: Path) -> Iterator[BinaryIO]:
    """A file that gets its name only when all of it is written."""
    hidden = path.with_name(f".{path.name}.partial")
    with hidden.open("wb") as file:
        yield file
    flush(hidden)
    hidden.replace(path)
