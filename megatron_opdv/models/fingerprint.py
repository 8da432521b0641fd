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


class _TensorBytes(NamedTuple):
    """Where a tensor lies in a safetensors file."""

    name: str
    description: str  # its dtype and shape
    path: Path
    start: int  # the offset of its first byte in the file
    stop: int  # the offset after its last byte


def model_fingerprint(model: HfModel) -> str:
    """Return a model's fingerprint. This process reads all of its weights."""
    return _fingerprint(model, tensor_hashes(_weight_files(model)))


def shared_fingerprint(model: HfModel, world: World) -> str:
    """Return the same as `model_fingerprint`, with each rank reading a share. Every rank calls it."""
    with world.failing_together():
        local_hashes = tensor_hashes(_weight_files(model), world.rank, world.size)
    hashes: dict[str, str] = {}
    for rank_hashes in world.all_gather(local_hashes):
        hashes.update(rank_hashes)
    return _fingerprint(model, hashes)


def tensor_hashes(files: list[Path], rank: int = 0, ranks: int = 1) -> dict[str, str]:
    """Return a hash by tensor name, for this rank's share of the tensors in these safetensors files."""
    all_tensors = []
    for path in files:
        all_tensors += _list_tensors(path)
    tensors = all_tensors[rank::ranks]
    with ThreadPoolExecutor(_THREADS) as pool:
        hashes = list(pool.map(_hash_tensor, tensors))
    return {tensor.name: value for tensor, value in zip(tensors, hashes, strict=True)}


def _weight_files(model: HfModel) -> list[Path]:
    return sorted(set(model.tensor_files.values()))


def _list_tensors(path: Path) -> list[_TensorBytes]:
    """Return the tensors in a safetensors file.

    We read its header ourselves: safetensors maps the file, so a whole model would count as our memory.
    """
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_bytes))
        data_start = file.tell()
    header.pop("__metadata__", None)
    tensors = []
    for name, entry in header.items():
        start, stop = entry["data_offsets"]
        description = f"{entry['dtype']} {entry['shape']}"
        tensors.append(_TensorBytes(name, description, path, data_start + start, data_start + stop))
    return tensors


def _hash_tensor(tensor: _TensorBytes) -> str:
    """Return a hash of a tensor's dtype, shape and bytes, which are read a block at a time."""
    digest = xxhash.xxh3_128(tensor.description.encode())
    with tensor.path.open("rb") as file:
        file.seek(tensor.start)
        for offset in range(tensor.start, tensor.stop, _BLOCK_BYTES):
            digest.update(file.read(min(_BLOCK_BYTES, tensor.stop - offset)))
    return digest.hexdigest()


def _fingerprint(model: HfModel, hashes: Mapping[str, str]) -> str:
    """Return the model's fingerprint, given each tensor's hash: a quick hash, a dash, and a hash of all."""
    serialised = json.dumps(hashes, sort_keys=True)
    whole = hashlib.sha256(serialised.encode()).hexdigest()[:32]
    return f"{_quick_hash(model)}-{whole}"


def _quick_hash(model: HfModel) -> str:
    """Return a hash of the model's config, and of each tensor's name and first row."""
    import torch

    config = json.loads((model.folder / "config.json").read_bytes())
    digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
    with model.reading() as open_slice:
        for name, shape in sorted(model.shapes.items()):
            tensor = open_slice(name)
            first_row = tensor[:1] if shape else tensor[...]
            row_bytes = first_row.reshape(-1).view(torch.uint8).numpy().tobytes()
            digest.update(name.encode() + row_bytes)
    return digest.hexdigest()
