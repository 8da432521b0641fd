"""The journal of an unfinished job: a line for each entry of the source that is done.

The job is `opdv data make`, and the source is its input. An entry is a photo, or a `Remark` on something left
out. A `Draft` holds a photo's regions (the places that are asked about) and remarks. A row is one training
example.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from megatron_opdv.labelling.drafts import Draft, load_photo
from megatron_opdv.labelling.photos import Entry, Remark
from megatron_opdv.migrations.made_rows import upgrade_journal_entry
from megatron_opdv.storage import Record, json_line, lock_or_refuse, read_lines

JOURNAL = ".journal.jsonl"


class Journal:
    """Iterates over the entries that are done. Each has `keys`, `split`, `rows`, `left_out` and `notes`.

    On opening, the file is truncated at the first line that is incomplete or whose images are missing.

    Args:
        folder: The output folder.
        file: The journal's file, open for appending.
        source: The entries that the lines stand for.

    Attributes:
        done: How many entries were done when it was opened.
    """

    def __init__(self, folder: Path, file: BinaryIO, source: Iterable[Entry]) -> None:
        """Count the lines that are intact, and truncate the file after them so that the rest is redone."""
        self.path = folder / JOURNAL
        self.done = 0
        self._file = file
        self._source = source
        for line in read_lines(self.path):
            if not line.record or not line.ended or any(missing_images(folder, line.record["rows"])):
                file.truncate(line.offset)
                break
            self.done += 1

    def add(self, draft: Draft, rows: list[Record]) -> None:
        """Append and flush the line of the source's next entry: its `rows`, and all its draft's remarks."""
        left_out = list(draft.left_out)
        for region in draft.regions:
            left_out += region.left_out
        record = {
            "keys": draft.keys,
            "split": draft.photo.split if draft.photo else None,
            "rows": rows,
            "left_out": left_out,
            "notes": draft.notes,
        }
        self._file.write(json_line(record).encode())
        self._file.flush()

    def __iter__(self) -> Iterator[Record]:
        """Yield each line's record in today's format. The journal must have a line for every entry."""
        for line, entry in zip(read_lines(self.path), self._source, strict=True):
            assert line.record
            photo = None if isinstance(entry, Remark) else entry
            yield upgrade_journal_entry(line.record, photo, load_photo)


@contextmanager
def open_journal(folder: Path, source: Iterable[Entry]) -> Iterator[Journal]:
    """Open or create the folder's journal, and lock it against other processes."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / JOURNAL).open("ab") as file:
        lock_or_refuse(file, f"another `opdv data make` is writing {folder}. Wait for it to end.")
        yield Journal(folder, file, source)


def missing_images(folder: Path, rows: Iterable[Record]) -> Iterator[Path]:
    """Yield the rows' images that are gone or empty. A row whose `images` is not a list is skipped."""
    for row in rows:
        names = row.get("images")
        if not isinstance(names, list):
            continue
        for name in names:
            path = folder / str(name)
            if not path.is_file() or not path.stat().st_size:
                yield path
