"""Runs the CUDA branches with no GPU: tensors say that they are on cuda:0, and their memory is the host's.

Every operation is caught and run on the CPU. One that mixes devices is refused, as a GPU would refuse it.
The host's waits for the device are counted, and so is the device's memory. It takes a process of its own.
"""

import ctypes
import sys
import time
import weakref
from collections import Counter
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.gpu.cuda_only import CUDA_ONLY
from tests.gpu.fake_graph import FakeGraph

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)
COPIES = {aten.copy_, aten._to_copy}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}  # they upload their indices
# The host must have a number, or the result's size, before it can go on.
READS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2, aten.bincount}
PACKAGE = str(Path(__file__).parents[2] / "megatron_opdv")


class FakeCuda(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.read_backs, self.uploads, self.calls = Counter(), Counter(), Counter()
        self.allocated = self.peak = 0
        self.planned = set()  # the shapes for which cuDNN would make a plan
        self.pinned = weakref.WeakSet()  # storages
        self.uploaded_bytes = Counter()  # by "pinned" and "pageable"
        self.capturing = None  # a FakeGraph
        self.trace = None  # if it is a list, each launch adds its name, arguments and results on the host

    def note(self, waits):
        """Count a wait against the function of ours that caused it."""
        if self.capturing:
            raise RuntimeError("operation not permitted when stream is capturing")
        frame = sys._getframe()
        while frame and not frame.f_code.co_filename.startswith(PACKAGE):
            frame = frame.f_back
        waits[f"{Path(frame.f_code.co_filename).stem}.{frame.f_code.co_name}" if frame else "test"] += 1

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        on_device = [each for each in tensors if each.is_cuda]
        target = kwargs.get("device")
        lands_on_device = torch.device(target).type == "cuda" if target is not None else bool(on_device)
        if not (on_device or lands_on_device):
            return op(*args, **kwargs | ({"pin_memory": False} if kwargs.get("pin_memory") else {}))
        kind = op.overloadpacket
        if op.is_view or torch.Tag.inplace_view in op.tags or kind is aten._unsafe_view:
            return op(*args, **kwargs)
        if kind is aten._efficientzerotensor:
            op, kind = aten.zeros.default, aten.zeros
        self._judge(op, args, kwargs, tensors, lands_on_device)
        if target is not None:
            kwargs["device"] = torch.device("cpu")
        return self.launch(str(kind), CUDA_ONLY.get(op, op), args, kwargs, lands_on_device)

    def launch(self, name, kernel, args, kwargs, lands_on_device=True):
        """Run `kernel` on the host's twins of its arguments, as one launch."""
        self.calls[name] += 1
        with _disable_current_modes():
            return self._launch(name, kernel, args, kwargs, lands_on_device)

    def _launch(self, name, kernel, args, kwargs, lands_on_device):
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        twins = {id(each): self.on_host(each) for each in tensors if each.is_cuda}
        args, kwargs = tree_map_only(torch.Tensor, lambda each: twins.get(id(each), each), (args, kwargs))
        result = self.capturing.record(kernel, args, kwargs) if self.capturing else kernel(*args, **kwargs)
        if self.trace is not None:
            self.trace.append((name, (args, kwargs), result))
        inputs = {id(twins.get(id(each), each)): each for each in tensors}

        def back(tensor):
            if id(tensor) in inputs:
                return inputs[id(tensor)]
            return self.on_device(tensor) if lands_on_device else tensor

        return tree_map_only(torch.Tensor, back, result)

    def _judge(self, op, args, kwargs, tensors, lands_on_device):
        kind, hosted = op.overloadpacket, [each for each in tensors if each.is_cpu and each.dim()]
        if kind in COPIES:
            source, to_device = (
                (args[1], args[0].is_cuda) if kind is aten.copy_ else (args[0], lands_on_device)
            )
            waits = not kwargs.get("non_blocking", kind is aten.copy_ and args[2:] == (True,))
            if source.is_cuda and not to_device:
                self.note(self.read_backs)
            elif to_device and source.is_cpu and source.dim():
                is_pinned = source.untyped_storage() in self.pinned
                self.uploaded_bytes["pinned" if is_pinned else "pageable"] += source.nbytes
                if waits or self.capturing:
                    self.note(self.uploads)
        elif kind in INDEXING and args[0].is_cuda:
            if any(index is not None and index.dtype == torch.bool for index in args[1]):
                self.note(self.read_backs)
            elif hosted:
                self.note(self.uploads)
        elif hosted and any(each.is_cuda for each in tensors):
            raise RuntimeError(f"{op} mixes devices: {[(each.device.type, *each.shape) for each in tensors]}")
        elif kind in READS or (op is aten.repeat_interleave.Tensor and not kwargs.get("output_size")):
            self.note(self.read_backs)
        elif kind is aten.convolution or "cudnn" in str(kind):
            self.planned.add((str(kind), *(tuple(each.shape) for each in tensors[:3])))

    def on_host(self, tensor):
        real = tensor.untyped_storage().real
        return torch.empty(0, dtype=tensor.dtype).set_(
            real, tensor.storage_offset(), tensor.shape, tensor.stride()
        )

    def on_device(self, tensor):
        real = tensor.untyped_storage()
        storage = torch._C._construct_storage_from_data_pointer(real.data_ptr(), CUDA, real.nbytes())
        storage.real = real
        self._grow(real.nbytes())
        weakref.finalize(storage, self._grow, -real.nbytes())
        shape = {"size": tensor.shape, "stride": tensor.stride(), "storage_offset": tensor.storage_offset()}
        return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(
            shape | {"dtype": tensor.dtype}, storage
        )

    def _grow(self, size):
        self.allocated += size
        self.peak = max(self.peak, self.allocated)


def pretend(gigabytes=80):
    """From now on this process has one H100."""
    import megatron.core.optimizer  # noqa: F401  (it must not see a GPU as it loads)
    import torch._dynamo

    mode = FakeCuda()

    class Event:
        def __init__(self, **options):
            pass

        def record(self):
            self.moment = time.perf_counter()

        def elapsed_time(self, end):
            return 1000 * (end.moment - self.moment)

        def synchronize(self):
            mode.note(mode.read_backs)

    def reset_peak(device=None):
        mode.peak = mode.allocated

    size = int(gigabytes * 2**30)
    card = SimpleNamespace(name="NVIDIA H100 80GB HBM3", major=9, minor=0, total_memory=size)
    waiting = {
        "wait_stream": lambda *_: None,
        "wait_event": lambda *_: None,
        "record_event": Event,
        "synchronize": Event().synchronize,
    }
    stream = SimpleNamespace(cuda_stream=0, **waiting)
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "current_stream": stream,
        "is_current_stream_capturing": False,
        "get_device_properties": card,
        "get_device_name": card.name,
        "get_device_capability": (9, 0),
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "device": nullcontext(),
        "stream": nullcontext(),
        **dict.fromkeys(["_lazy_init", "_lazy_call", "set_device", "manual_seed", "manual_seed_all"]),
        "empty_cache": None,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    vars(torch.cuda).update(
        Event=Event,
        CUDAGraph=partial(FakeGraph, mode),
        Stream=type("Stream", (), {name: staticmethod(each) for name, each in waiting.items()}),
        synchronize=lambda device=None: mode.note(mode.read_backs),
        memory_allocated=lambda device=None: mode.allocated,
        memory_reserved=lambda device=None: mode.allocated,
        max_memory_allocated=lambda device=None: mode.peak,
        reset_peak_memory_stats=reset_peak,
        mem_get_info=lambda device=None: (size - mode.allocated, size),
    )
    from megatron.core.tensor_parallel import random

    random._get_cuda_rng_state = lambda *_, **__: answers["get_rng_state"]
    random._set_cuda_rng_state = lambda *_, **__: None
    torch.Tensor.record_stream = lambda *_: None
    torch._dynamo.config.disable = True
    torch.backends.cudnn.version = lambda: 91900
    torch.utils._device._device_constructors()  # `with torch.device` must go on knowing the real one
    make = torch.tensor  # it reads the numbers of tensors in a list where no operation can be caught
    torch.tensor = lambda data, *more, **options: make(
        tree_map_only(torch.Tensor, torch.Tensor.tolist, data), *more, **options
    )
    empty = torch.empty  # other threads pin too, and no operation of theirs is caught

    def empty_and_maybe_pinned(*size, pin_memory=False, **options):
        tensor = empty(*size, **options)
        if pin_memory:
            mode.pinned.add(tensor.untyped_storage())
        return tensor

    torch.empty = empty_and_maybe_pinned
    join = dist.init_process_group
    dist.init_process_group = lambda backend, **options: join("gloo", **options)
    torch._C._ensureCUDADeviceGuardSet()
    ctypes.c_byte.in_dll(ctypes.CDLL("libcuda.so.1"), "fake_devices").value = 64  # as many as that guard has
    torch._C._set_only_lift_cpu_tensors(True)
    torch.autograd.set_multithreading_enabled(False)
    return mode.__enter__()
