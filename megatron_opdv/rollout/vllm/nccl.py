"""The weight push over NCCL: we are rank 0 of a group with every worker of every server.

vLLM cannot be imported beside the trainer's torch, so we follow its protocol for outside peers: we send a
unique id over HTTP, then all-reduce one float. After that each tensor is one broadcast.
"""

import asyncio
import base64
import contextlib
import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from ctypes import byref, c_size_t, c_void_p
from typing import Any

import torch

from megatron_opdv.errors import RunError
from megatron_opdv.rollout.protocol import Weights
from megatron_opdv.rollout.vllm.push import LOADING, Bucket, begin, buckets, finish, read_stamp
from megatron_opdv.rollout.vllm.servers import PassingError, Server, Servers, concurrently

_TYPES = {torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}  # ncclDataType_t
_SUM = 0
_JOIN_SECONDS = 120.0


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


class Communicator:
    """The few NCCL calls that we need. Torch's own wrapper of them has no way to abort a transfer."""

    def __init__(self, device: torch.device) -> None:
        try:
            # All ranks need one NCCL version; vLLM reads the same variable.
            self._library = ctypes.CDLL(os.environ.get("VLLM_NCCL_SO_PATH") or "libnccl.so.2")
        except OSError as error:
            raise RunError(f"cannot load NCCL: {error}") from None
        self._library.ncclGetErrorString.restype = ctypes.c_char_p
        self._device, self._handle, self._id = device, c_void_p(), _UniqueId()
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._call("ncclGetUniqueId", byref(self._id))
        self.unique_id = base64.b64encode(bytes(self._id)).decode()

    def join(self, world_size: int) -> None:
        with self._on_stream() as stream:
            self._call("ncclCommInitRank", byref(self._handle), world_size, self._id, 0)
            one = torch.zeros(1, dtype=torch.float32, device=self._device)
            self._call("ncclAllReduce", *self._in_place(one), _SUM, self._handle, stream)

    def broadcast(self, tensors: list[torch.Tensor]) -> None:
        with self._on_stream() as stream:
            for tensor in tensors:
                self._call("ncclBroadcast", *self._in_place(tensor), 0, self._handle, stream)

    def abort(self) -> None:
        handle, self._handle = self._handle, c_void_p()
        if handle:
            thread = threading.Thread(target=self._library.ncclCommAbort, args=[handle], daemon=True)
            thread.start()
            thread.join(10)

    @contextlib.contextmanager
    def _on_stream(self) -> Iterator[c_void_p]:
        """A stream of our own, so that a transfer that never ends does not hold up the trainer's."""
        if self._stream is None:
            yield c_void_p()
            return
        torch.cuda.set_device(self._device)
        with torch.cuda.stream(self._stream):
            yield c_void_p(self._stream.cuda_stream)
        self._stream.synchronize()

    @staticmethod
    def _in_place(tensor: torch.Tensor) -> tuple[c_void_p, c_void_p, c_size_t, int]:
        address = c_void_p(tensor.data_ptr())
        return address, address, c_size_t(tensor.numel()), _TYPES[tensor.dtype]

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise PassingError(f"{name} failed: {self._library.ncclGetErrorString(status).decode()}")


class NcclTransport:
    """Joins the servers when it is made. Any RunError leaves it closed; make another."""

    def __init__(self, servers: Servers, device: torch.device) -> None:
        async def release(server: Server) -> int:
            # Finish an update only if a push broke off. Otherwise the call fails, and a tensor-parallel
            # server then leaves its workers' replies unread, so every later call gets a stale reply.
            if await read_stamp(server) == LOADING:
                with contextlib.suppress(RunError):
                    await server.call("/finish_weight_update", {})
            await server.call("/shutdown_weight_transfer_engine", {})
            if type(size := (await server.call("/get_world_size")).get("world_size")) is not int:
                raise PassingError(f"{server.url}/get_world_size gave no number")
            return size

        self._servers, self._device = servers, device
        sizes = servers.on_each(release)
        communicator = self._communicator = Communicator(device)
        world_size = 1 + sum(sizes)
        shared = {"nccl_unique_id_b64": communicator.unique_id, "world_size": world_size, "packed": False}
        bodies = [{"init_info": shared | {"rank_offset": 1 + sum(sizes[:i])}} for i in range(len(sizes))]
        limit = min(_JOIN_SECONDS, servers.options.timeout)
        self._meet(lambda: communicator.join(world_size), "/init_weight_transfer_engine", bodies, limit)

    def push(self, weights: Weights, stamp: str) -> None:
        """Nothing here is retried: a server that restarts has left the group."""

        async def start(server: Server) -> None:
            await begin(server)
            await server.call("/start_weight_update", {})

        async def end(server: Server) -> None:
            await server.call("/finish_weight_update", {})
            await finish(server, stamp)

        try:
            self._servers.run(lambda servers: concurrently(map(start, servers)))
            for bucket in buckets(weights, self._servers.options.bucket_mb * 2**20):
                self._send(bucket)
            self._servers.run(lambda servers: concurrently(map(end, servers)))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._communicator.abort()

    def _send(self, bucket: Bucket) -> None:
        tensors = [tensor.to(self._device).contiguous() for _, tensor in bucket]
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        info = {
            "names": [name for name, _ in bucket],
            "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors],
            "shapes": [list(tensor.shape) for tensor in tensors],
        }
        options = self._servers.options
        bodies = [{"update_info": info}] * len(options.urls)
        self._meet(lambda: self._communicator.broadcast(tensors), "/update_weights", bodies, options.timeout)

    def _meet(self, ours: Callable[[], None], path: str, bodies: list[dict[str, Any]], limit: float) -> None:
        """Run our side of a collective while the servers run theirs. Ours may hang, so it gets a thread."""
        outcome: Future[None] = Future()
        outcome.set_running_or_notify_cancel()

        def work() -> None:
            try:
                ours()
                outcome.set_result(None)
            except Exception as error:
                outcome.set_exception(error)

        async def our_side() -> Any:
            await asyncio.wrap_future(outcome)

        async def both(servers: list[Server]) -> None:
            theirs = [server.call(path, body) for server, body in zip(servers, bodies, strict=True)]
            try:
                await asyncio.wait_for(concurrently([our_side(), *theirs]), limit)
            except TimeoutError:
                raise PassingError(f"NCCL did not finish {path} in {limit:g} s") from None

        threading.Thread(target=work, daemon=True).start()
        try:
            self._servers.run(both)
        except BaseException:
            self.close()
            raise
