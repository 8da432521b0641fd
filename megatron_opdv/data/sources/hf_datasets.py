"""Arrow files, WebDataset shards and data sets on the hub, all loaded by the `datasets` library."""

import re
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import datasets

from megatron_opdv.data.records.columns import NAMES, Columns, plain_name
from megatron_opdv.data.sources.features import decoded
from megatron_opdv.data.split_names import split_named
from megatron_opdv.errors import UserError, first_line

# The extension of an image in a WebDataset shard, such as "jpg", "0.jpg" or "teacher_image.png".
_IMAGE_EXTENSION = re.compile(
    r"(?i)(?P<label>.*?)\.?\b(jpe?g|png|webp|gif|bmp|tiff?|p[pg]m|jp2|avif|hei[cf])"
)

# Otherwise `datasets` would report to its makers' server whenever a local file is opened.
datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False


class DatasetRecords:
    """The records of a memory-mapped `datasets.Dataset`. `files` are the Arrow files that hold them."""

    def __init__(self, dataset: datasets.Dataset) -> None:
        self._table = dataset.data
        self._features = dataset.features
        self.names = dataset.column_names
        self.files = [Path(file["filename"]) for file in dataset.cache_files]

    def __len__(self) -> int:
        return self._table.num_rows

    def location(self, index: int) -> str:
        return f"row {index + 1}"

    def read(self, index: int) -> object:
        """Return one row as a dict, with its images still encoded. Raises ValueError if it is bad."""
        row = self._table.fast_slice(index, 1)
        row.validate(full=True)  # raises a ValueError where a damaged file would crash the process
        record = decoded(row.to_pylist()[0], self._features)
        # Only the samples of a WebDataset shard have this column.
        if "__key__" in record:
            return _webdataset_record(record)
        return record

    def column(self, name: str) -> list[object]:
        """Return one column's value in every row."""
        values = self._table.column(name).to_pylist()
        return [decoded(value, self._features[name]) for value in values]


def open_arrow(path: Path, is_stream: bool) -> DatasetRecords:
    """Open one Arrow file. A stream, which `datasets` writes, is read in place; a Feather file is copied."""
    with _loading(path, "copy or write it again"):
        if is_stream:
            return DatasetRecords(datasets.Dataset.from_file(str(path)))
        return _load_file("arrow", path)


def open_saved(folder: Path) -> DatasetRecords:
    """Open a folder that `Dataset.save_to_disk` wrote."""
    with _loading(folder, "copy or write it again"):
        dataset = datasets.load_from_disk(str(folder.absolute()), keep_in_memory=False)
        return DatasetRecords(dataset)


def open_webdataset(path: Path, columns: Columns) -> DatasetRecords:
    """Open one WebDataset shard, which `datasets` copies to its cache."""
    with _loading(path, "give a WebDataset shard, with files such as 0001.jpg and 0001.json, or unpack it"):
        return _load_file("webdataset", path, features=_shard_features(path, columns))


def open_hub(name: str, splits: tuple[str, ...], offline: bool) -> DatasetRecords:
    """Open one split of a data set on the hub, downloading it if need be.

    Args:
        name: OWNER/NAME[:SUBSET[:SPLIT]].
        splits: If `name` has no SPLIT, the first of these that the data set has is taken.
        offline: Use the cache only, as the hub cannot be reached.
    """
    repository, _, rest = name.partition(":")
    subset, _, given_split = rest.partition(":")
    loaded = _load_from_hub(name, repository, subset, offline)
    available = [str(split) for split in loaded]
    chosen = given_split or _choose_split(available, splits)
    if chosen not in available:
        raise UserError(
            f"{name} has no single `{given_split or splits[0]}` split, but {', '.join(available)}; "
            f"name the one that you mean, as in {repository}:{subset}:{available[0]}"
        )
    return DatasetRecords(loaded[chosen])


def _load_from_hub(name: str, repository: str, subset: str, offline: bool) -> datasets.DatasetDict:
    """Load every split of a repository's `subset`, or of its default one. Errors call it `name`."""
    was_offline = datasets.config.HF_HUB_OFFLINE
    datasets.config.HF_HUB_OFFLINE = was_offline or offline  # or it would try again for minutes
    try:
        return datasets.load_dataset(repository, subset or None, keep_in_memory=False)
    except Exception as error:  # the library raises many kinds
        if offline:
            raise UserError(
                f"data file {name} does not exist, the hub cannot be reached, and no data set of that name "
                "opens from the cache. Check the path, or the network"
            ) from None
        cause = error.__cause__ or error
        reason = " ".join(str(cause).split())[:400]
        raise UserError(
            f"{name} cannot be loaded from the hub ({reason}). To choose a subset, give {repository}:SUBSET"
        ) from None
    finally:
        datasets.config.HF_HUB_OFFLINE = was_offline


