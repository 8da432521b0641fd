"""The ranks of a run: how they join, exchange small Python values, and raise an error together."""

import atexit
import copy
import errno
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel

from megatron_opdv.config.layout import Layout
from megatron_opdv.distributed.device import prepare
from megatron_opdv.distributed.dims import ParallelDims
from megatron_opdv.errors import OpdvError, RunError, UserError


def join_processes(timeout: timedelta) -> torch.device:
    """Join the processes that torchrun started, or be the only one. Return this process's device.

    If they have joined already, it only selects the device. Raises UserError if the node has more processes
    than GPUs.
    """
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    gpus = torch.cuda.device_count()
    if torch.cuda.is_available() and local_ranks > gpus:
        raise UserError(f"{local_ranks} processes share {gpus} GPU(s). Lower --nproc-per-node.")
    device = prepare()
    if device.type == "cuda":
        torch.cuda.set_device(device)  # each thread has its own, and another may have called `prepare`
    if dist.is_initialized():
        return device

    backend = "nccl" if device.type == "cuda" else "gloo"
    if "RANK" in os.environ and "MASTER_ADDR" in os.environ:
        dist.init_process_group(backend, timeout=timeout)
    else:
        dist.init_process_group(backend, timeout=timeout, store=dist.HashStore(), rank=0, world_size=1)
    if dist.get_world_size() == 1:  # among several, a rank that fails must not wait for the others
        atexit.register(leave_processes)
    return device


def leave_processes() -> None:
    """End the process group, if there is one. Several ranks must all call it."""
    if dist.is_initialized():
        dist.destroy_process_group()


class World:
    """All ranks of a run. Every rank must make every call, in the same order.

    Attributes:
        device: This rank's GPU, or the CPU.
        rank: This rank's global index.
        size: The number of ranks.
        dims: This rank's process group in each kind of parallelism.
    """

    def __init__(self, layout: Layout, timeout: timedelta) -> None:
        self.device = join_processes(timeout)
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self._timeout = timeout
        # Small Python objects use a CPU group, so that they never wait behind the GPUs' collectives.
        self._cpu_group: Any = dist.new_group(backend="gloo", timeout=timeout)
        self.dims = ParallelDims.create(layout, timeout)
        if self.device.type == "cuda":
            # Megatron requires a seeded generator, although no layer of ours uses it.
            tensor_parallel.model_parallel_cuda_manual_seed(1)
        self._replica_group = self._new_replica_group() if layout.replica_size > 1 else None

    def for_another_thread(self) -> "World":
        """Return a copy with its own CPU process group, so that another thread can run collectives too."""
        other = copy.copy(self)
        other._cpu_group = dist.new_group(backend="gloo", timeout=self._timeout)
        return other

    def all_gather[T](self, value: T) -> list[T]:
        """Return every rank's value, by rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._cpu_group)
        return values

    def all_gather_nonempty[T](self, value: T | None) -> list[T]:
        """Return the ranks' values that are truthy. If none is, this costs only one small all-reduce."""
        (nonempty,) = self.all_reduce([bool(value)])
        if not nonempty:
            return []
        return [gathered for gathered in self.all_gather(value) if gathered]

    def all_reduce(self, numbers: list[float]) -> list[float]:
        """Return each number's sum over all ranks, in float64."""
        sums = torch.tensor(numbers, dtype=torch.float64)
        if self.size > 1:
            dist.all_reduce(sums, group=self._cpu_group)
        return sums.tolist()

    def gather[T](self, value: T) -> list[T]:
        """Return every rank's value on rank 0. Each other rank gets a list of its own value alone."""
        if self.size == 1:
            return [value]
        values = [value] * self.size if self.rank == 0 else None
        dist.gather_object(value, values, group=self._cpu_group, group_dst=0)
        return values or [value]

    def broadcast_in_replica[T](self, value: T) -> T:
        """Return the `value` of the first rank of this data-parallel replica."""
        values = [value]
        if self._replica_group:
            dist.broadcast_object_list(values, group=self._replica_group, group_src=0)
        return values[0]

    def from_first_rank[T](self, work: Callable[[], T]) -> T:
        """Call `work` on rank 0 alone. Return its result on every rank, or fail together."""
        with self.failing_together():
            result = work() if self.rank == 0 else None
        return cast(T, self.all_gather(result)[0])

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the block raises an OpdvError or an OSError on any rank, raise it on all.

        The raised error is that of the lowest rank, with `on_all_ranks` True. An OSError becomes a RunError.
        """
        failure: OpdvError | None = None
        try:
            yield
        except OpdvError as error:
            failure = error
        except OSError as error:
            failure = _as_run_error(error)
        failures = self.all_gather_nonempty(failure)
        if failures:
            raise failures[0].for_all_ranks() from failure

    def _new_replica_group(self) -> Any:
        """Make a CPU group for each replica, and return this rank's."""
        members: list[list[int]] = [[] for _ in range(self.dims.data.size())]
        for rank, replica in enumerate(self.all_gather(self.dims.data.rank())):
            members[replica].append(rank)
        group, _ = dist.new_subgroups_by_enumeration(members, self._timeout, backend="gloo")
        return group


def failing_together(world: World | None) -> AbstractContextManager[None]:
    """Return `world.failing_together()`, or a context that does nothing where a dry run has no world."""
    return world.failing_together() if world else nullcontext()


def _as_run_error(error: OSError) -> RunError:
    """Say what the operating system refused, and what to do about it."""
    where = f" at {error.filename}" if error.filename else ""
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return RunError(
            f"the disk is full{where} ({error.strerror}). The last whole checkpoint is kept: make room, "
            "or lower --keep-checkpoints, and run the same command again."
        )
    return RunError(f"{error.strerror or error}{where}. Fix that, and run the same command again.")
