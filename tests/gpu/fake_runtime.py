"""Makes torch and Megatron take a FakeCuda for an H100. That is for good, so it needs its own process."""

import ctypes
import time
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from tests.gpu.fake_cuda import FakeCuda
from tests.gpu.fake_graph import FakeGraph

CARD = SimpleNamespace(name="NVIDIA H100 80GB HBM3", major=9, minor=0, total_memory=80 * 2**30)


def install_fake_gpu():
    """Give this process one simulated H100 from now on, and return its FakeCuda."""
    import megatron.core.optimizer  # noqa: F401  (it must not see a GPU as it loads)
    import torch._dynamo

    gpu = FakeCuda()
    _replace_device_queries()
    _replace_streams_and_graphs(gpu)
    _replace_memory_statistics(gpu)
    _replace_random_state()
    _replace_tensor_factories(gpu)
    torch._dynamo.config.disable = True
    torch.backends.cudnn.version = returning(91900)

    init_process_group = dist.init_process_group
    dist.init_process_group = lambda backend, **options: init_process_group("gloo", **options)

    torch._C._ensureCUDADeviceGuardSet()
    driver = ctypes.CDLL("libcuda.so.1")  # driver.cpp, which launcher.py has preloaded
    ctypes.c_byte.in_dll(driver, "fake_devices").value = 64  # as many as that guard has
    torch._C._set_only_lift_cpu_tensors(True)
    torch.autograd.set_multithreading_enabled(False)
    return gpu.__enter__()


def returning(value):
    """Return a function that takes any arguments and returns `value`."""
    return lambda *_, **__: value


def _replace_device_queries():
    """Make torch.cuda describe one CARD, which needs no starting."""
    torch.cuda.is_available = returning(True)
    torch.cuda.device_count = returning(1)
    torch.cuda.current_device = returning(0)
    torch.cuda.get_device_properties = returning(CARD)
    torch.cuda.get_device_name = returning(CARD.name)
    torch.cuda.get_device_capability = returning((CARD.major, CARD.minor))
    torch.cuda.device = returning(nullcontext())
    torch.cuda.set_device = returning(None)
    torch.cuda._lazy_init = returning(None)
    torch.cuda._lazy_call = returning(None)


def _replace_streams_and_graphs(gpu):
    """Work runs at once, so streams order nothing. Each synchronisation is counted as a wait of the host."""

    def synchronize(*_, **__):
        gpu.count_wait(gpu.read_backs)

    class Event:
        def __init__(self, **options):
            pass

        def record(self):
            self.moment = time.perf_counter()

        def elapsed_time(self, end):
            return 1000 * (end.moment - self.moment)

        def synchronize(self):
            synchronize()

    class Stream:
        cuda_stream = 0

        def wait_stream(self, stream):
            pass

        def wait_event(self, event):
            pass

        def record_event(self):
            return Event()

        def synchronize(self):
            synchronize()

    torch.cuda.Event = Event
    torch.cuda.Stream = Stream
    torch.cuda.current_stream = returning(Stream())
    torch.cuda.stream = returning(nullcontext())
    torch.cuda.synchronize = synchronize
    torch.cuda.CUDAGraph = partial(FakeGraph, gpu)
    torch.cuda.is_current_stream_capturing = returning(False)
    torch.Tensor.record_stream = returning(None)


def _replace_memory_statistics(gpu):
    """Make torch.cuda report the bytes that `gpu` has counted. It caches no freed memory."""

    def reset_peak(device=None):
        gpu.peak = gpu.allocated

    torch.cuda.memory_allocated = lambda device=None: gpu.allocated
    torch.cuda.memory_reserved = lambda device=None: gpu.allocated
    torch.cuda.max_memory_allocated = lambda device=None: gpu.peak
    torch.cuda.reset_peak_memory_stats = reset_peak
    torch.cuda.mem_get_info = lambda device=None: (CARD.total_memory - gpu.allocated, CARD.total_memory)
    torch.cuda.empty_cache = returning(None)


def _replace_random_state():
    """The device has no generator of its own: seeding it does nothing, and its state never changes."""
    from megatron.core.tensor_parallel import random

    state = torch.zeros(16, dtype=torch.uint8)
    torch.cuda.get_rng_state = returning(state)
    torch.cuda.manual_seed = returning(None)
    torch.cuda.manual_seed_all = returning(None)
    random._get_cuda_rng_state = returning(state)
    random._set_cuda_rng_state = returning(None)


def _replace_tensor_factories(gpu):
    """Wrap torch.tensor and torch.empty, for the two things that they do where no operation is caught."""
    torch.utils._device._device_constructors()  # `with torch.device` must go on knowing the real ones
    real_tensor = torch.tensor
    real_empty = torch.empty

    def tensor(data, *more, **options):
        # The real one reads the numbers of the tensors in a list directly.
        numbers = tree_map_only(torch.Tensor, torch.Tensor.tolist, data)
        return real_tensor(numbers, *more, **options)

    def empty(*size, pin_memory=False, **options):
        # Other threads pin memory too, and no operation of theirs is caught.
        result = real_empty(*size, **options)
        if pin_memory:
            gpu.pinned.add(result.untyped_storage())
        return result

    torch.tensor = tensor
    torch.empty = empty
