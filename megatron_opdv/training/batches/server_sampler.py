"""Draws from vLLM servers through each replica's first rank, and keeps their weights those of the student."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import torch

from megatron_opdv.config.servers import ServerOptions
from megatron_opdv.data.views import Sample, original_view
from megatron_opdv.distributed.background import in_background
from megatron_opdv.distributed.world import World
from megatron_opdv.errors import RowError, RunError
from megatron_opdv.models.experts.forms import in_form
from megatron_opdv.models.lora.targets import is_adapter, linear_modules
from megatron_opdv.models.weights import gather_merged, gather_tensors
from megatron_opdv.rollout.protocol import Request, Sampling, StaleWeights, Weights
from megatron_opdv.rollout.vllm.engine import VllmEngine
from megatron_opdv.training.batches.sampler import Drawn
from megatron_opdv.training.meter import Meter
from megatron_opdv.training.planning.plan import Plan
from megatron_opdv.training.student import Student

log = logging.getLogger(__name__)

_MOST_PUSHES = 3  # for one batch, to servers that keep starting again


class ServerSampler:
    """It checks the servers when it is made, which is before any weights load."""

    def __init__(self, plan: Plan, world: World, options: ServerOptions, meter: Meter) -> None:
        self._plan, self._world, self._meter = plan, world, meter
        self._engine: VllmEngine | None = None
        self._updates = -1  # of the student, at the last push
        self._asleep = False
        with world.failing_together():
            if world.dims.is_replica_leader:
                self._engine = VllmEngine(
                    options, plan.source, plan.data.prompts, push_dir=plan.settings.save / "push"
                )
            if self._engine and world.rank == 0:
                self._check(self._engine)
        self._takes_adapters = self._first_rank_finds(self._can_take_adapters)
        self.rest()

    def draw(self, requests: Sequence[Request], sampling: Sampling) -> Drawn:
        self._wake()
        for _ in range(_MOST_PUSHES):
            try:
                return self.finish(self.start(requests, sampling))
            except StaleWeights as error:
                log.warning("%s: pushing them again", error)
                self._push()
        return self.finish(self.start(requests, sampling))

    def start(self, requests: Sequence[Request], sampling: Sampling) -> Callable[[], Drawn]:
        """The servers then work in the background until `finish`."""
        engine = self._engine
        return in_background(lambda: engine.generate(requests, sampling) if engine else []).result

    def finish(self, started: Callable[[], Drawn]) -> Drawn:
        with self._world.failing_together():
            drawn = started()
        return self._world.broadcast_in_replica(drawn)

    def follow(self, student: Student) -> None:
        if self._updates != student.optimizer.updates:
            self._student, self._updates = student, student.optimizer.updates
            with self._meter("weight_sync"):
                self._wake()
                self._push()

    def rest(self) -> None:
        if self._plan.settings.colocate_rollouts and not self._asleep:
            self._on_first_rank(VllmEngine.sleep)
            self._asleep = True

    def close(self) -> None:
        if self._engine:
            self._engine.close()

    def _wake(self) -> None:
        if self._asleep:
            with self._world.failing_together():  # every rank must have made room before a server takes it
                if self._world.device.type == "cuda":
                    torch.cuda.empty_cache()
            self._on_first_rank(VllmEngine.wake)
            self._asleep = False

    def _push(self) -> None:
        model, trainable, version = self._student.gathered(), self._plan.trainable, self._updates
        frozen = self._first_rank_finds(lambda engine: engine.needs_frozen)
        update = partial(VllmEngine.update_weights, version=version)
        if not trainable.lora:
            self._send(update, gather_tensors(model, lambda rule: frozen or rule in trainable))
        elif not self._takes_adapters:
            self._send(update, gather_merged(model, frozen))
        else:
            if frozen:  # another run has changed the servers' model
                self._send(update, gather_tensors(model, lambda rule: not is_adapter(rule)))
            update = partial(VllmEngine.update_adapters, lora=trainable.lora, version=version)
            self._send(update, gather_tensors(model, is_adapter))

    def _send(self, update: Callable[[VllmEngine, Weights], None], weights: Weights) -> None:
        with self._world.failing_together():
            try:
                if self._engine and self._world.rank == 0:
                    update(self._engine, in_form(weights, self._plan.source.expert_form))
            except (RunError, OSError):
                deque(weights, maxlen=0)  # the other ranks are waiting in its collectives
                raise
            deque(weights, maxlen=0)

    def _on_first_rank(self, call: Callable[[VllmEngine], None]) -> None:
        with self._world.failing_together():
            if self._engine and self._world.rank == 0:
                call(self._engine)

    def _first_rank_finds(self, ask: Callable[[VllmEngine], bool]) -> bool:
        return bool(
            self._world.all_reduce([bool(self._world.rank == 0 and self._engine and ask(self._engine))])[0]
        )

    def _check(self, engine: VllmEngine) -> None:
        """With the longest prompt: it has the largest image, where a server's other limits would show."""
        data, checked = self._plan.data, self._plan.data.schedule.checked
        for index in sorted(checked.lengths, key=lambda index: -checked.lengths[index]):
            with suppress(RowError):  # its step will report it
                prompt = data.prompts.build(original_view(Sample(checked.rows[index])))
                return engine.check(prompt, len(prompt.token_ids) + self._plan.settings.max_response_length)

    def _can_take_adapters(self, engine: VllmEngine) -> bool:
        if not (lora := self._plan.trainable.lora):
            return False
        if not {*lora.modules} <= {*linear_modules(self._plan.family.rules(1).values(), "decoder")}:
            cause = "vLLM would ignore the adapters outside the language model"
        elif engine.lora_rank < lora.rank:
            cause = f"the servers were not started with `opdv serve --lora-rank {lora.rank}`"
        else:
            return True
        log.warning("pushing merged weights, which is slower and in bf16 rounds small updates: %s", cause)
        return False
