"""Reads a benchmark from its published parquet files."""

import base64
import binascii
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from megatron_opdv.data.types import IMAGE_MARK, Row
from megatron_opdv.errors import UserError, first_line
from megatron_opdv.evaluation.benchmark_formats import BENCHMARKS, Item
from megatron_opdv.evaluation.questions import Question, QuestionSet, digest
from megatron_opdv.scoring.choices import extract_choice
from megatron_opdv.storage import Record

_LETTERS = ("A", "B", "C", "D", "E")


class _Location(NamedTuple):
    """Where a question's record is."""

    path: Path
    offset: int  # its index within that file

    def __str__(self) -> str:
        return f"{self.path}, row {self.offset + 1}"


def open_benchmark(name: str, copy: Path | None = None, style: str = "authors") -> QuestionSet:
    """Read the text of every question of a benchmark. Each image is read only when it is asked.

    Args:
        name: A key of BENCHMARKS.
        copy: A downloaded folder, or one parquet file. Without it, the benchmark comes from the hub.
        style: One of PROMPT_STYLES.
    """
    benchmark = BENCHMARKS[name]
    files = _find_files(name, copy or _download(name))
    items = []
    locations = []
    for path in files:
        for offset, record in enumerate(_read_text_columns(path, name)):
            location = _Location(path, offset)
            items.append(_parse(record, location, name, style))
            locations.append(location)
    if not items:
        raise UserError(f"{files[0]} has no rows. Download the benchmark again.")

    questions = []
    for row, (item, question_id) in enumerate(zip(items, _question_ids(items), strict=True)):
        question = Question(
            row=row,
            problem=IMAGE_MARK + item.prompt.replace(IMAGE_MARK, "").lstrip(),
            answers=(item.answer,),
            options=_options_for_scoring(item, name),
            id=question_id,
            categories=item.categories,
        )
        questions.append(question)

    file_sizes = [path.stat().st_size for path in files]
    texts = [(question.problem, question.answer) for question in questions]
    return QuestionSet(
        name=name,
        title=benchmark.title,
        # hrbench-4k and hrbench-8k share questions, and so their errors are not taken as independent.
        suite=name.partition("-")[0],
        questions=questions,
        fingerprint=digest([file_sizes, *texts]),
        read=partial(_read_rows, files, locations, benchmark.image_column),
    )


def _parse(record: Record, location: _Location, name: str, style: str) -> Item:
    """Parse a record of the benchmark `name`, and raise a UserError if it is not one."""
    try:
        item = BENCHMARKS[name].parse(record, style)
    except (KeyError, TypeError) as error:
        reason = f"column {error} is missing or of another type"
        raise _not_this_benchmark(location.path, name, reason) from None
    if not item.answer:
        raise UserError(f"{location}: it has no answer. Download the benchmark again.")
    return item


def _options_for_scoring(item: Item, name: str) -> dict[str, str]:
    """Return the options by which responses to an item of the benchmark `name` are read; none if open."""
    if item.options and extract_choice(item.answer, item.options):
        return item.options
    # A letter as the answer means multiple choice, even if the options are written unusually. But
    # ZoomBench has open questions, whose answer may be a letter that the image shows.
    if item.answer in _LETTERS and name != "zoombench":
        return dict.fromkeys(_LETTERS, "")
    return {}


def _question_ids(items: Sequence[Item]) -> list[int]:
    """Number the items from 0, with one number for all the option orders of one question."""
    id_by_key: dict[Hashable, int] = {}
    occurrences: Counter[Hashable] = Counter()
    ids = []
    for row, item in enumerate(items):
        key: Hashable = row
        if item.order is not None:
            # Two images may share a question's text. Its nth row in each option order is the nth image's.
            wording = (item.question, item.categories)
            occurrences[wording, item.order] += 1
            key = (wording, occurrences[wording, item.order])
        ids.append(id_by_key.setdefault(key, len(id_by_key)))
    return ids


def _download(name: str) -> Path:
    """Download a benchmark's files into the hub's cache, and return their folder."""
    from huggingface_hub import snapshot_download

    benchmark = BENCHMARKS[name]
    try:
        folder = snapshot_download(
            benchmark.repository, repo_type="dataset", allow_patterns=[benchmark.files]
        )
    except Exception as error:  # The hub client raises its own, httpx's and the system's.
        raise UserError(
            f"cannot download {benchmark.repository} ({first_line(error)}). "
            f"Run `hf download --repo-type dataset {benchmark.repository} --local-dir DIR` "
            f"where the hub is in reach, and pass --benchmark {name}=DIR."
        ) from None
    return Path(folder)


