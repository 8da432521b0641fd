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

_IMAGE_MEMBER = re.compile(r"(?i)(.*?)\.?\b(jpe?g|png|webp|gif|bmp|tiff?|p[pg]m|jp2|avif|hei[cf])")

# Or `datasets` would report to its makers' server whenever a local file is opened.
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

    def place(self, index: int) -> str:
        return f"row {index + 1}"

    def read(self, index: int) -> object:
        row = self._table.fast_slice(index, 1)
        row.validate(full=True)  # raises a ValueError where a damaged file would crash the process
        record = decoded(row.to_pylist()[0], self._features)
        return _from_webdataset(record) if "__key__" in record else record

    def column(self, name: str) -> list[object]:
        return [decoded(value, self._features[name]) for value in self._table.column(name).to_pylist()]


def open_arrow(path: Path, is_stream: bool) -> DatasetRecords:
    """Open one Arrow file. A stream, which `datasets` writes, is read in place; a Feather file is copied."""
    with _loading(path, "copy or write it again"):
        if is_stream:
            return DatasetRecords(datasets.Dataset.from_file(str(path)))
        return _load_file("arrow", path)


def open_saved(folder: Path) -> DatasetRecords:
    """Open a folder that `Dataset.save_to_disk` wrote."""
    with _loading(folder, "copy or write it again"):
        return DatasetRecords(datasets.load_from_disk(str(folder.absolute()), keep_in_memory=False))


def open_webdataset(path: Path, columns: Columns) -> DatasetRecords:
    """Open one WebDataset shard, which `datasets` copies to its cache."""
    with _loading(path, "give a WebDataset shard, with files such as 0001.jpg and 0001.json, or unpack it"):
        return _load_file("webdataset", path, features=_shard_features(path, columns))


def open_hub(name: str, splits: tuple[str, ...], offline: bool) -> DatasetRecords:
    """Download OWNER/NAME[:SUBSET[:SPLIT]], or take it from the cache if `offline`.

    With no SPLIT, the first of `splits` that the data set has is taken.
    """
    repository, _, rest = name.partition(":")
    subset, _, split = rest.partition(":")
    was_offline = datasets.config.HF_HUB_OFFLINE
    datasets.config.HF_HUB_OFFLINE = was_offline or offline  # or it would try again for minutes
    try:
        loaded = datasets.load_dataset(repository, subset or None, keep_in_memory=False)
    except Exception as error:  # the library raises many kinds
        if offline:
            raise UserError(
                f"data file {name} does not exist, the hub cannot be reached, and no data set of that name "
                "opens from the cache. Check the path, or the network"
            ) from None
        reason = " ".join(str(error.__cause__ or error).split())[:400]
        raise UserError(
            f"{name} cannot be loaded from the hub ({reason}). To choose a subset, give {repository}:SUBSET"
        ) from None
    finally:
        datasets.config.HF_HUB_OFFLINE = was_offline

    names = [str(key) for key in loaded]
    chosen = split or _choose_split(names, splits)
    if chosen not in names:
        raise UserError(
            f"{name} has no single `{split or splits[0]}` split, but {', '.join(names)}; "
            f"name the one that you mean, as in {repository}:{subset}:{names[0]}"
        )
    return DatasetRecords(loaded[chosen])


def _choose_split(names: list[str], splits: tuple[str, ...]) -> str | None:
    for split in splits:
        if split in names:
            return split
        if matches := [name for name in names if split_named(name) == split]:
            return matches[0] if len(matches) == 1 else None
    return None


def _load_file(builder: str, path: Path, **options: Any) -> DatasetRecords:
    # A list of this type is taken as it is. A plain name would be read as a pattern.
    stat = path.stat()
    files = datasets.data_files.DataFilesList([str(path.absolute())], [(stat.st_mtime_ns, stat.st_size)])
    data_files = datasets.data_files.DataFilesDict(train=files)
    return DatasetRecords(
        datasets.load_dataset(builder, data_files=data_files, split="train", keep_in_memory=False, **options)
    )


@contextmanager
def _loading(path: Path, fix: str) -> Iterator[None]:
    """Load with no progress bars, and turn the library's errors into one that names the file."""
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
    """A column for each kind of file in the shard.

    Left alone, `datasets` takes the columns and their types from the first five samples, and so
    drops the fields and image formats that come later.
    """
    with tarfile.open(path) as archive:
        names = [Path(member.name).name for member in archive if member.isfile()]
    features: dict[str, Any] = {"__key__": datasets.Value("string")}
    for kind in sorted({name.partition(".")[2] for name in names if not name.startswith(".")}):
        suffix = kind.rpartition(".")[2].lower()
        if _IMAGE_MEMBER.fullmatch(kind):
            features[kind] = datasets.Image()
        elif suffix == "json":
            features[kind] = datasets.Json()
        elif suffix in ("txt", "text"):
            features[kind] = datasets.Value("string")
    fields = {columns.meaning(kind.partition(".")[0]) for kind in features}
    if "json" not in features and not fields.intersection(NAMES["problem"]):
        raise ValueError("no sample has a .json or .question.txt file")
    return datasets.Features(features)


def _from_webdataset(sample: dict[str, Any]) -> dict[str, Any]:
    """A sample's files as fields.

    KEY.json gives its own fields, KEY.jpg or KEY.0.jpg, KEY.1.jpg the images, and KEY.NAME.txt,
    KEY.NAME.json or KEY.NAME.jpg the field NAME.
    """
    record: dict[str, Any] = {}
    images = []
    for kind, value in sample.items():
        if value is None or kind.startswith("__"):
            continue
        image = _IMAGE_MEMBER.fullmatch(kind)
        if image and (not image[1] or image[1].isdecimal()):
            images.append((int(image[1] or 0), value))
        elif kind == "json" and isinstance(value, dict):
            record = value | record
        else:
            record[kind.partition(".")[0]] = value.strip() if isinstance(value, str) else value
    if images:  # the JSON may still name the files from which they were packed
        record = {name: value for name, value in record.items() if plain_name(name) not in NAMES["images"]}
        record["images"] = [value for _, value in sorted(images, key=lambda pair: pair[0])]
    return record
