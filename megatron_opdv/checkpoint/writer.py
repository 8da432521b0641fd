"""Writes one rank's files of a Megatron distributed checkpoint, and takes their checksums as it does.

Megatron's own save reaches all ranks through the trainer's process group, so it cannot run beside training,
and it leaves the files to be read back. This gives the same format from PyTorch's writer.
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

from megatron_opdv.checkpoint.folders import checksum
from megatron_opdv.models.weight_map import Block

type Blocks = Iterable[tuple[str, Block]]  # each with its kind
type _Piece = tuple[WriteItem, Any]

FILE_BYTES = 2**31  # PyTorch holds a file's tensors in host memory until it is written


class Written(NamedTuple):
    items: list[WriteItem]
    results: list[Any]
    checksums: dict[str, int]


class _SummingFile(io.BufferedWriter):
    checksum = 0

    def write(self, data: Any, /) -> int:
        self.checksum = zlib.crc32(data, self.checksum)
        return super().write(data)


class _SummingFiles(FileSystem):
    def __init__(self) -> None:
        self.checksums: dict[str, int] = {}

    @contextmanager
    def create_stream(self, path: Any, mode: str) -> Any:
        with _SummingFile(io.FileIO(path, mode)) as file:
            yield file
        self.checksums[Path(path).name] = file.checksum


class _Source(dcp.DefaultSavePlanner):
    def __init__(self, pieces: list[_Piece]) -> None:
        self._data = {item.index: data for item, data in pieces}

    def resolve_data(self, write_item: WriteItem) -> Any:
        return self._data[write_item.index]


def write_share(folder: Path, blocks: Blocks, rank: int) -> Written:
    """Blocks are asked for only as they are written."""
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)  # or it would use the GPU from this thread
    writer.fs = files = _SummingFiles()
    (blank,), written = writer.prepare_global_plan([dcp.SavePlan([])]), Written([], [], files.checksums)
    for index, pieces in enumerate(_by_file(blocks, rank)):
        prefix = replace(blank.storage_data, prefix=f"__{rank}_{index or ''}")
        plan = dcp.SavePlan([item for item, _ in pieces], prefix)
        written.results.extend(writer.write_data(plan, _Source(pieces)).wait())
        written.items.extend(plan.items)
        pieces.clear()
    return written


def write_index(folder: Path, shares: list[Written]) -> dict[str, int]:
    """Once every rank has written its share. Returns the checksums of all the files."""
    _, metadata = create_default_global_save_plan([dcp.SavePlan(share.items) for share in shares])
    dcp.FileSystemWriter(folder).finish(metadata, [share.results for share in shares])
    save_config(CheckpointingConfig("torch_dist"), str(folder))
    checksums = {name: value for share in shares for name, value in share.checksums.items()}
    return checksums | {path.name: checksum(path) for path in folder.iterdir() if path.name not in checksums}


def _by_file(blocks: Blocks, rank: int) -> Iterator[list[_Piece]]:
    pieces, size = [_no_common_state()] * (rank == 0), 0
    for kind, block in blocks:
        corner = torch.Size((block.row, block.column))
        chunk = dcp.ChunkStorageMetadata(corner, block.data.shape)
        tensor = TensorWriteData(chunk, TensorProperties(block.data.dtype), torch.Size(block.part.matrix))
        index = MetadataIndex(f"{kind}/{block.part.name}", corner)
        pieces.append((WriteItem(index, WriteItemType.SHARD, tensor_data=tensor), block.data))
        if (size := size + block.data.nbytes) >= FILE_BYTES:
            yield pieces
            pieces, size = [], 0
    if pieces:
        yield pieces


def _no_common_state() -> _Piece:
    """Megatron's loader wants this entry, for what is no tensor."""
    torch.save([{}], content := io.BytesIO())
    name = ShardedObject("common_state", None, (1,), (0,)).unique_key
    return WriteItem(MetadataIndex(name), WriteItemType.BYTE_IO), content
