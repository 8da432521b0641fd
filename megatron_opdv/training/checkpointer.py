"""Saves and loads the state of optimizer and teacher. With --async-save, a thread writes a copy of it.

A state maps each kind of tensor ("student", "teacher", and Adam's two moments) to one tensor for each shard.
A shard is this rank's part of a trained parameter's float32 values.
"""

import logging
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import asdict
from functools import partial

import torch

from megatron_opdv.checkpoint import store
from megatron_opdv.checkpoint.folders import Checkpoint, Retention
from megatron_opdv.config.settings import Settings
from megatron_opdv.distributed.background import in_background
from megatron_opdv.distributed.world import World
from megatron_opdv.models.weight_map import Block
from megatron_opdv.models.weights import local_blocks
from megatron_opdv.storage import Record
from megatron_opdv.training.optimizer.optimizer import Optimizer
from megatron_opdv.training.optimizer.shards import Shard, StateDict
from megatron_opdv.training.planning.plan import Plan
from megatron_opdv.training.teacher import Teacher

log = logging.getLogger(__name__)


def manifest_of(plan: Plan) -> Record:
    """Return the entries that the manifests of all of a run's checkpoints have in common.

    They are what a resume must not change (`identity`), the rows that the order of training skips
    (`left_out`), the pixel limits, and any adapters' settings.
    """
    manifest = {
        "identity": plan.identity,
        "left_out": plan.data.schedule.left_out,
        "image_limits": asdict(plan.settings.image_limits),
    }
    if plan.trainable.lora:
        manifest["lora"] = plan.trainable.lora.as_json()
    return manifest


class Checkpointer:
    """Writes and reads a run's checkpoints. Every rank makes every call.

    Args:
        manifest: The entries that every checkpoint's manifest has, from `manifest_of`.
        spared_steps: The steps whose checkpoints are never deleted.
    """

    def __init__(
        self,
        settings: Settings,
        world: World,
        optimizer: Optimizer,
        teacher: Teacher,
        *,
        manifest: Record,
        spared_steps: list[int],
    ) -> None:
        self._settings = settings
        self._world = world
        self._optimizer = optimizer
        self._teacher = teacher
        self._manifest = manifest
        self._spared_steps = spared_steps
        self._saved_shards = [shard for shard in optimizer.shards if not shard.is_copy]
        # A background save needs a process group of its own.
        self._writers = world.for_another_thread() if settings.async_save else world
        self._host_copy = self._allocate_host_copy() if settings.async_save else None
        self._background_save: Future[None] | None = None

    def save(self, step: int, best: int | None) -> None:
        """Save the present state as the checkpoint of `step`, and delete those that are no longer kept.

        With --async-save it returns once the state is copied to host memory.

        It first waits for the previous background save. Step 0 holds only the student, and is always written
        before this returns.

        Args:
            best: The step that --keep-best-checkpoint keeps, if any.
        """
        self.wait()
        state = self._state_to_save()
        if step == 0:  # the teacher is still the student, and Adam has no moments
            state = {"student": state["student"]}
        manifest = {"step": step, "updates": self._optimizer.updates, "kinds": list(state), **self._manifest}
        retention = Retention(self._settings.keep_checkpoints, self._spared_steps, best)
        if self._host_copy is None or step == 0:
            self._write(state, manifest, retention)
            return
        for kind, tensors in state.items():
            for copy, tensor in zip(self._host_copy[kind], tensors, strict=True):
                copy.copy_(tensor.detach().view(-1))
        self._background_save = in_background(partial(self._write, self._host_copy, manifest, retention))

    def check(self) -> None:
        """Raise the error of the background save, if it has ended with one. Do not wait for it otherwise."""
        if not self._background_save:
            return
        (ranks_done,) = self._world.all_reduce([self._background_save.done()])
        if ranks_done:  # all ranks wait once any has finished, so that they raise an error together
            self.wait()

    def wait(self) -> None:
        """Wait until the background save, if there is one, is on disk. Raise its error, once."""
        background_save = self._background_save
        self._background_save = None
        if background_save:
            background_save.result()

    def load(self, checkpoint: Checkpoint) -> None:
        """Set the student's weights, the optimizer's state and the teacher's from a checkpoint.

        Only the kinds that the checkpoint has are read. One of step 0, for example, has only the student.
        """
        log.info("%s from %s.", "Resuming" if checkpoint.step else "Starting", checkpoint.path)
        state = {kind: tensors for kind, tensors in self._state_dict().items() if kind in checkpoint.kinds}
        store.load(checkpoint.path, self._blocks(state, self._optimizer.shards))
        self._optimizer.write_parameters()
        self._optimizer.set_updates(checkpoint.updates)
        self._teacher.loaded(state)

    def _write(self, state: StateDict, manifest: Record, retention: Retention) -> None:
        """Write this rank's part of `state` as a checkpoint, and delete those that `retention` drops."""
        blocks = self._blocks(state, self._saved_shards)
        store.save(self._settings.save, blocks, manifest, self._writers, retention)
        log.info("Saved step %d.", manifest["step"])

    def _allocate_host_copy(self) -> StateDict:
        """Flat tensors in host memory for all that this rank saves.

        Filling them with zeros commits the memory now, so a host with too little fails at the start, and
        no save waits for page faults.
        """
        host_copy = {}
        for kind, tensors in self._state_to_save().items():
            host_copy[kind] = [torch.zeros(tensor.numel()) for tensor in tensors]
        return host_copy

    def _state_dict(self) -> StateDict:
        """Return this rank's shards of the student's master weights, Adam's moments and the teacher."""
        return self._optimizer.state_dict() | self._teacher.state_dict()

    def _state_to_save(self) -> StateDict:
        """The state without the shards that another rank also has, and saves."""
        state = {}
        for kind, tensors in self._state_dict().items():
            pairs = zip(self._optimizer.shards, tensors, strict=True)
            state[kind] = [tensor for shard, tensor in pairs if not shard.is_copy]
        return state

    def _blocks(self, state: StateDict, shards: list[Shard]) -> Iterator[tuple[str, Block]]:
        """Yield each kind of state with each block of a Hugging Face tensor that this rank's shards hold."""
        for kind, tensors in state.items():
            for shard, tensor in zip(shards, tensors, strict=True):
                flat = tensor.detach().view(-1)
                for block in local_blocks(shard.rule, flat, self._world.dims, shard.start):
                    yield kind, block
