"""Draws from vLLM servers through each replica's first rank, and keeps their weights those of the student.

A push sends the student's weights to the servers. A colocated server shares the trainer's GPUs, and sleeps
while the trainer works. A server that has restarted has lost what was pushed, and a request then raises
StaleWeights.
"""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

import torch

from megatron_opdv.config.servers import ServerOptions
from megatron_opdv.config.settings import Settings
from megatron_opdv.data.views import Sample, original_view
from megatron_opdv.distributed.world import World
from megatron_opdv.errors import RowError, RunError
from megatron_opdv.models.experts.forms import in_form
from megatron_opdv.models.hub import HfModel
from megatron_opdv.models.lora.targets import is_adapter, linear_modules
from megatron_opdv.models.trainable import Trainable
from megatron_opdv.models.weights import gather_merged, gather_tensors
from megatron_opdv.rollout.protocol import Request, Rollouts, Sampling, StaleWeights, Weights, completed
from megatron_opdv.rollout.vllm.engine import VllmEngine
from megatron_opdv.training.batches.engine import TrainingEngine
from megatron_opdv.training.meter import Meter
from megatron_opdv.training.planning.data import TrainingData
from megatron_opdv.training.student import Student

log = logging.getLogger(__name__)

_MAX_REPEATED_PUSHES = 3  # for one batch, to servers that keep restarting


class ServerEngine(TrainingEngine):
    """Makes the calls to vLLM servers collective, so that all ranks get their results or their errors.

    The first rank of each replica sends that replica's requests. Global rank 0 alone pushes weights, and puts
    colocated servers to sleep. The constructor checks the servers, so call it before any weights load.

    Raises:
        UserError: A server cannot be reached, or does not suit this run.
    """

    def __init__(
        self,
        options: ServerOptions,
        settings: Settings,
        source: HfModel,
        data: TrainingData,
        trainable: Trainable,
        world: World,
        meter: Meter,
    ) -> None:
        self._source = source
        self._trainable = trainable
        self._world = world
        self._meter = meter
        self._is_colocated = settings.colocate_rollouts
        self._is_asleep = False
        self._pushed_version = -1  # the student's count of updates at the last push

        self._client: VllmEngine | None = None  # on the first rank of each replica
        with world.failing_together():
            if world.dims.is_replica_leader:
                self._client = VllmEngine(options, source, data.prompts, push_dir=settings.save / "push")
            if self._client and world.rank == 0:
                _check_with_longest_prompt(self._client, data, settings.max_response_length)
        self._takes_adapters = self._ask_rank_zero(partial(_can_take_adapters, trainable=trainable))
        self.release_memory()

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Rollouts:
        """Return the responses to this replica's requests. Servers that restarted get the weights again.

        It first wakes colocated servers, and leaves them awake. After _MAX_REPEATED_PUSHES pushes, a further
        StaleWeights is raised.
        """
        self._wake()
        for _ in range(_MAX_REPEATED_PUSHES):
            try:
                return self.collect(self.submit(requests, sampling))
            except StaleWeights as error:
                log.warning("%s: pushing them again", error)
                self._push()
        return self.collect(self.submit(requests, sampling))

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> Future[Rollouts]:
        """Send this replica's requests. The servers, which must be awake, work on them in the background."""
        if self._client is None:
            return completed([])
        return self._client.submit(requests, sampling)

    def collect(self, submitted: Future[Rollouts]) -> Rollouts:
        """Wait for this replica's responses, and return them on all of its ranks."""
        with self._world.failing_together():
            rollouts = submitted.result()
        return self._world.broadcast_in_replica(rollouts)

    def sync_weights(self, student: Student) -> None:
        """Send the student's weights to the servers, unless it has had no update since they were sent."""
        if self._pushed_version == student.optimizer.updates:
            return
        self._student = student
        self._pushed_version = student.optimizer.updates
        with self._meter("weight_sync"):
            self._wake()
            self._push()

    def release_memory(self) -> None:
        """Put colocated servers to sleep. Other servers have GPUs of their own."""
        if self._is_colocated and not self._is_asleep:
            self._call_on_rank_zero(VllmEngine.sleep)
            self._is_asleep = True

    def close(self) -> None:
        if self._client:
            self._client.close()

    def _wake(self) -> None:
        """Wake sleeping servers, once every rank has freed its cached GPU memory for them."""
        if not self._is_asleep:
            return
        with self._world.failing_together():  # also a barrier
            if self._world.device.type == "cuda":
                torch.cuda.empty_cache()
        self._call_on_rank_zero(VllmEngine.wake)
        self._is_asleep = False

    def _push(self) -> None:
        """Gather the student's trained weights from all ranks, and send them to the vLLM servers.

        Without LoRA they go as they are. With it, the adapters go alone if the servers take adapters, and
        are otherwise merged into the base weights.

        `sync_weights` must have been called before, as it stores the student.
        """
        model = self._student.gathered()
        lora = self._trainable.lora
        # If another run has changed the servers' model, the frozen weights must be sent too.
        needs_frozen = self._ask_rank_zero(lambda client: client.needs_frozen)
        update_weights = partial(VllmEngine.update_weights, version=self._pushed_version)

        if not lora:
            weights = gather_tensors(model, lambda rule: needs_frozen or rule in self._trainable)
            self._send(update_weights, weights)
        elif not self._takes_adapters:
            self._send(update_weights, gather_merged(model, needs_frozen))
        else:
            if needs_frozen:
                self._send(update_weights, gather_tensors(model, lambda rule: not is_adapter(rule)))
            update_adapters = partial(VllmEngine.update_adapters, lora=lora, version=self._pushed_version)
            self._send(update_adapters, gather_tensors(model, is_adapter))

    def _send(self, update: Callable[[VllmEngine, Weights], None], weights: Weights) -> None:
        """Call `update` on rank 0. `weights` gathers as it is read, so every rank must read it to its end.

        `in_form` first names and cuts the experts' tensors as the model's own files do.
        """
        with self._world.failing_together():
            try:
                if self._client and self._world.rank == 0:
                    update(self._client, in_form(weights, self._source.expert_form))
            except (RunError, OSError):
                _exhaust(weights)  # the other ranks are waiting in its collectives
                raise
            _exhaust(weights)

    def _call_on_rank_zero(self, call: Callable[[VllmEngine], None]) -> None:
        """Call it with rank 0's client. If it fails, all ranks raise the error."""
        with self._world.failing_together():
            if self._client and self._world.rank == 0:
                call(self._client)

    def _ask_rank_zero(self, question: Callable[[VllmEngine], bool]) -> bool:
        """Return, on every rank, what `question` gives for rank 0's client."""
        answer = False
        if self._client and self._world.rank == 0:
            answer = question(self._client)
        (total,) = self._world.all_reduce([answer])
        return bool(total)


