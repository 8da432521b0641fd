"""The output folder: its files, which are made from the journal at the end, and its record."""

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
from megatron_opdv.labelling.journal import JOURNAL, Journal, lost_images
from megatron_opdv.labelling.photos import Remark
from megatron_opdv.labelling.sides import Member, Sides, choose_sides
from megatron_opdv.migrations.made_rows import upgrade_record
from megatron_opdv.storage import MADE_ROWS, Record, flush, json_line, read_lines

TRAIN = "train.jsonl"
TEST = "test.jsonl"
LEFT_OUT = "left_out.jsonl"
SHEET = "sheet.png"
IMAGES = "images"

NO_ZOOM_NEEDED = "training questions that the model already answers without the zoom"
STRAY_COPY = "training photos of which the source holds a copy out"


def finish(folder: Path, journal: Journal, settings: Record, share: float, seed: int) -> Record:
    """Split the journal's rows, write the folder's files, and return their counts."""
    photos = [Member(entry["keys"], entry["split"]) for entry in journal if entry["rows"]]
    has_train = any(entry["split"] == "train" for entry in journal)
    sides = choose_sides(photos, share, seed, has_train)
    counts = _write_rows(folder, journal, sides)
    counts["source_splits"] = sorted({photo.split for photo in photos if photo.split})
    counts["held_out_splits"] = sorted(sides.held_out_splits.intersection(counts["source_splits"]))

    if total := counts["rows"][TRAIN]:
        _draw_sheet(folder, total)
        MADE_ROWS.write(folder / RECORD, {"settings": settings, "counts": counts})
    else:  # so that the corrected command can use this folder
        shutil.rmtree(folder / IMAGES, ignore_errors=True)
        for name in (TRAIN, TEST, LEFT_OUT, RECORD):
            (folder / name).unlink()
    journal.path.unlink()
    return counts


def _write_rows(folder: Path, journal: Journal, sides: Sides) -> Record:
    counts: Record = {"rows": {TRAIN: 0, TEST: 0}, "photos": {TRAIN: 0, TEST: 0}, "left_out": {}, "notes": {}}
    source_keys = iter(sides.source_keys)
    with ExitStack() as stack:
        files = {name: stack.enter_context(_whole(folder / name)) for name in (TRAIN, TEST, LEFT_OUT)}
        for entry in journal:
            if entry["rows"]:
                source_key = next(source_keys)
                name = TEST if source_key in sides.held_out else TRAIN
                rows = _kept_rows(entry, source_key, sides)
                _remove_unused_images(folder, entry["rows"], rows)
                files[name].writelines(json_line(row).encode() for row in rows)
                counts["rows"][name] += len(rows)
                counts["photos"][name] += bool(rows)

            for reason, detail in entry["left_out"]:
                files[LEFT_OUT].write(json_line({"reason": reason, "detail": detail}).encode())
            for kind in ("left_out", "notes"):
                for reason, detail in entry[kind]:
                    counts[kind].setdefault(reason, {"count": 0, "first": detail})["count"] += 1
    return counts


def _kept_rows(entry: Record, source_key: str, sides: Sides) -> list[Record]:
    """Return a photo's rows as they are written. The others are added to its `left_out`."""
    if sides.is_stray_copy(source_key, entry["split"]):
        entry["left_out"].append(Remark(STRAY_COPY, entry["rows"][0]["source"]))
        return []
    origin = {"source_key": source_key}
    if entry["split"]:
        origin["source_split"] = entry["split"]

    rows = []
    for row in entry["rows"]:
        # Held-out rows all stay: without the easy ones, the model would start at 0% by design.
        if row.pop("needs_zoom", True) or source_key in sides.held_out:
            rows.append(row | origin)
        else:
            detail = f"{row['source']}, box {row['bbox']}: {row['answer']!r}"
            entry["left_out"].append(Remark(NO_ZOOM_NEEDED, detail))
    return rows


def _remove_unused_images(folder: Path, drafted: list[Record], kept: list[Record]) -> None:
    for name in {row["images"][0] for row in drafted} - {row["images"][0] for row in kept}:
        path = (folder / name).resolve()
        if path.is_relative_to(folder.resolve() / IMAGES):
            path.unlink(missing_ok=True)


def finished_counts(folder: Path, settings: Record) -> Record | None:
    """Return the counts of the same job, if it has ended there. A folder with anything else is refused."""
    if not (folder / RECORD).exists():
        if folder.exists() and not folder.is_dir():
            raise UserError(f"--output: {folder} is a file. Name a new folder.")
        if taken := [name for name in (TRAIN, TEST, LEFT_OUT, SHEET, IMAGES) if (folder / name).exists()]:
            raise UserError(f"--output: {folder} already holds {taken[0]}. Name a new folder.")
        return None

    record = upgrade_record(MADE_ROWS.read(folder / RECORD), settings)
    journal = folder / JOURNAL
    if "counts" in record or (journal.exists() and journal.stat().st_size):
        _require_same(folder, record["settings"], settings)
    if "counts" in record:
        _require_whole(folder)
    return record.get("counts")


def _require_same(folder: Path, earlier: Record, settings: Record) -> None:
    for name, value in settings.items():
        if earlier.get(name) == value:
            continue
        was = f"{name} {earlier.get(name)!r}, not {value!r}" if name.startswith("--") else f"other {name}"
        raise UserError(
            f"--output: {folder} holds rows made with {was}. Name a new folder, or repeat that command."
        )


def _require_whole(folder: Path) -> None:
    fix = "Name a new folder, or delete this one."
    for name in (TRAIN, TEST, IMAGES):
        if not (folder / name).exists():
            raise UserError(f"--output: {folder} has lost its {name}. {fix}")
    rows = (line.record for name in (TRAIN, TEST) for line in read_lines(folder / name) if line.record)
    if lost := set(lost_images(folder, rows)):
        raise UserError(f"--output: {folder} has lost {len(lost):,} of its images, first {min(lost)}. {fix}")


def _draw_sheet(folder: Path, rows: int) -> None:
    defaults = Settings.without_run()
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
