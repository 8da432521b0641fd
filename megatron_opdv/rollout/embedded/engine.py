"""Draws responses: the scheduler forms batches, and a runner decodes each."""

import gc
import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from datetime import timedelta
from itertools import batched

import torch
from torch import Tensor

from megatron_opdv.config.layout import Layout
from megatron_opdv.data.types import Prompt
from megatron_opdv.distributed.world import World
from megatron_opdv.models.families.registry import family_of
from megatron_opdv.models.hub import HfModel
from megatron_opdv.models.kernels.accuracy import largest_error, tolerance
from megatron_opdv.models.lora.layers import holding_adapters
from megatron_opdv.models.self_check import check_kernels
from megatron_opdv.models.vlm import VisionLanguageModel
from megatron_opdv.models.weights import check_tensors, load_weights
from megatron_opdv.rollout.embedded import stages
from megatron_opdv.rollout.embedded.cache import CacheSize
from megatron_opdv.rollout.embedded.graphs import Graphs, obstacle_to_graphs
from megatron_opdv.rollout.embedded.runner import Runner
from megatron_opdv.rollout.embedded.scheduler import Scheduler
from megatron_opdv.rollout.embedded.stages import Encode
from megatron_opdv.rollout.embedded.tokens import TokenSampler
from megatron_opdv.rollout.protocol import Engine, Request, Response, Sampling

log = logging.getLogger(__name__)

DEFAULT_BUDGET = 4 * 2**30  # bytes of cache, where the device's free memory is not known
EOS_CHECK_INTERVAL = 8  # tokens, on a GPU, where each check makes the host wait
_CHECKED_TOKENS = 5  # the first from the prompt, one before the capture, and three replays


def encode_images(model: VisionLanguageModel, prompts: Sequence[Prompt]) -> Tensor | None:
    """The `Encode` that keeps nothing."""
    pixels = [prompt.pixels for prompt in prompts if prompt.pixels]
    return model.projector(model.encoder(pixels)) if pixels else None