def _choose_split(available: list[str], wanted: tuple[str, ...]) -> str | None:
    """Return the available split that stands for the first of `wanted`, as "val" does for "validation".

    Returns None if there is none, or if several stand for the same one.
    """
    for split in wanted:
        if split in available:
            return split
        matches = [name for name in available if split_named(name) == split]
        if matches:
            return matches[0] if len(matches) == 1 else None
    return None


def _load_file(builder: str, path: Path, **options: Any) -> DatasetRecords:
    """Load one file with the named builder of `datasets`, which copies it to its cache."""
    stat = path.stat()
    cache_key = (stat.st_mtime_ns, stat.st_size)
    # A list of this type is taken as it is. A plain name would be read as a pattern.
    files = datasets.data_files.DataFilesList([str(path.absolute())], [cache_key])
    data_files = datasets.data_files.DataFilesDict(train=files)
    dataset = datasets.load_dataset(
        builder, data_files=data_files, split="train", keep_in_memory=False, **options
    )
    return DatasetRecords(dataset)


@contextmanager
def _loading(path: Path, fix: str) -> Iterator[None]:
    """Load with no progress bars, and turn the library's errors into one with the path and the `fix`."""
    had_bars = not datasets.are_progress_bars_disabled()
    datasets.disable_progress_bars()
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # the library raises many kinds
        cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
        if isinstance(cause, OSError) and cause.errno:
            fix = f"check its permissions, and that {datasets.config.HF_DATASETS_CACHE} can be written to"
        raise UserError(f"{path} cannot be read ({first_line(cause)}); {fix}") from None
    finally:
        if had_bars:
            datasets.enable_progress_bars()


def _shard_features(path: Path, columns: Columns) -> datasets.Features:
    """Return a column's type for each extension in a WebDataset shard: all after a name's first dot.

    Left alone, `datasets` takes the columns and their types from the first five samples, and so
    drops the fields and image formats that come later.

    Raises:
        ValueError: If no file could hold a question.
    """
    with tarfile.open(path) as archive:
        names = [Path(member.name).name for member in archive if member.isfile()]
    extensions = {name.partition(".")[2] for name in names if not name.startswith(".")}

    features: dict[str, Any] = {"__key__": datasets.Value("string")}
    for extension in sorted(extensions):
        file_type = extension.rpartition(".")[2].lower()
        if _IMAGE_EXTENSION.fullmatch(extension):
            features[extension] = datasets.Image()
        elif file_type == "json":
            features[extension] = datasets.Json()
        elif file_type in ("txt", "text"):
            features[extension] = datasets.Value("string")

    field_names = [extension.partition(".")[0] for extension in features]
    if "json" not in features and not columns.has_question(field_names):
        raise ValueError("no sample has a .json or .question.txt file")
    return datasets.Features(features)


def _webdataset_record(sample: dict[str, Any]) -> dict[str, Any]:
    """Turn a WebDataset sample, which has each file's content under its extension, into a record.

    KEY.json gives its own fields, KEY.jpg or KEY.0.jpg, KEY.1.jpg the images, and KEY.NAME.txt,
    KEY.NAME.json or KEY.NAME.jpg the field NAME.
    """
    record: dict[str, Any] = {}
    numbered_images = []
    for extension, content in sample.items():
        if content is None or extension.startswith("__"):
            continue
        image_number = _image_number(extension)
        if image_number is not None:
            numbered_images.append((image_number, content))
        elif extension == "json" and isinstance(content, dict):
            record = content | record
        else:
            field = extension.partition(".")[0]
            record[field] = content.strip() if isinstance(content, str) else content

    if numbered_images:
        # The JSON may still name the files from which the images were packed.
        record = {name: value for name, value in record.items() if plain_name(name) not in NAMES["images"]}
        numbered_images.sort(key=lambda pair: pair[0])
        record["images"] = [image for _, image in numbered_images]
    return record


def _image_number(extension: str) -> int | None:
    """Return 0 for an extension like "jpg", N for one like "N.jpg", and None for any other."""
    match = _IMAGE_EXTENSION.fullmatch(extension)
    if not match:
        return None
    label = match["label"] or "0"
    return int(label) if label.isdecimal() else None
