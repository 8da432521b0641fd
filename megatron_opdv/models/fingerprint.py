"""Tells models apart by their config and every byte of their tensors, however those are spread over files.

A fingerprint is `QUICK-WHOLE`: QUICK covers the config and each tensor's first row, and WHOLE every byte.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import xxhash

if TYPE_CHECKING:
    from megatron_opdv.distributed.world import World
    from megatron_opdv.models.hub import HfModel

_BLOCK_BYTES = 2**22
_THREADS = 8


class _StoredTensor(NamedTuple):
    name: str
    description: str  # its type and shape
    path: Path
    start: int  # offsets in the file
    stop: int


def model_fingerprint(model: HfModel) -> str:
    return _combine(model, tensor_hashes(sorted(set(model.tensor_files.values()))))


def shared_fingerprint(model: HfModel, world: World) -> str:
    """Return the same as `model_fingerprint`, with each rank reading a share. Every rank calls it."""
    with world.failing_together():
        own = tensor_hashes(sorted(set(model.tensor_files.values())), world.rank, world.size)
    hashes: dict[str, str] = {}
    for share in world.all_gather(own):
        hashes.update(share)
    return _combine(model, hashes)


def tensor_hashes(files: list[Path], rank: int = 0, ranks: int = 1) -> dict[str, str]:
    """Return a hash by tensor name, for this rank's share of the tensors in these safetensors files."""
    tensors = [tensor for path in files for tensor in _list_tensors(path)][rank::ranks]
    with ThreadPoolExecutor(_THREADS) as pool:
        hashes = list(pool.map(_hash_tensor, tensors))
    return {tensor.name: value for tensor, value in zip(tensors, hashes, strict=True)}


def _list_tensors(path: Path) -> list[_StoredTensor]:
    """Read the header ourselves: safetensors maps a file, so a whole model would count as our memory."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
    header.pop("__metadata__", None)
    tensors = []
    for name, entry in header.items():
        start, stop = entry["data_offsets"]
        description = f"{entry['dtype']} {entry['shape']}"
        tensors.append(_StoredTensor(name, description, path, data_start + start, data_start + stop))
    return tensors


def _hash_tensor(tensor: _StoredTensor) -> str:
    digest = xxhash.xxh3_128(tensor.description.encode())
    with tensor.path.open("rb") as file:
        file.seek(tensor.start)
        for offset in range(tensor.start, tensor.stop, _BLOCK_BYTES):
            digest.update(file.read(min(_BLOCK_BYTES, tensor.stop - offset)))
    return digest.hexdigest()


def _combine(model: HfModel, hashes: Mapping[str, str]) -> str:
    whole = hashlib.sha256(json.dumps(hashes, sort_keys=True).encode()).hexdigest()[:32]
    return f"{_quick_hash(model)}-{whole}"


def _quick_hash(model: HfModel) -> str:
    import torch

    config = json.loads((model.folder / "config.json").read_bytes())
    digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
    with model.reading() as tensor:
        for name, shape in sorted(model.shapes.items()):
            row = tensor(name)[:1] if shape else tensor(name)[...]
            digest.update(name.encode() + row.reshape(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
