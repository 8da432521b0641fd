"""Saves and loads the state of optimizer and teacher."""

import logging
from collections.abc import Iterator
from dataclasses import asdict

from megatron_opdv.checkpoint import store
from megatron_opdv.checkpoint.folders import Checkpoint, Keeping
from megatron_opdv.distributed.world import World
from megatron_opdv.models.weight_map import Block
from megatron_opdv.models.weights import own_blocks
from megatron_opdv.training.optimizer.optimizer import Optimizer
from megatron_opdv.training.optimizer.shards import StateDict
from megatron_opdv.training.planning.plan import Plan
from megatron_opdv.training.teacher import Teacher

log = logging.getLogger(__name__)


class Checkpointer:
    def __init__(self, plan: Plan, world: World, optimizer: Optimizer, teacher: Teacher) -> None:
        self._plan, self._world, self._optimizer, self._teacher = plan, world, optimizer, teacher

    def save(self, step: int, best: int | None) -> None:
        plan, state = self._plan, self._state_dict()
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
        blocks = self._blocks(state, saving=True)
        store.save(
            plan.settings.save,
            blocks,
            manifest,
            self._world,
            Keeping(plan.settings.keep_checkpoints, plan.spared, best),
        )
        log.info("Saved step %d.", step)

    def load(self, checkpoint: Checkpoint) -> None:
        log.info("%s from %s.", "Resuming" if checkpoint.step else "Starting", checkpoint.path)
        state = {kind: tensors for kind, tensors in self._state_dict().items() if kind in checkpoint.kinds}
        store.load(checkpoint.path, self._blocks(state))
        self._optimizer.write_parameters()
        self._optimizer.set_updates(checkpoint.updates)
        self._teacher.loaded(state)

    def _state_dict(self) -> StateDict:
        return self._optimizer.state_dict() | self._teacher.state_dict()

    def _blocks(self, state: StateDict, saving: bool = False) -> Iterator[tuple[str, Block]]:
        for kind, tensors in state.items():
            for shard, tensor in zip(self._optimizer.shards, tensors, strict=True):
                if not (saving and shard.is_copy):
                    for block in own_blocks(
                        shard.rule, tensor.detach().view(-1), self._world.dims, shard.start
                    ):
                        yield kind, block
