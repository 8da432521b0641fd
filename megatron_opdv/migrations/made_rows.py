"""Output folders of `opdv data make` that earlier releases wrote.

make.json records a job's settings and counts. An unfinished job also has a journal, with an entry for each
photo: its rows, and its `keys`, which are hashes that copies of the photo share.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from megatron_opdv.data.collection.image_identity import image_keys
from megatron_opdv.migrations.fingerprints import upgrade_fingerprint
from megatron_opdv.storage import Record

if TYPE_CHECKING:
    from PIL.Image import Image

    from megatron_opdv.labelling.photos import Photo

_MAKE_AGAIN = (
    "an earlier release made these rows. It kept no source's own split, and left the red box out of "
    "the crops of labelled boxes. For a new run, make them again in a new folder"
)


def upgrade_record(record: Record, current_settings: Record) -> Record:
    """Return the content of a make.json in today's format.

    Args:
        record: What the file holds: `settings`, and `counts` once the job has ended.
        current_settings: The settings of the command at hand. They stand in for what an earlier release did
            not record, so that the same command still counts as the same job.

    Returns:
        The record. If its rows are worth making again, its `counts` say why under `advice`.
    """
    settings = dict(record.get("settings", {}))
    settings.setdefault("splits", current_settings.get("splits"))
    settings.setdefault("--no-red-box", False)
    if "weights" in settings:
        settings["weights"] = upgrade_fingerprint(settings["weights"], current_settings.get("weights"))
    upgraded = record | {"settings": settings}

    counts = record.get("counts")
    if counts and "source_splits" not in counts:
        upgraded["counts"] = counts | {"source_splits": [], "held_out_splits": [], "advice": _MAKE_AGAIN}
    return upgraded


def upgrade_journal_entry(
    entry: Record,
    photo: Photo | None,
    load_photo: Callable[[Photo], Image],
) -> Record:
    """Return a journal's entry in today's format.

    It gets its photo's `keys` and `split`, the red box inside its crops, and each label as a `category`. A
    row that a model answered did not record its label, and stays without a category.

    Args:
        entry: A line of the journal of an unfinished job.
        photo: The photo that the entry is about; None if the source could not read it.
        load_photo: Decodes a photo. It is called only for an entry of an earlier release.
    """
    if photo and photo.annotations:
        for row in entry["rows"]:
            if "answer" in row and "model_labelled" not in row:
                row.setdefault("category", row["answer"])
    if "keys" in entry:
        return entry
    if not entry["rows"] or photo is None:
        return entry | {"keys": [], "split": None}
    image = load_photo(photo)
    line_width = max(3, round(max(image.size) / 256))  # of the red box that the earlier release drew
    for row in entry["rows"]:
        if photo.annotations and "model_labelled" not in row:
            # The pixels by which the crop exceeds the box, so that it shows the red line.
            row["bbox_margin"] = 2 * line_width
    return entry | {"keys": image_keys(image, photo.path.name), "split": photo.split}
