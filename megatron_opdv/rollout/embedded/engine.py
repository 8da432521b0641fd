"""Draws responses: the scheduler forms batches, and a runner decodes each.

This is the "embedded sampler": the generation engine that runs in the trainer's own process. A replica is
the ranks that work on the same prompts; with expert parallelism, replicas use each other's experts.
"""

import gc
import logging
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
from megatron_opdv.models.layers.four_bit import FourBitConverter, check_four_bit
from megatron_opdv.models.lora.layers import holding_adapters
from megatron_opdv.models.lora.spec import Lora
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
from megatron_opdv.rollout.protocol import Engine, Request, Response, Rollouts, Sampling

log = logging.getLogger(__name__)

DEFAULT_BUDGET = 4 * 2**30  # bytes of cache, where the device's free memory is not known
EOS_CHECK_INTERVAL = 8  # tokens between checks for ended responses on a GPU, where each is a host sync
_GRAPH_CHECK_TOKENS = 5  # the first from the prompt, one before the capture, and three replays


def encode_images(model: VisionLanguageModel, prompts: Sequence[Prompt]) -> Tensor | None:
    """Return the prompts' image features, [levels, visual tokens, hidden], or None. Nothing is cached."""
    pixels = [prompt.pixels for prompt in prompts if prompt.pixels]
    if not pixels:
        return None
    return model.projector(model.encoder(pixels))


class EmbeddedEngine(Engine):
    """Decodes with a Megatron model that is already loaded, in whatever parallel layout it has.

    The model's tensor and pipeline ranks make the same calls, and get the same responses. Replicas that share
    experts must all call too, with requests of their own or none.

    Args:
        source: The model's files, which name its end tokens and the tokens that are never drawn.
        budget: The bytes that the KV cache and the recurrent states may take on this rank.
        encode: Makes the features of prompts' images.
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
        self._graphs_are_checked = False  # whether a replayed graph has been compared with a plain pass

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Rollouts:
        """Return `sampling.n` responses for each request, in order. None depends on the other requests.

        The requests are decoded in batches whose caches fit the budget. A request that is preempted starts
        again in a later batch. With CUDA graphs, the first call also checks a replayed graph against a
        plain pass. At the end, this replica runs dummy passes until the replicas that need its experts
        have finished too.
        """
        prompt_lengths = [len(request.prompt.token_ids) for request in requests]
        scheduler = Scheduler(prompt_lengths, sampling, self._size, self._budget)
        earlier_captures = self.graphs.captures
        finished: dict[int, list[Response]] = {}  # by the request's index
        with self.model.evaluating(), holding_adapters(self.model):
            if requests and self.graphs.enabled and not self._graphs_are_checked:
                self._check_graphs(requests[0], sampling)
            while batch := scheduler.next_batch():
                rollouts = self._decode([requests[index] for index in batch], sampling, scheduler)
                for index, responses in zip(batch, rollouts, strict=True):
                    if index not in scheduler.preempted:
                        finished[index] = responses
            stages.serve_other_replicas(self.model)
        if self.graphs.captures > earlier_captures:
            torch.cuda.empty_cache()  # only this frees the pool of a graph that is gone
        return [finished[index] for index in range(len(requests))]

    def close(self) -> None:
        """Let go of the model, so that its memory is freed unless the caller holds it too."""
        del self.model, self._sampler
        gc.collect()  # Megatron's modules lie in reference cycles

    def _start(self, requests: Sequence[Request], sampling: Sampling, graphs: Graphs) -> Runner:
        """Prefill the requests' prompts, and return a runner that has drawn each response's first token."""
        prompts = [self.model.family.prepare(request.prompt) for request in requests]
        prefilled = stages.prefill(self.model, prompts, self._encode)
        seeds = [request.seed for request in requests]
        return Runner(self.model, self._sampler, graphs, prefilled, seeds, sampling)

    def _decode(self, requests: Sequence[Request], sampling: Sampling, scheduler: Scheduler) -> Rollouts:
        """Prefill and decode one batch of `requests` to its end, and return the responses to each.

        The scheduler preempts requests if the KV cache outgrows its budget. Their responses are
        unfinished, and the caller must drop them.
        """
        with closing(self._start(requests, sampling, self.graphs)) as runner:
            while runner.length < sampling.max_tokens:
                if self._is_check_due(runner):
                    running = runner.running()
                    if not running:
                        break
                    running = scheduler.schedule(running, runner.length)
                    if runner.is_full or self._should_shrink(runner, running):
                        runner.keep(running, scheduler.capacity)
                runner.step()
            token_ids, logprobs = runner.tables()

        responses = map(self._cut_at_end, token_ids.tolist(), logprobs.tolist())
        return [list(group) for group in batched(responses, sampling.n)]

    def _is_check_due(self, runner: Runner) -> bool:
        """Return whether to read back which responses have ended, before the next pass.

        That is a host sync, so a GPU does it only every EOS_CHECK_INTERVAL passes, after the second token,
        and when the cache is full and must grow.
        """
        if runner.is_full:
            return True
        if runner.length == 2:  # so that short answers are done before a CUDA graph is captured
            return True
        passes = runner.length - 1
        return passes % self._check_interval == 0

    def _should_shrink(self, runner: Runner, running: list[int]) -> bool:
        """Return whether to drop the ended responses from the batch, which copies the cache.

        That pays once an eighth of them have ended. With graphs they stay, as a new capture costs more.
        """
        if self.graphs.enabled:
            return False
        return 8 * len(running) <= 7 * len(runner.responses)

    def _cut_at_end(self, token_ids: list[int], logprobs: list[float]) -> Response:
        """Return a row of the runner's tables as a response, without what follows its first end token."""
        for length, token in enumerate(token_ids, start=1):
            if token in self._end_ids:
                return Response(tuple(token_ids[:length]), tuple(logprobs[:length]))
        return Response(tuple(token_ids), tuple(logprobs), truncated=True)

    def _check_graphs(self, request: Request, sampling: Sampling) -> None:
        """Decode a few tokens with and without a CUDA graph, and stop using graphs if the two differ.

        `generate` calls it once, with its first request, and only if graphs are enabled.
        """

        def decode(graphs: Graphs) -> tuple[Tensor, Tensor]:
            short = replace(sampling, max_tokens=_GRAPH_CHECK_TOKENS)
            with closing(self._start([request], short, graphs)) as runner:
                runner.keep(runner.responses, _GRAPH_CHECK_TOKENS)
                while runner.length < _GRAPH_CHECK_TOKENS:
                    runner.step()
                return runner.tables()

        self._graphs_are_checked = True
        plain_ids, plain_logprobs = decode(Graphs(enabled=False))
        token_ids, logprobs = decode(self.graphs)
        error = largest_error([logprobs], [plain_logprobs])
        replay_is_right = torch.equal(token_ids, plain_ids) and error < tolerance(logprobs.dtype)
        if not replay_is_right:
            self.graphs.give_up("a replayed pass did not give what the plain pass gives")
        elif self.graphs.enabled:
            log.info("The sampler decodes through CUDA graphs.")


