"""Time and memory of one call, on a CPU or a GPU."""

import os
import time
from collections.abc import Callable
from itertools import accumulate

import torch


def seconds(call: Callable[[], object], device: torch.device) -> float:
    """Return the wall-clock time of `call()`, including the work that it queues on `device`."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    call()
    synchronize(device)
    return time.perf_counter() - start


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    """Return the most memory on `device` that the tensors of `call()` take at once, its results included."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before

    # A CPU has no counter of peak memory, so add up the profiler's allocations and frees in time order.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler reports each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    changes = [event.nbytes() for event in events]  # negative where memory is freed
    return max(accumulate(changes, initial=0))
