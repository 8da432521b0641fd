"""Decodes the responses to as many prompts at once as its memory budget allows."""

import gc
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from datetime import timedelta
from itertools import accumulate, batched

import torch
from torch import Tensor

from megatron_opdv.config.layout import Layout
from megatron_opdv.data.types import Prompt
from megatron_opdv.distributed.world import World
from megatron_opdv.models.families.registry import family_of
from megatron_opdv.models.hub import HfModel
from megatron_opdv.models.lora.layers import holding_adapters
from megatron_opdv.models.vlm import VisionLanguageModel
from megatron_opdv.models.weights import check_tensors, load_weights
from megatron_opdv.rollout.embedded.cache import CacheSize
from megatron_opdv.rollout.embedded.decoder import Decoder, Encode
from megatron_opdv.rollout.protocol import Request, Response, Sampling

DEFAULT_BUDGET = 4 * 2**30  # bytes of cache, where the device's room is not known
FIRST_CAPACITY = 256  # tokens that a response is first given room for; most need no more
_GPU_TOKENS_UNSEEN = 8  # between two looks at which responses have ended, as each look makes the host wait


def _encode(model: VisionLanguageModel, prompts: Sequence[Prompt]) -> Tensor | None:
    pixels = [prompt.pixels for prompt in prompts if prompt.pixels]
    return model.projector(model.encoder(pixels)) if pixels else None


class EmbeddedEngine:
    """The model's tensor and pipeline ranks make the same calls, and get the same responses.

    In lockstep every other rank calls too, with requests of its own or none.
    """

    def __init__(
        self,
        model: VisionLanguageModel,
        source: HfModel,
        layout: Layout,
        budget: float,
        encode: Encode = _encode,
    ) -> None:
        self.model, self._decoder = model, Decoder(model, source.banned_ids, encode)
        self._size, self._budget, self._end_ids = CacheSize.of(model.family, layout), budget, source.end_ids
        self._unseen = 1 if model.device.type == "cpu" else _GPU_TOKENS_UNSEEN

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Response]]:
        drawn: dict[int, list[Response]] = {}
        waiting, capacity = deque(range(len(requests))), min(FIRST_CAPACITY, sampling.max_tokens)
        with self.model.evaluating(), holding_adapters(self.model):
            while waiting:
                sizes = (
                    self._size.group(len(requests[i].prompt.token_ids), sampling.n, capacity) for i in waiting
                )
                places = [waiting.popleft() for _ in range(self._fitting(sizes))]
                groups, reached = self._decode([requests[place] for place in places], sampling, capacity)
                drawn |= {places[index]: group for index, group in groups.items()}
                if dropped := [place for place in places if place not in drawn]:
                    waiting.extendleft(reversed(dropped))
                    capacity = reached  # so that the next batch does not outgrow the budget in the same way
            self._decoder.serve_others()
        return [drawn[place] for place in range(len(requests))]

    def close(self) -> None:
        del self.model, self._decoder
        gc.collect()  # Megatron's modules lie in reference cycles

    def _fitting(self, sizes: Iterable[float]) -> int:
        """How many of these groups fit the budget. One always does."""
        return max(1, sum(total <= self._budget for total in accumulate(sizes)))

    def _decode(
        self, requests: list[Request], sampling: Sampling, capacity: int
    ) -> tuple[dict[int, list[Response]], int]:
        """The responses by request, and the capacity reached. Groups that outgrow the budget are left out."""
        decoder, n, most = self._decoder, sampling.n, sampling.max_tokens
        cache, hidden, starts = decoder.prefill([request.prompt for request in requests])
        hidden, starts = hidden.repeat_interleave(n, dim=0), starts.repeat_interleave(n)
        # Each response's random numbers are fixed here, so they do not depend on what shares its batch.
        seeded = (torch.Generator().manual_seed(request.seed) for request in requests)
        uniform = decoder.upload(
            torch.cat([torch.rand(most, n, generator=each, dtype=torch.float64) for each in seeded], 1)
        )
        ids, logprobs = (torch.zeros_like(uniform, dtype=kind) for kind in (torch.long, torch.float32))
        live, dropped = list(range(len(requests) * n)), set()  # the responses in the batch; groups left out
        rows, ends = decoder.upload(torch.tensor(live)), decoder.upload(torch.tensor(self._end_ids))
        ended = torch.zeros_like(rows, dtype=torch.bool)
        for position in range(most):
            tokens, chosen = decoder.draw(hidden, uniform[position].index_select(0, rows), sampling)
            ids[position].index_copy_(0, rows, tokens)
            logprobs[position].index_copy_(0, rows, chosen)
            ended |= (tokens[:, None] == ends).any(1)
            if position + 1 == most:
                break
            full = position == capacity
            if full or position % self._unseen == 0:
                going = [row for row, over in enumerate(ended.tolist()) if not over]
                if not going:
                    break
                if full:
                    capacity, counts = min(2 * capacity, most), Counter(live[row] // n for row in going)
                    sizes = (
                        self._size.group(len(requests[i].prompt.token_ids), counts[i], capacity)
                        for i in counts
                    )
                    dropped |= set([*counts][self._fitting(sizes) :])
                    going = [row for row in going if live[row] // n not in dropped]
                # Leaving the batch copies the cache, so ended responses wait until they are an eighth of it.
                if full or position == 0 or 8 * len(going) <= 7 * len(live):
                    cache.keep(going if position else [row // n for row in going], capacity)
                    live, index = [live[row] for row in going], decoder.upload(torch.tensor(going))
                    rows, tokens, starts, ended = (
                        each.index_select(0, index) for each in (rows, tokens, starts, ended)
                    )
            hidden = decoder.advance(cache, tokens, starts)
        responses = map(self._response, ids[: position + 1].T.tolist(), logprobs[: position + 1].T.tolist())
        return {
            index: [*group] for index, group in enumerate(batched(responses, n)) if index not in dropped
        }, capacity

    def _response(self, ids: list[int], logprobs: list[float]) -> Response:
        end = next((place + 1 for place, token in enumerate(ids) if token in self._end_ids), None)
        return Response(tuple(ids[:end]), tuple(logprobs[:end]), truncated=end is None)


def load_engine(source: HfModel, bf16: bool, budget: float | None = None) -> EmbeddedEngine:
    """An engine with a model of its own, in one process. On a GPU its cache may take half of what is left."""
    family, layout = family_of(source.config), Layout(bf16=bf16)
    check_tensors(family, source)
    world = World(layout, timedelta(hours=1))
    model = VisionLanguageModel(family, layout, world.dims).to(world.device).requires_grad_(False)
    load_weights(model, source)
    room = torch.cuda.mem_get_info()[0] / 2 if world.device.type == "cuda" else DEFAULT_BUDGET
    return EmbeddedEngine(model, source, layout, budget or room)
