"""The weight push over NCCL: we are rank 0 of a group with every worker of every server.

vLLM cannot be imported beside the trainer's torch, so we follow its protocol for outside peers: we send a
unique id over HTTP, then all-reduce one float. After that each tensor is one broadcast.

To push is to send the student's new weights to running servers. A "stamp" is the unique string that a push
leaves in their weight version, which is LOADING during a push and after one that broke off.
"""

import asyncio
import base64
import contextlib
import ctypes
import os
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from ctypes import byref, c_size_t, c_void_p
from functools import partial
from typing import Any

import torch

from megatron_opdv.errors import RunError
from megatron_opdv.rollout.protocol import Weights
from megatron_opdv.rollout.vllm.push import LOADING, Bucket, begin_push, buckets, finish_push, read_stamp
from megatron_opdv.rollout.vllm.server import Server, TransientError
from megatron_opdv.rollout.vllm.servers import Servers, concurrently

_NCCL_DTYPES = {torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}  # ncclDataType_t
_NCCL_SUM = 0  # ncclRedOp_t
_TRAINER_RANK = 0
_JOIN_TIMEOUT = 120.0  # seconds
_ABORT_TIMEOUT = 10.0  # seconds


class _UniqueId(ctypes.Structure):
    """NCCL's ncclUniqueId."""

    _fields_ = (("internal", ctypes.c_ubyte * 128),)


class Communicator:
    """The few NCCL calls that we need. Torch's own wrapper of them has no way to abort a transfer.

    Attributes:
        unique_id: What the other ranks need to join this communicator, in base64.
    """

    def __init__(self, device: torch.device) -> None:
        # All ranks need one NCCL version; vLLM reads the same variable.
        library_path = os.environ.get("VLLM_NCCL_SO_PATH") or "libnccl.so.2"
        try:
            self._library = ctypes.CDLL(library_path)
        except OSError as error:
            raise RunError(f"cannot load NCCL: {error}") from None
        self._library.ncclGetErrorString.restype = ctypes.c_char_p
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._handle = c_void_p()
        self._id = _UniqueId()
        self._call("ncclGetUniqueId", byref(self._id))
        self.unique_id = base64.b64encode(bytes(self._id)).decode()

    def join(self, world_size: int) -> None:
        """Form the group as rank 0, and match the first all-reduce of vLLM. It blocks until all join."""
        with self._on_stream() as stream:
            self._call("ncclCommInitRank", byref(self._handle), world_size, self._id, _TRAINER_RANK)
            number = torch.zeros(1, dtype=torch.float32, device=self._device)
            self._call("ncclAllReduce", *_in_place_arguments(number), _NCCL_SUM, self._handle, stream)

    def broadcast(self, tensors: list[torch.Tensor]) -> None:
        """Send each of these contiguous tensors to all other ranks, and wait until they have gone."""
        with self._on_stream() as stream:
            for tensor in tensors:
                self._call("ncclBroadcast", *_in_place_arguments(tensor), _TRAINER_RANK, self._handle, stream)

    def abort(self) -> None:
        """End the communicator and any transfer under way. If that hangs too, it is left to a thread."""
        handle = self._handle
        self._handle = c_void_p()
        if handle:
            thread = threading.Thread(target=self._library.ncclCommAbort, args=[handle], daemon=True)
            thread.start()
            thread.join(_ABORT_TIMEOUT)

    @contextlib.contextmanager
    def _on_stream(self) -> Iterator[c_void_p]:
        """Yield our own CUDA stream, and wait for it after the block.

        So a transfer that never ends does not hold up the trainer's stream.
        """
        if self._stream is None:
            yield c_void_p()
            return
        torch.cuda.set_device(self._device)
        with torch.cuda.stream(self._stream):
            yield c_void_p(self._stream.cuda_stream)
        self._stream.synchronize()

    def _call(self, name: str, *arguments: Any) -> None:
        """Call a function of the NCCL library, and raise TransientError if it fails."""
        status = getattr(self._library, name)(*arguments)
        if status:
            reason = self._library.ncclGetErrorString(status).decode()
            raise TransientError(f"{name} failed: {reason}")


def _in_place_arguments(tensor: torch.Tensor) -> tuple[c_void_p, c_void_p, c_size_t, int]:
    """Return the send buffer, receive buffer, count and type of an in-place NCCL collective on `tensor`."""
    address = c_void_p(tensor.data_ptr())
    return address, address, c_size_t(tensor.numel()), _NCCL_DTYPES[tensor.dtype]


