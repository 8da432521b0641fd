"""Gives each step its batch: decoded groups with responses that are drawn, replayed, or the rows' answers.

A group is one row's prompt, the teacher's views of it, and its responses. The teacher's first glance is its
own greedy answer to a row, which BlinkOPD compares with the student's responses.
"""

import logging
import random
from concurrent.futures import Future
from dataclasses import dataclass, replace

from megatron_opdv.config.settings import Settings
from megatron_opdv.distributed.world import World
from megatron_opdv.methods.base import Method
from megatron_opdv.rollout.protocol import Engine, Request, Rollouts, Sampling, StaleWeights
from megatron_opdv.run.outcome import Outcome
from megatron_opdv.training.batches.batch import Batch, Group
from megatron_opdv.training.batches.engine import TrainingEngine
from megatron_opdv.training.batches.glances import FirstGlances
from megatron_opdv.training.batches.loader import Loader
from megatron_opdv.training.meter import Meter
from megatron_opdv.training.planning.data import TrainingData
from megatron_opdv.training.student import Student

log = logging.getLogger(__name__)


@dataclass
class _NextStep:
    """With --overlap-rollouts, the step whose responses are drawn while the present one trains.

    Attributes:
        groups: This replica's groups, with no responses yet.
        submitted: The engine's handle, until it has been collected.
        rollouts: What was collected. It stays None if the draw failed.
    """

    groups: list[Group]
    submitted: Future[Rollouts] | None
    rollouts: Rollouts | None = None


class Generation:
    """Makes each step's batch, and decides when the engine draws. Every rank makes every call.

    Args:
        engine: None if the run draws no responses at all.
        outcome: Holds back a failure of the next step's draw until the present step is saved.
        teacher_engine: Draws with the teacher's weights. None if the method has no use for that.
        glances: The teacher's first glances. None if the method takes none.
    """

    def __init__(
        self,
        settings: Settings,
        data: TrainingData,
        method: Method,
        world: World,
        *,
        loader: Loader,
        engine: TrainingEngine | None,
        meter: Meter,
        outcome: Outcome,
        teacher_engine: Engine | None,
        glances: FirstGlances | None,
    ) -> None:
        self._settings = settings
        self._data = data
        self._method = method
        self._world = world
        self._loader = loader
        self._engine = engine
        self._meter = meter
        self._outcome = outcome
        self._teacher_engine = teacher_engine
        self._glances = glances
        self._sampling = Sampling(
            n=settings.rollouts_per_prompt,
            max_tokens=settings.max_response_length,
            temperature=settings.temperature,
            top_p=settings.top_p,
        )
        self._next: _NextStep | None = None

    def generate(self, step: int) -> Batch:
        """Load this replica's prompts for `step`, get their responses, and return them as a batch.

        With --overlap-rollouts, the responses were drawn during the last step, and those of the next
        step are submitted now.

        If that early draw has failed, they are drawn here. Colocated servers are then put to sleep. If the
        method takes glances, each response is also marked with whether it agrees with the teacher's answer.
        """
        prepared = self._next
        self._next = None
        with self._meter("data"):
            groups = prepared.groups if prepared else self._loader.take(step)

        rollouts = prepared.rollouts if prepared else None
        is_stale = rollouts is not None  # they were drawn before the last update of the weights
        with self._meter("rollout"):
            if rollouts is None:
                rollouts = self._draw(step, groups)
            for group, responses in zip(groups, rollouts, strict=True):
                group.responses = responses
                group.texts = [self._data.prompts.decode(response.token_ids) for response in responses]
            response_count, token_count = self._count_over_replicas(groups)
            if self._engine:
                self._engine.release_memory()

        if self._settings.overlap_rollouts and step < self._settings.train_iters:
            with self._outcome.deferring_failure():
                self._submit_next(step + 1)
        if self._glances:  # only now: colocated servers are asleep, and others already have their next work
            with self._meter("rollout"):
                self._glances.compare(step, groups)
        return Batch(step, groups, response_count, token_count, is_stale)

    def update_weights(self, student: Student) -> None:
        """Collect the draw that is under way, if any, then give the engine the student's weights.

        A failure is not raised here: `outcome` holds it until the step is saved. After one, no weights are
        sent.
        """
        with self._outcome.deferring_failure():
            self._collect_next()
            if self._engine and not self._outcome.failed:
                self._engine.sync_weights(student)

    def _draw(self, step: int, groups: list[Group]) -> Rollouts:
        """Return each group's responses, from wherever this run's method and flags take them."""
        if self._data.replay:
            return self._data.replay.generate(self._requests(step, groups), self._sampling)
        if self._method.teacher_responds:
            return self._draw_from_teacher(step, groups)
        if self._engine and self._method.samples:
            return self._engine.generate(self._requests(step, groups), self._sampling)
        return [group.responses for group in groups]  # the rows' answers, which the loader has put there

    def _draw_from_teacher(self, step: int, groups: list[Group]) -> Rollouts:
        """Return the teacher's greedy response to its first view of each group.

        The log-probabilities are dropped: they are not the student's, so they cannot show a sampler's drift.
        """
        assert self._teacher_engine
        requests = []
        for request, group in zip(self._requests(step, groups), groups, strict=True):
            requests.append(replace(request, prompt=group.views[0]))
        greedy = replace(self._sampling, n=1, temperature=0)
        rollouts = self._teacher_engine.generate(requests, greedy)
        return [[replace(response, logprobs=None)] for (response,) in rollouts]

    def _count_over_replicas(self, groups: list[Group]) -> tuple[int, int]:
        """Return the number of responses, and of their tokens, summed over all replicas."""
        lengths = []
        if self._world.dims.is_replica_leader:  # its other ranks hold the same groups
            for group in groups:
                lengths.extend(group.lengths)
        response_count, token_count = self._world.all_reduce([len(lengths), sum(lengths)])
        return int(response_count), int(token_count)

    def _submit_next(self, step: int) -> None:
        """Load the groups of `step`, and let the engine start on their responses."""
        if self._engine is None:
            return
        with self._meter("data"):
            groups = self._loader.take(step)
        submitted = self._engine.submit(self._requests(step, groups), self._sampling)
        self._next = _NextStep(groups, submitted)

    def _collect_next(self) -> None:
        """Wait for what `_submit_next` started. If a server lost its weights, that step draws again."""
        if self._engine is None or self._next is None or self._next.submitted is None:
            return
        submitted = self._next.submitted
        self._next.submitted = None
        with self._meter("rollout"):
            try:
                self._next.rollouts = self._engine.collect(submitted)
            except StaleWeights as error:
                log.warning("%s: the next step draws again", error)

    def _requests(self, step: int, groups: list[Group]) -> list[Request]:
        """Return a request for each group. Its seed depends only on --seed, the step and its index in it."""
        requests = []
        for group in groups:
            generator = random.Random(f"rollout/{self._settings.seed}/{step}/{group.slot}")
            # 62 bits leave room below the limit of a signed 64-bit seed.
            seed = generator.getrandbits(62)
            requests.append(Request(group.prompt, seed, group.row.index, step, group.slot))
        return requests
