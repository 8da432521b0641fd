"""Gives each step its batch: decoded groups with responses that are drawn, replayed, or the rows' answers."""

import logging
import random
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from megatron_opdv.distributed.world import World
from megatron_opdv.rollout.protocol import Request, Sampling, StaleWeights
from megatron_opdv.run.outcome import Outcome
from megatron_opdv.training.batches.batch import Batch, Group
from megatron_opdv.training.batches.loader import Loader
from megatron_opdv.training.batches.sampler import Drawn, Sampler
from megatron_opdv.training.batches.server_sampler import ServerSampler
from megatron_opdv.training.batches.validation import Answerer
from megatron_opdv.training.meter import Meter
from megatron_opdv.training.planning.plan import Plan
from megatron_opdv.training.student import Student

log = logging.getLogger(__name__)


class Generation:
    """Every rank makes every call.

    Args:
        as_teacher: Within this context the embedded sampler draws with the teacher's weights.
    """

    def __init__(
        self,
        plan: Plan,
        world: World,
        sampler: Sampler | None,
        meter: Meter,
        outcome: Outcome,
        as_teacher: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._as_teacher = as_teacher
        self._plan, self._world, self._sampler, self._meter = plan, world, sampler, meter
        self._outcome, self._loader = outcome, Loader(plan, world)
        self.answerer = Answerer(plan, self._loader, sampler, world) if sampler else None
        settings = plan.settings
        self._sampling = Sampling(
            settings.rollouts_per_prompt, settings.max_response_length, settings.temperature, settings.top_p
        )
        # With overlap: the next step's groups, the draw under way for them, and then its result.
        self._next: list[Group] | None = None
        self._under_way: Callable[[], Drawn] | None = None
        self._drawn: Drawn | None = None

    @property
    def faults(self) -> dict[int, str]:
        """Of every training row skipped so far."""
        return self._loader.faults

    def generate(self, step: int) -> Batch:
        with self._meter("data"):
            groups = self._loader.take(step) if self._next is None else self._next
        drawn, stale = self._drawn, self._drawn is not None
        self._next = self._drawn = None
        with self._meter("rollout"):
            for group, responses in zip(
                groups, self._draw(step, groups) if drawn is None else drawn, strict=True
            ):
                group.responses = responses
                group.texts = [self._plan.data.prompts.decode(response.token_ids) for response in responses]
            own = (
                [length for group in groups for length in group.lengths]
                if self._world.dims.is_replica_leader
                else []
            )
            count, tokens = map(int, self._world.all_reduce([len(own), sum(own)]))
            if self._sampler:
                self._sampler.rest()
        if self._sampler and self._plan.settings.overlap_rollouts and step < self._plan.settings.train_iters:
            with self._outcome.deferring_failure():
                self._start_next(step + 1)
        return Batch(step, groups, count, tokens, stale)

    def update_weights(self, student: Student) -> None:
        """Wait for the draw under way, if any, then give the sampler the student's weights."""
        with self._outcome.deferring_failure():
            self._finish_next()
            if self._sampler and not self._outcome.failed:
                self._sampler.follow(student)

    def close(self) -> None:
        self._loader.close()

    def _draw(self, step: int, groups: list[Group]) -> Drawn:
        if self._plan.data.replay:
            return self._plan.data.replay.generate(self._requests(step, groups), self._sampling)
        if self._plan.method.teacher_responds:
            return self._draw_from_teacher(step, groups)
        if self._sampler and self._plan.method.samples:
            return self._sampler.draw(self._requests(step, groups), self._sampling)
        return [group.responses for group in groups]

    def _draw_from_teacher(self, step: int, groups: list[Group]) -> Drawn:
        """Its log-probabilities are dropped, as they are not the student's, and so show no drift."""
        assert self._sampler
        requests = [
            replace(request, prompt=group.views[0])
            for request, group in zip(self._requests(step, groups), groups, strict=True)
        ]
        with self._as_teacher():
            drawn = self._sampler.draw(requests, replace(self._sampling, n=1, temperature=0))
        return [[replace(response, logprobs=None)] for (response,) in drawn]

    def _start_next(self, step: int) -> None:
        assert isinstance(self._sampler, ServerSampler)
        with self._meter("data"):
            self._next = self._loader.take(step)
        self._under_way = self._sampler.start(self._requests(step, self._next), self._sampling)

    def _finish_next(self) -> None:
        under_way, self._under_way = self._under_way, None
        if isinstance(self._sampler, ServerSampler) and under_way:
            with self._meter("rollout"):
                try:
                    self._drawn = self._sampler.finish(under_way)
                except StaleWeights as error:
                    log.warning("%s: the next step draws again", error)

    def _requests(self, step: int, groups: list[Group]) -> list[Request]:
        seed = self._plan.settings.seed
        seeds = (random.Random(f"rollout/{seed}/{step}/{group.slot}").getrandbits(62) for group in groups)
        return [
            Request(group.prompt, each, group.row.index, step, group.slot)
            for group, each in zip(groups, seeds, strict=True)
        ]
