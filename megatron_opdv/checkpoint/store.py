"""Writes and reads Megatron distributed checkpoints.

Tensors are stored as `<kind>/<Hugging Face name>`, each as a matrix, so a checkpoint belongs to no layout.
"""

import shutil
import warnings
from pathlib import Path

from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import ShardedTensor

from megatron_opdv.checkpoint import folders
from megatron_opdv.checkpoint.writer import Blocks, tensor_key, write_index, write_rank_files
from megatron_opdv.distributed.world import World
from megatron_opdv.errors import RunError
from megatron_opdv.storage import Record


def save(run: Path, blocks: Blocks, manifest: Record, world: World, retention: folders.Retention) -> None:
    """Write a checkpoint, and make it the run's latest. Every rank calls this.

    A block is the rectangle of a weight matrix that one rank holds, with its offset in the whole.

    Args:
        run: The run folder.
        blocks: The blocks that this rank writes. Together, the ranks give each element exactly once.
        manifest: The fields of `folders.Checkpoint`, without `path` and `files`.
        world: The ranks that save together.
        retention: Which of the earlier checkpoints stay.

    Raises:
        RunError: On every rank, if one cannot write. The earlier checkpoints are then untouched.
    """
    partial = folders.partial_path(run)
    try:
        with world.failing_together():
            if world.rank == 0:
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir(parents=True)
        with world.failing_together():
            try:
                written = write_rank_files(partial, blocks, world.rank)
            except (OSError, RuntimeError) as error:  # torch.save turns an OSError into a RuntimeError
                raise _not_written(run, error.__context__ or error) from None  # the original OSError, if any
        written_by_rank = world.gather(written)
        with world.failing_together():
            if world.rank == 0:
                checksums = write_index(partial, written_by_rank)
                folders.commit(run, manifest | {"files": checksums}, retention)
    finally:
        if world.rank == 0:
            shutil.rmtree(partial, ignore_errors=True)


def load(path: Path, blocks: Blocks) -> None:
    """Fill this rank's blocks, in place, from the checkpoint folder `path`. Every rank calls this.

    A block is the rectangle of a weight matrix that this rank holds, with its offset in the whole.
    """
    sharded_state_dict = {}
    for index, (kind, block) in enumerate(blocks):
        sharded_state_dict[str(index)] = ShardedTensor(
            key=tensor_key(kind, block),
            data=block.data,
            dtype=block.data.dtype,
            local_shape=tuple(block.data.shape),
            global_shape=block.part.matrix,
            global_offset=(block.row, block.column),
            axis_fragmentations=None,
        )
    with warnings.catch_warnings(action="ignore"):  # torch warns of how Megatron calls it
        dist_checkpointing.load(sharded_state_dict, str(path), validate_access_integrity=False)


def _not_written(run: Path, cause: BaseException) -> RunError:
    """Return the error for a checkpoint that could not be written, with the disk's free space."""
    free_gib = shutil.disk_usage(run).free / 2**30
    return RunError(
        f"the checkpoint could not be written in {run}, most likely because the disk or its quota is full "
        f"({free_gib:.1f} GiB free; {cause}). The last whole checkpoint is kept: free some space, or lower "
        "--keep-checkpoints, and run the same command again."
    )