class NcclTransport:
    """Broadcasts weights from `device` to all the servers' workers.

    The constructor forms the group. Any RunError leaves the transport closed; make another.
    """

    def __init__(self, servers: Servers, device: torch.device) -> None:
        self._servers = servers
        self._device = device
        worker_counts = servers.on_each(_leave_earlier_group)
        self._communicator = Communicator(device)

        world_size = 1 + sum(worker_counts)  # the trainer, and every server's workers
        bodies = []
        rank_offset = 1  # the rank of a server's first worker
        for worker_count in worker_counts:
            init_info = {
                "nccl_unique_id_b64": self._communicator.unique_id,
                "world_size": world_size,
                "packed": False,
                "rank_offset": rank_offset,
            }
            bodies.append({"init_info": init_info})
            rank_offset += worker_count
        join = partial(self._communicator.join, world_size)
        timeout = min(_JOIN_TIMEOUT, servers.options.timeout)
        self._run_collective(join, "/init_weight_transfer_engine", bodies, timeout)

    def push(self, weights: Weights, stamp: str) -> None:
        """Give every server the weights, a bucket at a time, and `stamp` as their version.

        Nothing here is retried: a server that restarts has left the group.
        """
        bucket_bytes = self._servers.options.bucket_mb * 2**20
        try:
            self._once_on_each(_start_update)
            for bucket in buckets(weights, bucket_bytes):
                self._send(bucket)
            self._once_on_each(partial(_finish_update, stamp=stamp))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Leave the group."""
        self._communicator.abort()

    def _once_on_each(self, job: Callable[[Server], Coroutine[Any, Any, None]]) -> None:
        """Do the job on every server at once, without retries."""
        self._servers.run(lambda servers: concurrently(map(job, servers)))

    def _send(self, bucket: Bucket) -> None:
        """Tell the servers the names, types and shapes of a bucket's tensors, and broadcast those."""
        tensors = [tensor.to(self._device).contiguous() for _, tensor in bucket]
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        update_info = {
            "names": [name for name, _ in bucket],
            "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors],
            "shapes": [list(tensor.shape) for tensor in tensors],
        }
        options = self._servers.options
        bodies = [{"update_info": update_info}] * len(options.urls)
        broadcast = partial(self._communicator.broadcast, tensors)
        self._run_collective(broadcast, "/update_weights", bodies, options.timeout)

    def _run_collective(
        self, our_side: Callable[[], None], path: str, bodies: list[dict[str, Any]], timeout: float
    ) -> None:
        """Run our side of a collective while the servers run theirs. Any failure closes the transport.

        Args:
            our_side: The blocking NCCL call. It may hang, so it gets a thread.
            path: The endpoint that makes a server run its side.
            bodies: What is posted there, for each server.
            timeout: The seconds that all sides may take.
        """
        our_result = _in_thread(our_side)

        async def wait_for_our_side() -> Any:
            await asyncio.wrap_future(our_result)

        async def run_all_sides(servers: list[Server]) -> None:
            their_sides = [server.call(path, body) for server, body in zip(servers, bodies, strict=True)]
            try:
                await asyncio.wait_for(concurrently([wait_for_our_side(), *their_sides]), timeout)
            except TimeoutError:
                raise TransientError(f"NCCL did not finish {path} in {timeout:g} s") from None

        try:
            self._servers.run(run_all_sides)
        except BaseException:
            self.close()
            raise


def _in_thread(work: Callable[[], None]) -> Future[None]:
    """Start `work` in a daemon thread. The future is marked as running, so a timeout cannot cancel it."""
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            work()
            future.set_result(None)
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


async def _leave_earlier_group(server: Server) -> int:
    """Shut down the transfer engine that an earlier update left on a server. Return its number of workers."""
    # Finish an update only if a push broke off. Otherwise the call fails, and a tensor-parallel
    # server then leaves its workers' replies unread, so every later call gets a stale reply.
    if await read_stamp(server) == LOADING:
        with contextlib.suppress(RunError):
            await server.call("/finish_weight_update", {})
    await server.call("/shutdown_weight_transfer_engine", {})
    reply = await server.call("/get_world_size")
    worker_count = reply.get("world_size")
    if type(worker_count) is not int:
        raise TransientError(f"{server.url}/get_world_size gave no number")
    return worker_count


async def _start_update(server: Server) -> None:
    """Pause the server, and have it get ready to receive weights over NCCL."""
    await begin_push(server)
    await server.call("/start_weight_update", {})


async def _finish_update(server: Server, stamp: str) -> None:
    """Have the server finish loading the weights, and resume it with `stamp` as their version."""
    await server.call("/finish_weight_update", {})
    await finish_push(server, stamp)
