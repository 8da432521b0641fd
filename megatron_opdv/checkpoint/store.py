"""Writes and reads Megatron distributed checkpoints.

Tensors are stored as `<kind>/<Hugging Face name>`, each as a matrix, so a checkpoint belongs to no layout.
"""

import shutil
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import ShardedTensor
from torch.distributed.checkpoint import CheckpointException

from megatron_opdv.checkpoint import folders
from megatron_opdv.distributed.world import World
from megatron_opdv.errors import RunError
from megatron_opdv.models.weight_map import Block

type Blocks = Iterable[tuple[str, Block]]  # each with its kind


def save(
    folder: Path, blocks: Blocks, manifest: dict[str, Any], world: World, keeping: folders.Keeping
) -> None:
    partial = folders.partial_path(folder)
    try:
        with world.failing_together():
            if world.rank == 0:
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir(parents=True)
        try:
            dist_checkpointing.save(_sharded(blocks), str(partial), validate_access_integrity=False)
        except CheckpointException as error:  # raised on every rank
            raise _not_written(folder, next(iter(error.failures.values()))[0]) from None
        names = world.all_gather(sorted(path.name for path in partial.iterdir()))[0]
        with world.failing_together():
            own = {name: folders.checksum(partial / name) for name in names[world.rank :: world.size]}
        files = {name: value for each in world.all_gather(own) for name, value in each.items()}
        with world.failing_together():
            if world.rank == 0:
                folders.commit(folder, manifest | {"files": files}, keeping)
    finally:
        if world.rank == 0:
            shutil.rmtree(partial, ignore_errors=True)


def load(path: Path, blocks: Blocks) -> None:
    with warnings.catch_warnings(action="ignore"):  # torch warns of how Megatron calls it
        dist_checkpointing.load(_sharded(blocks), str(path), validate_access_integrity=False)


def _sharded(blocks: Blocks) -> dict[str, ShardedTensor]:
    return {
        str(index): ShardedTensor(
            key=f"{kind}/{block.part.name}",
            data=block.data,
            dtype=block.data.dtype,
            local_shape=tuple(block.data.shape),
            global_shape=block.part.matrix,
            global_offset=(block.row, block.column),
            axis_fragmentations=None,
        )
        for index, (kind, block) in enumerate(blocks)
    }


def _not_written(folder: Path, cause: BaseException) -> RunError:
    free = shutil.disk_usage(folder).free / 2**30
    return RunError(
        f"the checkpoint could not be written in {folder}, most likely because the disk or its quota is full "
        f"({free:.1f} GiB free; {cause}). The last whole checkpoint is kept: make room, or lower "
        "--keep-checkpoints, and run the same command again."
    )
