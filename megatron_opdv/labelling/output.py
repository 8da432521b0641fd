"""The output folder: its files, which are made from the journal at the end, and its record.

The journal has a line for each photo of the source, with the rows (training examples) made from it. The
record is make.json: the job's settings and, once it has finished, its counts. A "remark" is a reason and a
detail, on something left out or worth noting. A photo's `source_key` is a hash that its copies share. The
source's "own split" is the train, validation or test part in which its annotations put a photo.
"""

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
from megatron_opdv.labelling.holdout import Holdout, PhotoIdentity, choose_holdout
from megatron_opdv.labelling.journal import JOURNAL, Journal, missing_images
from megatron_opdv.labelling.photos import Remark
from megatron_opdv.migrations.made_rows import upgrade_record
from megatron_opdv.storage import MADE_ROWS, Record, flush, json_line, parse_object, read_lines

TRAIN = "train.jsonl"
TEST = "test.jsonl"
LEFT_OUT = "left_out.jsonl"
SHEET = "sheet.png"
IMAGES = "images"

NO_ZOOM_NEEDED = "training questions that the model already answers without the zoom"
STRAY_COPY = "training photos of which the source holds a copy out"


def finish(folder: Path, journal: Journal, settings: Record, share: float, seed: int) -> Record:
    """Split a complete journal's rows, write the folder's files, and remove the journal.

    If there is no training row, all that the job wrote is removed.

    Args:
        settings: What make.json records.
        share: Of the photos to hold out, where the source has no split of its own.

    Returns:
        The counts that make.json stores. `rows` and `photos` go by file name. `left_out` and `notes` have a
        `count` and the `first` case for each reason. `source_splits` lists the source's own splits, and
        `held_out_splits` those of them that make the test file.
    """
    photos = [PhotoIdentity(entry["keys"], entry["split"]) for entry in journal if entry["rows"]]
    has_train = any(entry["split"] == "train" for entry in journal)
    holdout = choose_holdout(photos, share, seed, has_train)
    counts = _write_rows(folder, journal, holdout)
    counts["source_splits"] = sorted({photo.split for photo in photos if photo.split})
    counts["held_out_splits"] = sorted(holdout.held_out_splits.intersection(counts["source_splits"]))

    if counts["rows"][TRAIN]:
        _draw_sheet(folder, counts["rows"][TRAIN])
        MADE_ROWS.write(folder / RECORD, {"settings": settings, "counts": counts})
    else:  # so that the corrected command can use this folder
        shutil.rmtree(folder / IMAGES, ignore_errors=True)
        for name in (TRAIN, TEST, LEFT_OUT, RECORD):
            (folder / name).unlink()
    journal.path.unlink()
    return counts


def _write_rows(folder: Path, journal: Journal, holdout: Holdout) -> Record:
    """Write the training, the test and the left-out file, and return their counts.

    It also deletes the images of the rows that are dropped here.
    """
    counts: Record = {"rows": {TRAIN: 0, TEST: 0}, "photos": {TRAIN: 0, TEST: 0}, "left_out": {}, "notes": {}}
    # One key for each journal entry that has rows, in the journal's order.
    source_keys = iter(holdout.source_keys)
    with ExitStack() as stack:
        files = {name: stack.enter_context(_atomic_writer(folder / name)) for name in (TRAIN, TEST, LEFT_OUT)}
        for entry in journal:
            if entry["rows"]:
                source_key = next(source_keys)
                name = TEST if source_key in holdout.held_out else TRAIN
                rows = _kept_rows(entry, source_key, holdout)
                _remove_unused_images(folder, entry["rows"], rows)
                files[name].writelines(json_line(row).encode() for row in rows)
                counts["rows"][name] += len(rows)
                if rows:
                    counts["photos"][name] += 1

            for reason, detail in entry["left_out"]:
                files[LEFT_OUT].write(json_line({"reason": reason, "detail": detail}).encode())
            _tally(counts["left_out"], entry["left_out"])
            _tally(counts["notes"], entry["notes"])
    return counts


def _tally(tallies: Record, remarks: list[tuple[str, str]]) -> None:
    """Count the remarks by their reason, and keep the first detail of each reason."""
    for reason, detail in remarks:
        tally = tallies.setdefault(reason, {"count": 0, "first": detail})
        tally["count"] += 1


