"""Runs the CUDA branches with no GPU: tensors say that they are on cuda:0, and their memory is the host's.

Every operation is caught and run on the CPU. One that mixes devices is refused, as a GPU would refuse it.
The host's waits for the device are counted, and so is the device's memory. fake_runtime.py switches it on.
"""

import sys
import weakref
from collections import Counter
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

from tests.gpu.cuda_only import CUDA_ONLY
from tests.gpu.fake_graph import tensors_in

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}  # they upload their indices
# The host must have a number, or the result's size, before it can go on.
READS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2, aten.bincount}
PACKAGE = str(Path(__file__).parents[2] / "megatron_opdv")


class FakeCuda(TorchDispatchMode):
    """The simulated GPU, and the record of what was done on it.

    Attributes:
        read_backs: The host's waits for a result, by the "module.function" of ours that caused them.
        uploads: The host's waits for a copy to the device, counted in the same way.
        calls: The launches, by name.
        uploaded_bytes: The bytes copied to the device, from "pinned" and from "pageable" memory.
        allocated: The bytes on the device now.
        peak: The most bytes that were on it at once.
        planned: The operations and shapes for which cuDNN would make a plan.
        pinned: The host's storages that are pinned.
        capturing: The FakeGraph that is being captured, or None.
        trace: If it is a list, each launch adds its name, arguments and results, as tensors on the host.
    """

    def __init__(self):
        super().__init__()
        self.read_backs = Counter()
        self.uploads = Counter()
        self.calls = Counter()
        self.uploaded_bytes = Counter()
        self.allocated = 0
        self.peak = 0
        self.planned = set()
        self.pinned = weakref.WeakSet()
        self.capturing = None
        self.trace = None

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        """Run an operation: as it is if it touches only the host or makes a view, and else as a launch."""
        kwargs = dict(kwargs or {})
        reads_device = any(tensor.is_cuda for tensor in tensors_in((args, kwargs)))
        target = kwargs.get("device")
        lands_on_device = reads_device if target is None else torch.device(target).type == "cuda"
        if not reads_device and not lands_on_device:
            if kwargs.get("pin_memory"):
                kwargs["pin_memory"] = False
            return op(*args, **kwargs)
        if op.is_view or torch.Tag.inplace_view in op.tags or op.overloadpacket is aten._unsafe_view:
            return op(*args, **kwargs)

        if op.overloadpacket is aten._efficientzerotensor:
            op = aten.zeros.default
        self._account_for(op, args, kwargs, lands_on_device)
        if target is not None:
            kwargs["device"] = torch.device("cpu")
        return self.launch(str(op.overloadpacket), CUDA_ONLY.get(op, op), args, kwargs, lands_on_device)

    def launch(self, name, kernel, args, kwargs, lands_on_device=True):
        """Run `kernel` on the host's views of its arguments, and count that as one launch called `name`."""
        self.calls[name] += 1
        with _disable_current_modes():
            return self._launch(name, kernel, args, kwargs, lands_on_device)

    def count_wait(self, waits):
        """Add a wait of the host to the counter `waits`, under the function of ours that caused it."""
        if self.capturing:
            raise RuntimeError("operation not permitted when stream is capturing")
        frame = sys._getframe()
        while frame and not frame.f_code.co_filename.startswith(PACKAGE):
            frame = frame.f_back
        if frame is None:
            waits["test"] += 1
        else:
            module = Path(frame.f_code.co_filename).stem
            waits[f"{module}.{frame.f_code.co_name}"] += 1

    def on_host(self, tensor):
        """Return a CPU tensor that shares the memory of a tensor on the device."""
        host_storage = tensor.untyped_storage().host_storage
        view = torch.empty(0, dtype=tensor.dtype)
        return view.set_(host_storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    def on_device(self, tensor):
        """Return a tensor on the device that shares the memory of a CPU tensor, and count it as allocated."""
        host_storage = tensor.untyped_storage()
        size = host_storage.nbytes()
        storage = torch._C._construct_storage_from_data_pointer(host_storage.data_ptr(), CUDA, size)
        storage.host_storage = host_storage
        self._add_allocated(size)
        weakref.finalize(storage, self._add_allocated, -size)
        metadata = {
            "size": tensor.shape,
            "stride": tensor.stride(),
            "storage_offset": tensor.storage_offset(),
            "dtype": tensor.dtype,
        }
        return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(metadata, storage)

    def _launch(self, name, kernel, args, kwargs, lands_on_device):
        host_views = {}  # by the id of the caller's tensor
        originals = {}  # the caller's tensors, by the id of their host view
        for tensor in tensors_in((args, kwargs)):
            if id(tensor) not in host_views:
                view = self.on_host(tensor) if tensor.is_cuda else tensor
                host_views[id(tensor)] = view
                originals[id(view)] = tensor
        args, kwargs = tree_map_only(torch.Tensor, lambda tensor: host_views[id(tensor)], (args, kwargs))

        result = self.capturing.record(kernel, args, kwargs) if self.capturing else kernel(*args, **kwargs)
        if self.trace is not None:
            self.trace.append((name, (args, kwargs), result))

        def for_caller(tensor):
            if id(tensor) in originals:  # an operation in place returns its argument
                return originals[id(tensor)]
            return self.on_device(tensor) if lands_on_device else tensor

        return tree_map_only(torch.Tensor, for_caller, result)

    def _account_for(self, op, args, kwargs, lands_on_device):
        """Count the waits and the cuDNN plans that `op` would cause, and refuse it if it mixes devices."""
        kind = op.overloadpacket
        tensors = tensors_in((args, kwargs))
        reads_host = any(tensor.is_cpu and tensor.dim() for tensor in tensors)  # a scalar may be anywhere
        if kind is aten.copy_:
            non_blocking = kwargs.get("non_blocking", args[2:] == (True,))
            is_only_queued = non_blocking and args[1].is_cuda and args[0].untyped_storage() in self.pinned
            if not is_only_queued:
                self._account_for_copy(args[1], args[0].is_cuda, non_blocking)
        elif kind is aten._to_copy:
            self._account_for_copy(args[0], lands_on_device, kwargs.get("non_blocking", False))
        elif kind in INDEXING and args[0].is_cuda:
            if any(index is not None and index.dtype == torch.bool for index in args[1]):
                self.count_wait(self.read_backs)
            elif reads_host:
                self.count_wait(self.uploads)
        elif reads_host and any(tensor.is_cuda for tensor in tensors):
            found = [(tensor.device.type, *tensor.shape) for tensor in tensors]
            raise RuntimeError(f"{op} mixes devices: {found}")
        elif kind in READS or (op is aten.repeat_interleave.Tensor and not kwargs.get("output_size")):
            self.count_wait(self.read_backs)
        elif kind is aten.convolution or "cudnn" in str(kind):
            shapes = [tuple(tensor.shape) for tensor in tensors[:3]]
            self.planned.add((str(kind), *shapes))

    def _account_for_copy(self, source, to_device, non_blocking):
        """Count a copy between the host and the device, and the wait for it if there is one."""
        if source.is_cuda and not to_device:
            self.count_wait(self.read_backs)
        elif to_device and source.is_cpu and source.dim():
            is_pinned = source.untyped_storage() in self.pinned
            self.uploaded_bytes["pinned" if is_pinned else "pageable"] += source.nbytes
            if not non_blocking or self.capturing:
                self.count_wait(self.uploads)

    def _add_allocated(self, size):
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
