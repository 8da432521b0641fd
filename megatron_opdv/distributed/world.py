"""The processes of a run: how they exchange small values, and how they agree on an error."""

import atexit
import copy
import errno
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel

from megatron_opdv.config.layout import Layout
from megatron_opdv.distributed.device import prepare
from megatron_opdv.distributed.dims import ParallelDims
from megatron_opdv.errors import OpdvError, RunError, UserError


def join_processes(timeout: timedelta) -> torch.device:
    """Join the processes that torchrun started, or be the only one."""
    local, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", "1")), torch.cuda.device_count()
    if torch.cuda.is_available() and local > gpus:
        raise UserError(f"{local} processes share {gpus} GPU(s). Lower --nproc-per-node.")
    device = prepare()
    if not dist.is_initialized():
        alone: dict[str, Any] = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        launched = "RANK" in os.environ and "MASTER_ADDR" in os.environ
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=timeout, **({} if launched else alone))
        if dist.get_world_size() == 1:  # among several, a rank that fails must not wait for the others
            atexit.register(leave_processes)
    return device


def leave_processes() -> None:
    """End the process group, if there is one. Several ranks must all call it."""
    if dist.is_initialized():
        dist.destroy_process_group()


class World:
    def __init__(self, layout: Layout, timeout: timedelta) -> None:
        self.device = join_processes(timeout)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        # Small Python objects use a CPU group, so that they never wait behind the GPUs' collectives.
        self._control: Any = dist.new_group(backend="gloo", timeout=timeout)
        self._timeout = timeout
        self.dims = ParallelDims.create(layout, timeout)
        if self.device.type == "cuda":
            # Megatron requires a seeded generator, although no layer of ours uses it.
            tensor_parallel.model_parallel_cuda_manual_seed(1)
        replica_of = self.all_gather(self.dims.data.rank())
        members = [[r for r, each in enumerate(replica_of) if each == one] for one in sorted(set(replica_of))]
        self._own_replica: Any = None
        if layout.replica_size > 1:
            self._own_replica, _ = dist.new_subgroups_by_enumeration(members, timeout, backend="gloo")

    def for_another_thread(self) -> "World":
        """The same ranks, with exchanges that cannot pair up with this one's. Every rank calls it."""
        other = copy.copy(self)
        other._control = dist.new_group(backend="gloo", timeout=self._timeout)
        return other

    def all_gather[T](self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._control)
        return values

    def all_gather_nonempty[T](self, value: T | None) -> list[T]:
        """Every rank's value that is not empty. If all are empty, this costs one small all-reduce."""
        return [each for each in self.all_gather(value) if each] if self.all_reduce([bool(value)])[0] else []

    def all_reduce(self, numbers: list[float]) -> list[float]:
        """The sums over all ranks, on every rank."""
        sums = torch.tensor(numbers, dtype=torch.float64)
        if self.size > 1:
            dist.all_reduce(sums, group=self._control)
        return sums.tolist()

    def gather[T](self, value: T) -> list[T]:
        """Every rank's value on the first rank; the others get their own alone."""
        values = [value] * (1 if self.rank else self.size)
        if self.size > 1:
            dist.gather_object(value, None if self.rank else values, group=self._control, group_dst=0)
        return values

    def broadcast_in_replica[T](self, value: T) -> T:
        """The value of the rank that leads this replica."""
        values = [value]
        if self._own_replica:
            dist.broadcast_object_list(values, group=self._own_replica, group_src=0)
        return values[0]

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the block raises a UserError or an OSError on any rank, raise it on all, marked as `agreed`."""
        failure: OpdvError | None = None
        try:
            yield
        except OpdvError as error:
            failure = error
        except OSError as error:
            failure = explain(error)
        if failures := self.all_gather_nonempty(failure):
            raise failures[0].for_all_ranks() from failure


def explain(error: OSError) -> RunError:
    where = f" at {error.filename}" if error.filename else ""
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return RunError(
            f"the disk is full{where} ({error.strerror}). The last whole checkpoint is kept: make room, "
            "or lower --keep-checkpoints, and run the same command again."
        )
    return RunError(f"{error.strerror or error}{where}. Cure that, and run the same command again.")


def failing_together(world: World | None) -> AbstractContextManager[None]:
    """`World.failing_together`, for code that also runs with no world, as a dry run does."""
    return world.failing_together() if world else nullcontext()