def load_engine(
    source: HfModel,
    bf16: bool,
    budget: float | None = None,
    *,
    lora: Lora | None = None,
    four_bit: bool = False,
) -> EmbeddedEngine:
    """Load a model in this one process, and return an engine for it.

    It sets up the process groups, and checks the model's files and the device's kernels first.

    Args:
        bf16: Whether to run in bfloat16, and not in float32.
        budget: The bytes that its cache may take. By default, half of the GPU memory that the weights leave.
        lora: Adapters to add, with the folder of their values as `init`.
        four_bit: Whether to hold the weights of the language model's blocks in 4 bits.
    """
    family = family_of(source.config)
    layout = Layout(bf16=bf16)
    if four_bit:
        check_four_bit(family, layout.tensor_model_parallel_size)
    check_tensors(family, source)
    world = World(layout, timedelta(hours=1))
    check_kernels([family], layout, world.device, training=False)
    converters = [FourBitConverter()] if four_bit else []
    model = VisionLanguageModel(family, layout, world.dims, lora, converters).to(world.device)
    model.requires_grad_(False)
    load_weights(model, source)
    return EmbeddedEngine(model, source, layout, budget or _default_budget(world.device))


def _default_budget(device: torch.device) -> float:
    """Return the bytes of cache for an engine that has the device to itself."""
    if device.type != "cuda":
        return DEFAULT_BUDGET
    free_bytes, _ = torch.cuda.mem_get_info()
    return free_bytes / 2