def _find_files(name: str, copy: Path) -> list[Path]:
    """Return the parquet files of a benchmark's copy, which is a folder or a single file."""
    if copy.is_file():
        return [copy]
    benchmark = BENCHMARKS[name]
    files = sorted(copy.glob(benchmark.files))
    if not files:  # the user may have named the folder that holds the files themselves
        files = sorted(copy.glob(Path(benchmark.files).name))
    if not files:
        raise UserError(
            f"--benchmark {name}: there is no {copy / benchmark.files}. "
            f"Give a copy of {benchmark.repository}."
        )
    # A download that stopped between shards would otherwise pass for the whole benchmark.
    num_shards = _shard_count(files[0])
    if len(files) < num_shards:
        raise UserError(
            f"--benchmark {name}: {copy} has {len(files)} of {num_shards} files. Download the rest."
        )
    return files


def _shard_count(path: Path) -> int:
    """Return the number of shards that a name like train-00000-of-00002.parquet gives, or else 1."""
    _, separator, rest = path.stem.rpartition("-of-")
    count = rest.partition("-")[0]
    return int(count) if separator and count.isdecimal() else 1


def _not_this_benchmark(path: Path, name: str, reason: str) -> UserError:
    """Return the error for a file that does not hold the benchmark `name`, for this `reason`."""
    return UserError(
        f"--benchmark {name}: cannot use {path}: {reason}. "
        f"Give the parquet files of {BENCHMARKS[name].repository}."
    )


def _read_text_columns(path: Path, name: str) -> list[Record]:
    """Return the records of one file of the benchmark `name`, without their images."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    image_column = BENCHMARKS[name].image_column
    try:
        with pq.ParquetFile(path) as file:
            columns = file.schema_arrow.names
            if image_column not in columns:
                raise _not_this_benchmark(path, name, f"column {image_column!r} is missing")
            # `crop_image` is ZoomBench's second column of images, which is not used.
            text_columns = [column for column in columns if column not in (image_column, "crop_image")]
            return file.read(text_columns).to_pylist()
    except (OSError, pa.ArrowException) as error:
        raise _not_this_benchmark(path, name, str(error).strip().rstrip(".")) from None


def _read_rows(
    files: Sequence[Path], locations: Sequence[_Location], image_column: str, wanted: Sequence[Question]
) -> Iterator[Row]:
    """Yield the wanted questions as rows with their images. `locations` has an entry for every row."""
    for path in files:
        by_offset = {}
        for question in wanted:
            location = locations[question.row]
            if location.path == path:
                by_offset[location.offset] = question
        for offset, image in _read_images(path, image_column, set(by_offset)):
            question = by_offset[offset]
            yield Row(
                index=question.row,
                where=str(locations[question.row]),
                problem=question.problem,
                images=(image,),
                answer=question.answer,
            )


def _read_images(path: Path, column: str, wanted: set[int]) -> Iterator[tuple[int, bytes]]:
    """Yield the offset and encoded image of each wanted record. It streams, as files are large."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            start = 0
            for group in range(file.num_row_groups):
                offsets = range(start, start + file.metadata.row_group(group).num_rows)
                start = offsets.stop
                if wanted.isdisjoint(offsets):
                    continue
                batches = file.iter_batches(
                    batch_size=1, row_groups=[group], columns=[column], use_threads=False
                )
                for offset, batch in zip(offsets, batches, strict=True):
                    if offset in wanted:
                        cell = batch[0][0].as_py()
                        yield offset, _image_bytes(cell)
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"{path} is damaged ({error}). Download the benchmark again.") from None


def _image_bytes(cell: Any) -> bytes:
    """Return the encoded image in a cell: bytes, base64 text, or a dictionary with either under "bytes".

    Any other cell gives empty bytes. Decoding them then fails with the row's number.
    """
    if isinstance(cell, dict):
        cell = cell.get("bytes")
    if isinstance(cell, bytes):
        return cell
    if not isinstance(cell, str):
        return b""
    try:
        return base64.b64decode(cell)
    except (binascii.Error, ValueError):
        return b""