def _kept_rows(entry: Record, source_key: str, holdout: Holdout) -> list[Record]:
    """Return the rows of one journal entry (a photo) that go into the training or the test file.

    A training photo is dropped if a copy of it is held out, and a training row if the model answers it
    without the crop. Each drop adds a remark to `entry["left_out"]`.
    """
    if holdout.is_stray_copy(source_key, entry["split"]):
        entry["left_out"].append(Remark(STRAY_COPY, entry["rows"][0]["source"]))
        return []
    origin = {"source_key": source_key}
    if entry["split"]:
        origin["source_split"] = entry["split"]

    rows = []
    for row in entry["rows"]:
        # Held-out rows all stay: without the easy ones, the model would start at 0% by design.
        needs_zoom = row.pop("needs_zoom", True)
        if needs_zoom or source_key in holdout.held_out:
            rows.append(row | origin)
        else:
            detail = f"{row['source']}, box {row['bbox']}: {row['answer']!r}"
            entry["left_out"].append(Remark(NO_ZOOM_NEEDED, detail))
    return rows


def _remove_unused_images(folder: Path, drafted: list[Record], kept: list[Record]) -> None:
    """Delete the images that a photo's `drafted` rows name and its `kept` rows do not.

    A file outside the output folder's images/ is never deleted.
    """
    drafted_images = {row["images"][0] for row in drafted}
    kept_images = {row["images"][0] for row in kept}
    for name in drafted_images - kept_images:
        path = (folder / name).resolve()
        if path.is_relative_to(folder.resolve() / IMAGES):
            path.unlink(missing_ok=True)


def finished_counts(folder: Path, settings: Record) -> Record | None:
    """Check that the folder is new, or belongs to the job with these settings.

    Returns:
        That job's counts if it has finished there, and None if there is work to do.

    Raises:
        UserError: If the folder holds anything else, or has lost some of its files.
    """
    if not (folder / RECORD).exists():
        _require_unused(folder)
        return None

    record = upgrade_record(MADE_ROWS.read(folder / RECORD), settings)
    journal = folder / JOURNAL
    is_finished = "counts" in record
    has_progress = journal.exists() and journal.stat().st_size > 0
    if is_finished or has_progress:
        _require_same_settings(folder, record["settings"], settings)
    if is_finished:
        _require_intact(folder)
    return record.get("counts")


def _require_unused(folder: Path) -> None:
    """Raise UserError if the output folder is a file, or holds a file that this job would overwrite."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"--output: {folder} is a file. Name a new folder.")
    taken = [name for name in (TRAIN, TEST, LEFT_OUT, SHEET, IMAGES) if (folder / name).exists()]
    if taken:
        raise UserError(f"--output: {folder} already holds {taken[0]}. Name a new folder.")


def _require_same_settings(folder: Path, earlier: Record, settings: Record) -> None:
    """Raise UserError at the first of `settings` that differs from those of the folder's earlier job."""
    for name, value in settings.items():
        if earlier.get(name) == value:
            continue
        is_flag = name.startswith("--")  # the others are hashes, which would tell the user nothing
        difference = f"{name} {earlier.get(name)!r}, not {value!r}" if is_flag else f"other {name}"
        raise UserError(
            f"--output: {folder} holds rows made with {difference}. "
            "Name a new folder, or repeat that command."
        )


def _require_intact(folder: Path) -> None:
    """Raise UserError if a finished output folder has lost a file of rows, or an image that they name."""
    fix = "Name a new folder, or delete this one."
    for name in (TRAIN, TEST, IMAGES):
        if not (folder / name).exists():
            raise UserError(f"--output: {folder} has lost its {name}. {fix}")
    lost: set[Path] = set()
    for name in (TRAIN, TEST):
        rows = (line.record for line in read_lines(folder / name) if line.record)
        lost.update(missing_images(folder, rows))
    if lost:
        raise UserError(f"--output: {folder} has lost {len(lost):,} of its images, first {min(lost)}. {fix}")


def has_model_labels(folder: Path) -> bool:
    """Whether `opdv data make` made the rows in this folder, and a model wrote their answers."""
    path = folder / RECORD
    record = parse_object(path.read_bytes()) if path.is_file() else None
    return bool(record and record.get("settings", {}).get("--hf-model"))


def _draw_sheet(folder: Path, row_count: int) -> None:
    """Save a contact sheet: some training rows' images, as OPD-V's student and teachers see them."""
    defaults = Settings.without_run()
    views = views_at(step=1, teacher_views=partial(opd_v_views, defaults))
    sheet = contact_sheet(open_rows(folder / TRAIN), range(row_count), views)
    sheet.save(folder / SHEET, compress_level=1)


@contextmanager
def _atomic_writer(path: Path) -> Iterator[BinaryIO]:
    """Open a file that gets its name only when all of it is written."""
    hidden = path.with_name(f".{path.name}.partial")
    with hidden.open("wb") as file:
        yield file
    flush(hidden)
    hidden.replace(path)