def _exhaust(weights: Weights) -> None:
    """Read what is left of a lazy gather, holding none of its tensors."""
    deque(weights, maxlen=0)


def _check_with_longest_prompt(client: VllmEngine, data: TrainingData, max_response_length: int) -> None:
    """Check the servers with the longest readable prompt.

    It has the largest image, which is where a server's different limits would show.
    """
    checked = data.schedule.checked
    longest_first = sorted(checked.lengths, key=lambda index: -checked.lengths[index])
    for index in longest_first:
        with suppress(RowError):  # the step that trains on it will report it
            view = original_view(Sample(checked.rows[index]))
            prompt = data.prompts.build(view)
            client.check(prompt, len(prompt.token_ids) + max_response_length)
            return


def _can_take_adapters(client: VllmEngine, trainable: Trainable) -> bool:
    """Return whether the run's adapters can be sent to vLLM alone. Warn if they must be merged instead."""
    lora = trainable.lora
    if not lora:
        return False
    decoder_modules = linear_modules(trainable.family.rules(ranks=1).values(), "decoder")
    if not set(lora.modules) <= set(decoder_modules):
        cause = "vLLM would ignore the adapters outside the language model"
    elif client.lora_rank < lora.rank:
        cause = f"the servers were not started with `opdv serve --lora-rank {lora.rank}`"
    else:
        return True
    log.warning("pushing merged weights, which is slower and in bf16 rounds small updates: %s", cause)
    return False
