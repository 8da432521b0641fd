"""Runs a rollout engine on each replica's first rank, and keeps its weights those of the student."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from threading import Thread

import torch

from megatron_opdv.data.views import Sample, original_view
from megatron_opdv.distributed.world import World
from megatron_opdv.errors import RowError, RunError
from megatron_opdv.models.weights import gather_tensors
from megatron_opdv.rollout.embedded import EmbeddedEngine, batches
from megatron_opdv.rollout.protocol import Engine, Request, Response, Sampling, StaleWeights
from megatron_opdv.rollout.vllm.engine import VllmEngine
from megatron_opdv.training.planning.plan import Plan
from megatron_opdv.training.student import Student
from megatron_opdv.training.vision import Vision

log = logging.getLogger(__name__)

type Drawn = list[list[Response]]

_MOST_PUSHES = 3  # for one batch, to servers that keep starting again


def connect(plan: Plan, world: World) -> VllmEngine | None:
    """Check the servers before any weights load. Only each replica's first rank talks to them."""
    settings, checked, prompts = plan.settings, plan.data.schedule.checked, plan.data.prompts
    if not (settings.servers and world.dims.leads_replica):
        return None
    engine = VllmEngine(settings.servers, plan.source, prompts, push_dir=settings.save / "push")
    # The longest prompt has the largest image, where a server's other limits would show.
    for index in (
        sorted(checked.lengths, key=lambda index: -checked.lengths[index]) if world.rank == 0 else []
    ):
        with suppress(RowError):  # its step will report it
            prompt = prompts.build(original_view(Sample(checked.rows[index])))
            engine.check(prompt, len(prompt.token_ids) + settings.max_response_length)
            break
    return engine


class Sampler:
    """Every rank makes every call."""

    def __init__(
        self, plan: Plan, world: World, student: Student, vision: Vision, servers: VllmEngine | None
    ) -> None:
        self._student, self._vision, self._world = student, vision, world
        self._servers, self._embedded = servers, plan.settings.servers is None
        self._engine: Engine | None = servers
        self._updates = 0  # of the student, at the last push
        if self._embedded and world.dims.leads_replica:
            dtype = torch.bfloat16 if plan.settings.layout.bf16 else torch.float32
            self._engine = EmbeddedEngine(plan.source, world.device, dtype)

        if plan.start or not self._embedded:
            self.update_weights()

    @property
    def is_behind(self) -> bool:
        return self._updates != self._student.optimizer.updates

    def draw(self, requests: Sequence[Request], sampling: Sampling) -> Drawn:
        """The responses to this replica's requests, on all its ranks."""
        for _ in range(_MOST_PUSHES):
            try:
                return self.finish(self.start(requests, sampling))
            except StaleWeights as error:
                log.warning("%s: pushing them again", error)
                self.update_weights()
        return self.finish(self.start(requests, sampling))

    def start(self, requests: Sequence[Request], sampling: Sampling) -> Callable[[], Drawn]:
        """Begin to draw; servers then work in the background until `finish`."""
        engine = self._engine
        if self._embedded:
            return lambda: self._draw_here(requests, sampling)
        future: Future[Drawn] = Future()

        def work() -> None:
            try:
                future.set_result(engine.generate(requests, sampling) if engine else [])
            except BaseException as error:
                future.set_exception(error)

        Thread(target=work, daemon=True).start()  # a daemon, so that a hung server cannot hold up the exit
        return future.result

    def finish(self, started: Callable[[], Drawn]) -> Drawn:
        with self._world.failing_together():
            drawn = started()
        return self._world.broadcast_in_replica(drawn)

    def update_weights(self) -> None:
        servers, self._updates = self._servers, self._student.optimizer.updates
        frozen = bool(
            self._world.all_reduce([bool(self._world.rank == 0 and servers and servers.needs_frozen)])[0]
        )
        with self._world.failing_together():
            if self._embedded or self._world.dims.data.rank() == 0:
                weights = gather_tensors(self._student.gathered(), frozen)
                try:
                    if self._engine:
                        self._engine.update_weights(weights, self._updates)
                except (RunError, OSError):
                    deque(weights, maxlen=0)  # the other ranks are waiting in its collectives
                    raise
                deque(weights, maxlen=0)

    def close(self) -> None:
        if self._engine:
            self._engine.close()

    @torch.no_grad()
    def _draw_here(self, requests: Sequence[Request], sampling: Sampling) -> Drawn:
        """The student's encoder serves the embedded engine too, so that a frozen one sees an image once."""
        model = self._student.gathered()
        drawn: Drawn = [[] for _ in requests]
        for places in batches(requests, sampling) if self._world.dims.first_stage else ():
            batch = [
                replace(request, features=self._vision.features(model, [request.prompt]))
                for request in (requests[place] for place in places)
            ]
            if self._engine:
                for place, responses in zip(places, self._engine.generate(batch, sampling), strict=True):
                    drawn[place] = responses
        return drawn
