"""The engine behind --rollout-url."""

import asyncio
import logging
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from megatron_opdv.config.servers import ServerOptions
from megatron_opdv.data.prompts import PromptBuilder
from megatron_opdv.data.types import Prompt
from megatron_opdv.distributed.background import in_background
from megatron_opdv.errors import RunError, UserError
from megatron_opdv.models.families.registry import family_class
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
from megatron_opdv.rollout.vllm import preflight, push
from megatron_opdv.rollout.vllm.adapter import AdapterTransport
from megatron_opdv.rollout.vllm.completions import CHAT_PATH, read_reply, request_body
from megatron_opdv.rollout.vllm.disk import DiskTransport
from megatron_opdv.rollout.vllm.nccl import NcclTransport
from megatron_opdv.rollout.vllm.preflight import ServerInfo
from megatron_opdv.rollout.vllm.server import Server
from megatron_opdv.rollout.vllm.servers import Servers, concurrently

log = logging.getLogger(__name__)


class VllmEngine(Engine):
    """Draws responses from vLLM servers. Many engines may share them, of which one pushes weights.

    To push is to send the student's new weights to the servers. Each push leaves a stamp on them: a unique
    string in vLLM's weight version, which shows later whose weights a server holds.

    Args:
        model: The model that the servers must hold.
        prompts: What built the prompts. The servers must make the same token ids of them.
        push_dir: Where pushes through the disk are written, unless --weight-push-dir is given. A trainer
            gives it on every rank. That says that weights will be pushed, and so `generate` raises
            StaleWeights when a server lacks them, however they travel. An evaluation leaves it out.

    Attributes:
        needs_frozen: Whether the next push must hold the frozen tensors too. `check` finds that out.
        lora_rank: The highest rank of adapters that every server can be pushed. `check` finds that out.
    """

    def __init__(
        self, options: ServerOptions, model: HfModel, prompts: PromptBuilder, *, push_dir: Path | None = None
    ) -> None:
        prompts.sizing.check_for_vllm()
        if push_dir is None and (options.push in ("nccl", "disk") or options.push_dir):
            raise UserError("--weight-push and --weight-push-dir have no effect: this command pushes nothing")
        self.needs_frozen = False
        self.lora_rank = 0
        self._options = options
        self._model = model
        self._prompts = prompts
        self._servers = Servers(options)
        self._push_dir = (options.push_dir or push_dir or Path()).resolve()
        self._pushes_weights = push_dir is not None and options.push != "off"
        self._uses_nccl = options.push == "nccl"
        self._transport: push.WeightTransport | None = None  # that of the last push, if it succeeded
        self._stamp: str | None = None  # the weight version that our latest push set

    def check(self, prompt: Prompt, max_length: int | None = None) -> None:
        """Check every server's settings, and have each answer `prompt` with one token.

        It also sets `needs_frozen` and `lora_rank`, and under --weight-push auto it chooses NCCL if we
        have a GPU and every server offers it. A server whose last push broke off is still paused, so it
        gets no prompt.

        Args:
            max_length: The most tokens of prompt and response that will be asked for.

        Raises:
            UserError: A server is down, or does not suit this use.
        """
        request = Request(prompt, seed=0, row=0)
        sampling = Sampling(n=1, max_tokens=1)
        body = request_body(request, sampling, self._model, self._prompts)

        async def check_server(server: Server) -> ServerInfo:
            info = await preflight.inspect(server, self._model, self._pushes_weights)
            self._require_suitable(server.url, info, max_length)
            if info.stamp != push.LOADING:  # after a push that broke off, only another push resumes it
                reply = await server.call(CHAT_PATH, body)
                read_reply(reply, server.url, request, sampling, self._model, self._prompts)
            return info

        without_waiting = Servers(replace(self._options, wait=0))
        try:
            infos = without_waiting.on_each(check_server)
        except RunError as error:
            raise UserError(f"--rollout-url: {error}") from None

        # Another run may have trained the tensors that this one freezes.
        all_hold_base_model = all(info.stamp.endswith((push.UNTOUCHED, push.ADAPTER)) for info in infos)
        self.needs_frozen = not all_hold_base_model
        self.lora_rank = min(info.lora_rank for info in infos)
        if self._options.push == "auto":
            self._uses_nccl = torch.cuda.is_available() and all(info.has_nccl for info in infos)

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Rollouts:
        """Spread the requests over the servers, and return `sampling.n` responses for each, in order.

        Raises:
            StaleWeights: A server lacks the latest push.
            RunError: A request failed beyond its retries.
        """
        if not requests:
            return []

        async def draw_all(servers: list[Server]) -> Rollouts:
            # Start at different servers, or every replica's few requests would go to the first.
            first = requests[0].row % len(servers)
            rotated = servers[first:] + servers[:first]
            in_flight = asyncio.Semaphore(self._options.concurrency * len(servers))
            draws = (self._draw(request, sampling, rotated, in_flight) for request in requests)
            return await concurrently(draws)

        return self._servers.run(draw_all)

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> Future[Rollouts]:
        """Send the requests from a background thread, and return the handle that `collect` takes."""
        return in_background(partial(self.generate, requests, sampling))

    def update_weights(self, weights: Weights, version: int) -> None:
        """Have the servers sample from these weights from now on. Tensors that are left out stay as they are.

        Args:
            weights: They are read once; or not at all, under --weight-push off.
            version: The number of updates that they have had.
        """
        if not self._pushes_weights:
            return
        if self._model.tied:
            weights = push.with_tied_head(weights)
        family = family_class(self._model.config.model_type)
        weights = ((family.vllm_name(name), tensor) for name, tensor in weights)
        stamp = push.new_stamp(version)
        transport = self._connect()
        self._transport = None  # a transport whose push fails is not used again
        transport.push(weights, stamp)
        self._transport = transport
        self._stamp = stamp
        self.needs_frozen = False

    def update_adapters(self, adapters: Weights, lora: Lora, version: int) -> None:
        """Like `update_weights`, but push only adapters. The servers must hold the unchanged base model."""
        if not self._pushes_weights:
            return
        stamp = f"{push.new_stamp(version)}-{push.ADAPTER}"
        AdapterTransport(self._servers, self._push_dir, lora).push(adapters, stamp)
        self._stamp = stamp

    def sleep(self) -> None:
        """Have the servers move their weights to host memory, and drop their caches."""
        self._servers.on_each(lambda server: server.call("/sleep?level=1", {}))

    def wake(self) -> None:
        """Undo `sleep`."""
        self._servers.on_each(lambda server: server.call("/wake_up", {}))

    def close(self) -> None:
        """Close the weight transport. The servers keep running."""
        if self._transport:
            self._transport.close()
            self._transport = None

    def _require_suitable(self, url: str, info: ServerInfo, max_length: int | None) -> None:
        """Raise UserError if what a server reports rules out this engine's use of it.

        That is a context shorter than `max_length`, or no NCCL where it was asked for. An engine that
        pushes nothing also refuses a half-finished push and, unless --weight-push is off, any pushed
        weights.
        """
        if max_length and info.max_length and info.max_length < max_length:
            raise UserError(
                f"{url} takes {info.max_length} tokens. Start it with "
                f"--max-model-len {max_length}, or lower the limits on prompt and response."
            )
        if self._uses_nccl and not info.has_nccl:
            raise UserError(
                f"--weight-push nccl: {url} has no NCCL transfer engine. Start it with "
                "`opdv serve` on a GPU, or use --weight-push disk."
            )
        if self._pushes_weights:
            return  # whatever weights it holds will be replaced
        holds_other_weights = info.stamp != push.UNTOUCHED
        if holds_other_weights and self._options.push != "off":
            raise UserError(
                f"{url} holds weights that a training run pushed, not {self._model.name}'s. "
                "Start it again, or say `--weight-push off` to use it as it is."
            )
        if info.stamp == push.LOADING:
            raise UserError(f"{url} holds half of a weight push. Start it again.")

    async def _draw(
        self, request: Request, sampling: Sampling, servers: list[Server], in_flight: asyncio.Semaphore
    ) -> list[Response]:
        """Get one request's responses from any of the servers. `in_flight` limits how many go at once."""
        async with in_flight:
            body = await asyncio.to_thread(request_body, request, sampling, self._model, self._prompts)
            ask = partial(self._ask, body=body, request=request, sampling=sampling)
            return await self._servers.retry(servers, ask)

    async def _ask(
        self, server: Server, body: dict[str, Any], request: Request, sampling: Sampling
    ) -> list[Response]:
        """Post `body` to one server, which must have our weights both before and after it answers."""
        stamp = await self._require_current_weights(server)
        if stamp.endswith(push.ADAPTER):  # the weights were sent as a LoRA adapter, so ask for it by name
            body = body | {"model": push.ADAPTER}
        reply = await server.call(CHAT_PATH, body)
        await self._require_current_weights(server)
        return read_reply(reply, server.url, request, sampling, self._model, self._prompts)

    async def _require_current_weights(self, server: Server) -> str:
        """Check that the server holds the weights that were last sent, and return its weight version.

        If this engine sends no weights, the server is not asked, and the result is an empty string.

        Raises:
            StaleWeights: It holds no trainer's weights, as after a restart.
            RunError: It holds weights that another run sent.
        """
        if not self._pushes_weights:
            return ""
        stamp = await push.read_stamp(server)
        if not stamp.startswith(push.STAMP_PREFIX):
            raise StaleWeights(f"{server.url} lacks the current weights; it has probably started again")
        # `_stamp` is None in an engine that has not pushed, as when another rank does. Any stamp will do
        # then.
        if self._stamp not in (None, stamp):
            raise RunError(
                f"another run has pushed its weights to {server.url}; give each run its own servers"
            )
        return stamp

    def _connect(self) -> push.WeightTransport:
        """Return the way to send the next weights, NCCL or disk: the last if it still works, or a new one.

        Under --weight-push auto, a failure to form the NCCL group falls back to the disk.
        """
        if self._uses_nccl and self._transport:
            stamps = self._servers.on_each(push.read_stamp)
            if set(stamps) != {self._stamp}:
                self.close()  # a server that restarted has left the group
        if self._transport:
            return self._transport
        if self._uses_nccl:
            try:
                return NcclTransport(self._servers, _current_device())
            except RunError as error:
                if self._options.push == "nccl":
                    message = f"cannot push weights over NCCL: {error}. Try --weight-push disk."
                    raise RunError(message) from None
                log.warning("pushing weights through %s, as NCCL failed: %s", self._push_dir, error)
                self._uses_nccl = False
        return DiskTransport(self._servers, self._push_dir)


def _current_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
