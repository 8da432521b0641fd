"""Writes and reads Megatron distributed checkpoints.

Tensors are stored as `<kind>/<Hugging Face name>`, each as a matrix, so a checkpoint belongs to no layout.
"""

import shutil
import warnings
from pathlib import Path
from typing import Any

from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import ShardedTensor

from megatron_opdv.checkpoint import folders
from megatron_opdv.checkpoint.writer import Blocks, write_index, write_share
from megatron_opdv.distributed.world import World
from megatron_opdv.errors import RunError


def save(
    folder: Path, blocks: Blocks, manifest: dict[str, Any], world: World, keeping: folders.Keeping
) -> None:
    partial = folders.partial_path(folder)
    try:
        with world.failing_together():
            if world.rank == 0:
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir(parents=True)
        with world.failing_together():
            try:
                own = write_share(partial, blocks, world.rank)
            except (OSError, RuntimeError) as error:  # torch.save turns the first into the second
                raise _not_written(folder, error.__context__ or error) from None
        shares = world.gather(own)
        with world.failing_together():
            if world.rank == 0:
                folders.commit(folder, manifest | {"files": write_index(partial, shares)}, keeping)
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
