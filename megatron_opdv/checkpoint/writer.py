"""Writes one rank's files of a Megatron distributed checkpoint, and takes their checksums as it does.

Megatron's own save reaches all ranks through the trainer's process group, so it cannot run beside training,
and it leaves the files to be read back. This gives the same format from PyTorch's writer.

A "block" is the rectangle of a weight matrix that one rank holds, with its offset in the whole.
"""

import io
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config
from megatron.core.dist_checkpointing.mapping import ShardedObject
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from megatron_opdv.checkpoint.folders import checksum
from megatron_opdv.models.weight_map import Block

type Blocks = Iterable[tuple[str, Block]]  # each with its kind: student, teacher, exp_avg or exp_avg_sq

FILE_BYTES = 2**31  # PyTorch holds a file's tensors in host memory until it is written


class Written(NamedTuple):
    """What one rank has written."""

    items: list[WriteItem]  # which part of which tensor
    results: list[WriteResult]  # where in which file
    checksums: dict[str, int]  # each file's CRC-32, by name


class _Entry(NamedTuple):
    """One thing to write, and PyTorch's description of it."""

    item: WriteItem
    data: torch.Tensor | io.BytesIO


class _ChecksumFile(io.BufferedWriter):
    """A file that keeps the CRC-32 of all that is written to it."""

    checksum = 0

    def write(self, data: Any, /) -> int:
        """Write `data`, and add it to the running checksum."""
        self.checksum = zlib.crc32(data, self.checksum)
        return super().write(data)


class _ChecksumFileSystem(FileSystem):
    """Opens the files of PyTorch's writer, and collects their checksums by name."""

    def __init__(self) -> None:
        self.checksums: dict[str, int] = {}

    @contextmanager
    def create_stream(self, path: Any, mode: str) -> Any:
        """Open a file for PyTorch's writer, and record its checksum once it is closed."""
        with _ChecksumFile(io.FileIO(path, mode)) as file:
            yield file
        self.checksums[Path(path).name] = file.checksum


class _EntryPlanner(dcp.DefaultSavePlanner):
    """Gives PyTorch's writer the data of each item that it asks for."""

    def __init__(self, entries: list[_Entry]) -> None:
        self._data = {entry.item.index: entry.data for entry in entries}

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor | io.BytesIO:
        """Return the tensor or the bytes that the writer is to store for this item."""
        return self._data[write_item.index]


def tensor_key(kind: str, block: Block) -> str:
    """Return the name under which a checkpoint stores the tensor that `block` is a part of."""
    return f"{kind}/{block.part.name}"


def write_rank_files(folder: Path, blocks: Blocks, rank: int) -> Written:
    """Write this rank's blocks (its shards of the matrices) into files of about FILE_BYTES each.

    No other rank is involved. `blocks` is consumed one file at a time, so a generator needs memory for only
    one file's tensors.
    """
    # With copying ahead, the writer would use the GPU from this thread, which may be a background one.
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
    file_system = _ChecksumFileSystem()
    writer.fs = file_system
    # An empty plan gives the writer's own record of a file prefix, which each file below replaces.
    (empty_plan,) = writer.prepare_global_plan([dcp.SavePlan([])])

    items: list[WriteItem] = []
    results: list[WriteResult] = []
    for file_index, entries in enumerate(_entries_by_file(blocks, rank)):
        # PyTorch appends "0.distcp", so a rank's first file has the usual name, `__RANK_0.distcp`.
        prefix = f"__{rank}_{file_index}" if file_index else f"__{rank}_"
        storage_data = replace(empty_plan.storage_data, prefix=prefix)
        plan = dcp.SavePlan([entry.item for entry in entries], storage_data)
        results += writer.write_data(plan, _EntryPlanner(entries)).wait()
        items += plan.items
        entries.clear()  # frees these tensors before the next file's are made
    return Written(items, results, file_system.checksums)


def write_index(folder: Path, written_by_rank: list[Written]) -> dict[str, int]:
    """Write the checkpoint's metadata, once every rank has written its files.

    Returns:
        The CRC-32 of every file in the folder, by name.
    """
    plans = [dcp.SavePlan(written.items) for written in written_by_rank]
    results = [written.results for written in written_by_rank]
    _, metadata = create_default_global_save_plan(plans)
    dcp.FileSystemWriter(folder).finish(metadata, results)
    save_config(CheckpointingConfig("torch_dist"), str(folder))

    checksums: dict[str, int] = {}
    for written in written_by_rank:
        checksums.update(written.checksums)
    for path in folder.iterdir():
        if path.name not in checksums:
            checksums[path.name] = checksum(path)
    return checksums


def _entries_by_file(blocks: Blocks, rank: int) -> Iterator[list[_Entry]]:
    """Yield the entries of each of this rank's files. A file ends once it has FILE_BYTES."""
    entries = []
    if rank == 0:
        entries.append(_empty_common_state())
    size = 0
    for kind, block in blocks:
        entries.append(_block_entry(kind, block))
        size += block.data.nbytes
        if size >= FILE_BYTES:
            yield entries
            entries = []
            size = 0
    if entries:
        yield entries


def _block_entry(kind: str, block: Block) -> _Entry:
    """Describe a block as a shard of its whole matrix."""
    offsets = torch.Size((block.row, block.column))
    tensor_data = TensorWriteData(
        chunk=dcp.ChunkStorageMetadata(offsets, block.data.shape),
        properties=TensorProperties(block.data.dtype),
        size=torch.Size(block.part.matrix),
    )
    index = MetadataIndex(tensor_key(kind, block), offsets)
    item = WriteItem(index, WriteItemType.SHARD, tensor_data=tensor_data)
    return _Entry(item, block.data)


def _empty_common_state() -> _Entry:
    """Return the entry for state that is not a tensor. We have none, but Megatron's loader wants it."""
    content = io.BytesIO()
    torch.save([{}], content)
    name = ShardedObject("common_state", data=None, global_shape=(1,), global_offset=(0,)).unique_key
    item = WriteItem(MetadataIndex(name), WriteItemType.BYTE_IO)
    return _Entry(item, content)
