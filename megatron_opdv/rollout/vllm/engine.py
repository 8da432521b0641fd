"""The engine behind --rollout-url."""

import asyncio
import logging
import secrets
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

import torch

from megatron_opdv.config.servers import ServerOptions
from megatron_opdv.data.prompts import PromptBuilder
from megatron_opdv.data.types import Prompt
from megatron_opdv.distributed.background import in_background
from megatron_opdv.errors import RunError, UserError
from megatron_opdv.models.hub import HfModel
from megatron_opdv.models.lora.spec import Lora
from megatron_opdv.rollout.protocol import (
    Engine,
    Request,
    Response,
    Rollouts,
    Sampling,
    StaleWeights,
    Weights,
)
from megatron_opdv.rollout.vllm import completions, preflight, push
from megatron_opdv.rollout.vllm.adapter import AdapterTransport
from megatron_opdv.rollout.vllm.disk import DiskTransport
from megatron_opdv.rollout.vllm.nccl import NcclTransport
from megatron_opdv.rollout.vllm.servers import Server, Servers, concurrently

log = logging.getLogger(__name__)


class VllmEngine(Engine):
    """Draws responses from vLLM servers. Many engines may share them, of which one pushes weights.

    A trainer gives `push_dir` on every rank. That says that weights will be pushed, and so `generate`
    raises StaleWeights when a server lacks them, however they travel. An evaluation leaves it out.
    """

    def __init__(
        self, options: ServerOptions, model: HfModel, prompts: PromptBuilder, *, push_dir: Path | None = None
    ) -> None:
        if "max_image_size" in prompts.processor_kwargs:
            side = prompts.processor.image_processor.max_image_size["longest_edge"]
            raise UserError(f"vLLM cannot shrink this model's tiles: --max-pixels must be {side**2} or more")
        if push_dir is None and (options.push in ("nccl", "disk") or options.push_dir):
            raise UserError("--weight-push and --weight-push-dir have no effect: this command pushes nothing")
        self.needs_frozen = False  # whether the next push must hold the frozen tensors too
        self.lora_rank = 0  # the highest of the adapters that every server can be pushed
        self._options, self._model, self._prompts = options, model, prompts
        self._servers = Servers(options)
        self._push_dir = (options.push_dir or push_dir or Path()).resolve()
        self._pushing = push_dir is not None and options.push != "off"
        self._nccl = options.push == "nccl"
        self._transport: push.WeightTransport | None = None  # that of the last push, if it succeeded
        self._stamp: str | None = None  # of our latest push

    def check(self, prompt: Prompt, max_length: int | None = None) -> None:
        """Raise UserError unless every server fits. `max_length` counts prompt and response tokens."""
        request, sampling = Request(prompt, seed=0, row=0), Sampling(n=1, max_tokens=1)
        body = completions.request_body(request, sampling, self._model, self._prompts)

        async def inspect(server: Server) -> preflight.Facts:
            facts = await preflight.inspect(server, self._model, self._pushing)
            if max_length and facts.max_length and facts.max_length < max_length:
                raise UserError(
                    f"{server.url} takes {facts.max_length} tokens. Start it with "
                    f"--max-model-len {max_length}, or lower the limits on prompt and response."
                )
            if self._nccl and not facts.has_nccl:
                raise UserError(
                    f"--weight-push nccl: {server.url} has no NCCL transfer engine. Start it with "
                    "`opdv serve` on a GPU, or use --weight-push disk."
                )
            if facts.stamp != push.UNTOUCHED and not self._pushing and self._options.push != "off":
                raise UserError(
                    f"{server.url} holds weights that a training run pushed, not {self._model.name}'s. "
                    "Start it again, or say `--weight-push off` to use it as it is."
                )
            if facts.stamp != push.LOADING:  # after a push that broke off, only another push wakes it
                reply = await server.call("/v1/chat/completions", body)
                completions.read_reply(reply, server.url, request, sampling, self._model, self._prompts)
            elif not self._pushing:
                raise UserError(f"{server.url} holds half of a weight push. Start it again.")
            return facts

        try:
            found = Servers(replace(self._options, wait=0)).on_each(inspect)
        except RunError as error:
            raise UserError(f"--rollout-url: {error}") from None
        # Another run may have trained the tensors that this one freezes.
        self.needs_frozen = any(not facts.stamp.endswith((push.UNTOUCHED, push.ADAPTER)) for facts in found)
        self.lora_rank = min(facts.lora_rank for facts in found)
        if self._options.push == "auto":
            self._nccl = torch.cuda.is_available() and all(facts.has_nccl for facts in found)

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Response]]:
        async def draw(request: Request, servers: list[Server], room: asyncio.Semaphore) -> list[Response]:
            async def ask(server: Server) -> list[Response]:
                adapted = (await self._require_current(server)).endswith(push.ADAPTER)
                reply = await server.call(
                    "/v1/chat/completions", body | ({"model": push.ADAPTER} if adapted else {})
                )
                await self._require_current(server)
                return completions.read_reply(
                    reply, server.url, request, sampling, self._model, self._prompts
                )

            async with room:
                body = await asyncio.to_thread(
                    completions.request_body, request, sampling, self._model, self._prompts
                )
                return await self._servers.retry(servers, ask)

        async def draw_all(servers: list[Server]) -> list[list[Response]]:
            # Start at different servers, or every replica's few requests would go to the first.
            first = requests[0].row % len(servers)
            servers = servers[first:] + servers[:first]
            room = asyncio.Semaphore(self._options.concurrency * len(servers))
            return await concurrently(draw(request, servers, room) for request in requests)

        return self._servers.run(draw_all) if requests else []

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> Future[Rollouts]:
        """Send the requests from a background thread, and return the handle that `collect` takes."""
        return in_background(lambda: self.generate(requests, sampling))

    def update_weights(self, weights: Weights, version: int) -> None:
        """Sample from these weights from now on. They are read once; `version` is the updates so far."""
        if not self._pushing:
            return
        stamp = f"{push.STAMP_PREFIX}{version}-{secrets.token_hex(4)}"
        transport, self._transport = self._connect(), None
        transport.push(push.with_tied_head(weights) if self._model.tied else weights, stamp)
        self._transport, self._stamp, self.needs_frozen = transport, stamp, False

    def update_adapters(self, adapters: Weights, lora: Lora, version: int) -> None:
        """The same for adapters, on servers that hold the model as it was."""
        if self._pushing:
            stamp = f"{push.STAMP_PREFIX}{version}-{secrets.token_hex(4)}-{push.ADAPTER}"
            AdapterTransport(self._servers, self._push_dir, lora).push(adapters, stamp)
            self._stamp = stamp

    def sleep(self) -> None:
        """The servers move their weights to host memory, and drop their caches."""
        self._servers.on_each(lambda server: server.call("/sleep?level=1", {}))

    def wake(self) -> None:
        self._servers.on_each(lambda server: server.call("/wake_up", {}))

    def close(self) -> None:
        if self._transport:
            self._transport.close()
            self._transport = None

    async def _require_current(self, server: Server) -> str:
        """Return its stamp."""
        if not self._pushing:
            return ""
        stamp = await push.read_stamp(server)
        if not stamp.startswith(push.STAMP_PREFIX):
            raise StaleWeights(f"{server.url} lacks the current weights; it has probably started again")
        if self._stamp not in (None, stamp):
            raise RunError(
                f"another run has pushed its weights to {server.url}; give each run its own servers"
            )
        return stamp

    def _connect(self) -> push.WeightTransport:
        if self._nccl and self._transport and set(self._servers.on_each(push.read_stamp)) != {self._stamp}:
            self.close()  # a server that started again has left the group
        if self._nccl and not self._transport:
            device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None
            try:
                return NcclTransport(self._servers, device or torch.device("cpu"))
            except RunError as error:
                if self._options.push == "nccl":
                    raise RunError(
                        f"cannot push weights over NCCL: {error}. Try --weight-push disk."
                    ) from None
                log.warning("pushing weights through %s, as NCCL failed: %s", self._push_dir, error)
                self._nccl = False
        return self._transport or DiskTransport(self._servers, self._push_dir)