class EmbeddedEngine(Engine):
    """The model's tensor and pipeline ranks make the same calls, and get the same responses.

    Replicas that share experts must all call too, with requests of their own or none.
    """

    def __init__(
        self,
        model: VisionLanguageModel,
        source: HfModel,
        layout: Layout,
        budget: float,
        encode: Encode = encode_images,
    ) -> None:
        self.model = model
        self._encode = encode
        self._sampler = TokenSampler(model, source.banned_ids, source.end_ids)
        self._end_ids = source.end_ids
        self._size = CacheSize.of(model.family, layout)
        self._budget = budget

        on_gpu = model.device.type == "cuda"
        self._check_interval = EOS_CHECK_INTERVAL if on_gpu else 1
        obstacle = obstacle_to_graphs(model)
        if on_gpu and obstacle:
            log.info("The sampler decodes without CUDA graphs, as %s.", obstacle)
        self.graphs = Graphs(enabled=on_gpu and not obstacle)
        self._graphs_are_checked = False

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Response]]:
        lengths = [len(request.prompt.token_ids) for request in requests]
        scheduler = Scheduler(lengths, sampling, self._size, self._budget)
        earlier_captures = self.graphs.captures
        groups: dict[int, list[Response]] = {}
        with self.model.evaluating(), holding_adapters(self.model):
            if requests and self.graphs.enabled and not self._graphs_are_checked:
                self._check_graphs(requests[0], sampling)
            while batch := scheduler.next_batch():
                groups |= self._decode({index: requests[index] for index in batch}, sampling, scheduler)
            stages.serve_other_replicas(self.model)
        if self.graphs.captures > earlier_captures:
            torch.cuda.empty_cache()  # only this frees the pool of a graph that is gone
        return [groups[index] for index in range(len(requests))]

    def close(self) -> None:
        del self.model, self._sampler
        gc.collect()  # Megatron's modules lie in reference cycles

    def _start(self, requests: Sequence[Request], sampling: Sampling, graphs: Graphs) -> Runner:
        prompts = [self.model.family.prepare(request.prompt) for request in requests]
        prefilled = stages.prefill(self.model, prompts, self._encode)
        seeds = [request.seed for request in requests]
        return Runner(self.model, self._sampler, graphs, prefilled, seeds, sampling)

    def _decode(
        self, batch: dict[int, Request], sampling: Sampling, scheduler: Scheduler
    ) -> dict[int, list[Response]]:
        """The responses by request index, without those of the requests that the scheduler postponed."""
        request_of = [index for index in batch for _ in range(sampling.n)]  # of each response
        postponed: set[int] = set()
        with closing(self._start(list(batch.values()), sampling, self.graphs)) as runner:
            while runner.length < sampling.max_tokens:
                # After two tokens too, as short answers are then done before anything is captured.
                if runner.is_full or runner.length == 2 or (runner.length - 1) % self._check_interval == 0:
                    running = runner.running()
                    if not running:
                        break
                    if runner.length > scheduler.capacity:
                        postponed.update(scheduler.grow(Counter(request_of[number] for number in running)))
                        running = [number for number in running if request_of[number] not in postponed]
                    if runner.is_full or self._should_shrink(runner, running):
                        runner.keep(running, scheduler.capacity)
                runner.step()
            token_ids, logprobs = runner.tables()

        responses = map(self._response, token_ids.tolist(), logprobs.tolist())
        groups = zip(batch, batched(responses, sampling.n), strict=True)
        return {index: list(group) for index, group in groups if index not in postponed}

    def _should_shrink(self, runner: Runner, running: list[int]) -> bool:
        """Dropping ended responses copies the cache. With graphs they stay, as a new capture costs more."""
        return not self.graphs.enabled and 8 * len(running) <= 7 * len(runner.responses)

    def _response(self, token_ids: list[int], logprobs: list[float]) -> Response:
        end = next((index + 1 for index, token in enumerate(token_ids) if token in self._end_ids), None)
        return Response(tuple(token_ids[:end]), tuple(logprobs[:end]), truncated=end is None)

    def _check_graphs(self, request: Request, sampling: Sampling) -> None:
        """Decode a few tokens with and without a graph, and give graphs up if the two differ."""

        def decode(graphs: Graphs) -> tuple[Tensor, Tensor]:
            short = replace(sampling, max_tokens=_CHECKED_TOKENS)
            with closing(self._start([request], short, graphs)) as runner:
                runner.keep(runner.responses, _CHECKED_TOKENS)
                while runner.length < _CHECKED_TOKENS:
                    runner.step()
                return runner.tables()

        self._graphs_are_checked = True
        plain_ids, plain_logprobs = decode(Graphs(enabled=False))
        token_ids, logprobs = decode(self.graphs)
        error = largest_error([logprobs], [plain_logprobs])
        if not (torch.equal(token_ids, plain_ids) and error < tolerance(logprobs.dtype)):
            self.graphs.give_up("a replayed pass did not give what the plain pass gives")
        elif self.graphs.enabled:
            log.info("The sampler decodes through CUDA graphs.")


def load_engine(source: HfModel, bf16: bool, budget: float | None = None) -> EmbeddedEngine:
    """An engine with a model of its own, in one process. On a GPU its cache may take half of what is left."""
    family = family_of(source.config)
    layout = Layout(bf16=bf16)
    check_tensors(family, source)
    world = World(layout, timedelta(hours=1))
    check_kernels([family], layout, world.device, training=False)
    model = VisionLanguageModel(family, layout, world.dims).to(world.device).requires_grad_(False)
    load_weights(model, source)
    free = torch.cuda.mem_get_info()[0] / 2 if world.device.type == "cuda" else DEFAULT_BUDGET
    return EmbeddedEngine(model, source, layout, budget or free)
