"""Saves and loads the state of optimizer and teacher. With --async-save, a thread writes a copy of it."""

import logging
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import asdict
from functools import partial

import torch

from megatron_opdv.checkpoint import store
from megatron_opdv.checkpoint.folders import Checkpoint, Keeping
from megatron_opdv.distributed.background import in_background
from megatron_opdv.distributed.world import World
from megatron_opdv.models.weight_map import Block
from megatron_opdv.models.weights import local_blocks
from megatron_opdv.training.optimizer.optimizer import Optimizer
from megatron_opdv.training.optimizer.shards import Shard, StateDict
from megatron_opdv.training.planning.plan import Plan
from megatron_opdv.training.teacher import Teacher

log = logging.getLogger(__name__)


class Checkpointer:
    """Every rank makes every call."""

    def __init__(self, plan: Plan, world: World, optimizer: Optimizer, teacher: Teacher) -> None:
        self._plan, self._world, self._optimizer, self._teacher = plan, world, optimizer, teacher
        self._writers, self._shards = world, [shard for shard in optimizer.shards if not shard.is_copy]
        self._under_way: Future[None] | None = None
        self._copy: StateDict | None = None
        if plan.settings.async_save:
            self._writers = world.for_another_thread()
            # Zeros take their pages now: a host that is too small fails at once, and no save waits for pages.
            own = self._own_state().items()
            self._copy = {kind: [torch.zeros(each.numel()) for each in tensors] for kind, tensors in own}

    def save(self, step: int, best: int | None) -> None:
        self.wait()
        plan = self._plan
        state = self._own_state()
        if step == 0:  # the teacher is still the student, and Adam has no moments
            state = {"student": state["student"]}
        manifest = {
            "step": step,
            "updates": self._optimizer.updates,
            "kinds": [*state],
            "identity": plan.identity,
            "left_out": plan.data.schedule.left_out,
            "image_limits": asdict(plan.settings.image_limits),
        }
        if plan.trainable.lora:
            manifest["lora"] = plan.trainable.lora.as_json()
        keeping = Keeping(plan.settings.keep_checkpoints, plan.spared, best)

        def write(tensors: StateDict) -> None:
            store.save(
                plan.settings.save, self._blocks(tensors, self._shards), manifest, self._writers, keeping
            )
            log.info("Saved step %d.", step)

        if self._copy is None or step == 0:
            return write(state)
        for kind, tensors in state.items():
            for copy, tensor in zip(self._copy[kind], tensors, strict=True):
                copy.copy_(tensor.detach().view(-1))
        self._under_way = in_background(partial(write, self._copy))

    def check(self) -> None:
        """Raise the error of the save under way, if it has met one."""
        if self._under_way and self._world.all_reduce([self._under_way.done()])[0]:
            self.wait()

    def wait(self) -> None:
        under_way, self._under_way = self._under_way, None
        if under_way:
            under_way.result()

    def load(self, checkpoint: Checkpoint) -> None:
        log.info("%s from %s.", "Resuming" if checkpoint.step else "Starting", checkpoint.path)
        state = {kind: tensors for kind, tensors in self._state_dict().items() if kind in checkpoint.kinds}
        store.load(checkpoint.path, self._blocks(state, self._optimizer.shards))
        self._optimizer.write_parameters()
        self._optimizer.set_updates(checkpoint.updates)
        self._teacher.loaded(state)

    def _state_dict(self) -> StateDict:
        return self._optimizer.state_dict() | self._teacher.state_dict()

    def _own_state(self) -> StateDict:
        """What this rank is the one to save."""
        shards = self._optimizer.shards
        return {
            kind: [tensor for shard, tensor in zip(shards, tensors, strict=True) if not shard.is_copy]
            for kind, tensors in self._state_dict().items()
        }

    def _blocks(self, state: StateDict, shards: list[Shard]) -> Iterator[tuple[str, Block]]:
        for kind, tensors in state.items():
            for shard, tensor in zip(shards, tensors, strict=True):
                for block in local_blocks(
                    shard.rule, tensor.detach().view(-1), self._world.dims, shard.start
                ):
                    yield kind, block
