"""Chooses the device. Without CUDA, this is all that Megatron-Core needs to run on the CPU."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from megatron_opdv.gpu import has_gpu

_ONEDNN_MIN_MULTIPLICATIONS = 1 << 25
_NORM_CHUNK = 1 << 18  # elements


@cache
def prepare() -> torch.device:
    """Return this process's device, with Megatron-Core ready to use it."""
    return _prepare_gpu() if has_gpu() else _prepare_cpu()


@contextmanager
def cuda_type_names(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Make CPU parameters report CUDA type names, as Megatron's optimizers group parameters by those."""
    on_cpu = [parameter for parameter in parameters if not parameter.is_cuda]
    for parameter in on_cpu:
        cuda_name = parameter.type().replace("torch.", "torch.cuda.")
        vars(parameter)["type"] = partial(str, cuda_name)  # so `parameter.type()` returns it
    try:
        yield
    finally:
        for parameter in on_cpu:
            del vars(parameter)["type"]


def _prepare_gpu() -> torch.device:
    """Select this rank's GPU and return it. Without Apex, give Megatron a faster gradient norm."""
    from megatron.core.optimizer import clip_grads

    if clip_grads.l2_norm_impl.__name__ == "local_multi_tensor_l2_norm":
        clip_grads.l2_norm_impl = _l2_norm_on_gpu  # Megatron's waits for the GPU once per parameter
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    torch.cuda.set_device(device)
    return device


def _prepare_cpu() -> torch.device:
    """Patch Megatron's modules so that they run without CUDA, and return the CPU device.

    They are imported first, because only modules that are already loaded get the patched `torch`.
    """
    import megatron.core.distributed
    import megatron.core.pipeline_parallel.schedules  # noqa: F401
    from megatron.core.optimizer import clip_grads
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import token_dispatcher

    # Only Megatron's modules see this torch, so no other operation pays for it.
    stand_in = _torch_for_cpu()
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.core") and vars(module).get("torch") is torch:
            vars(module)["torch"] = stand_in
    # No layer of ours draws random numbers, so there is no generator state to keep.
    random.initialize_rng_tracker(inference_rng_tracker=True)
    random._get_cuda_rng_state = _do_nothing
    random._set_cuda_rng_state = _do_nothing
    clip_grads.l2_norm_impl = _l2_norm
    token_dispatcher.maybe_move_tensor_to_cpu = _on_host
    return torch.device("cpu")


def _torch_for_cpu() -> ModuleType:
    """A copy of the `torch` module whose CUDA devices and streams are the CPU's.

    On a processor with AVX-512 its `matmul` is `_onednn_matmul`, unless OPDV_ONEDNN is 0.
    """
    cuda = _overlay(
        torch.cuda,
        current_device=lambda: "cpu",
        current_stream=torch.cpu.current_stream,
        Stream=_Stream,
        stream=torch.cpu.stream,
        synchronize=_do_nothing,
        is_current_stream_capturing=lambda: False,
    )
    stand_in = _overlay(torch, cuda=cuda, tensor=_on_cpu(torch.tensor), zeros=_on_cpu(torch.zeros))
    if torch.backends.cpu.get_cpu_capability() == "AVX512" and os.environ.get("OPDV_ONEDNN") != "0":
        vars(stand_in)["matmul"] = _onednn_matmul
    return stand_in


class _Stream(torch.cpu.Stream):
    """A CPU stream that can record an event, as the experts' token dispatcher waits for one."""

    def record_event(self) -> Any:
        return torch.cpu.Event()


def _do_nothing(*_args: Any, **_kwargs: Any) -> None:
    pass


def _on_host(value: Any, as_numpy: bool = False, **_: Any) -> Any:
    """Stand in for Megatron's `maybe_move_tensor_to_cpu`, honouring `as_numpy` for a CPU tensor too.

    Megatron's returns a CPU tensor unchanged, and the all-to-all then refuses it as its split sizes.
    """
    return value.numpy() if as_numpy and isinstance(value, Tensor) else value


def _overlay(module: ModuleType, **overrides: Any) -> ModuleType:
    """A new module with the attributes of `module`, but for `overrides`."""
    overlay = ModuleType(module.__name__)
    vars(overlay).update(vars(module), __getattr__=lambda name: getattr(module, name), **overrides)
    return overlay


def _on_cpu(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap a tensor factory, so that `device="cuda"` gives a CPU tensor."""

    def make(*args: Any, device: Any = None, **kwargs: Any) -> Tensor:
        return factory(*args, device="cpu" if device == "cuda" else device, **kwargs)

    return make


def _onednn_matmul(x: Tensor, y: Tensor, **options: Any) -> Tensor:
    """`torch.matmul`, by oneDNN for a large float32 linear layer's forward product.

    PyTorch's own leaves AVX-512 unused on AMD's processors.
    """
    is_large = y.dim() == 2 and x.numel() * y.shape[1] >= _ONEDNN_MIN_MULTIPLICATIONS
    # A linear layer passes the transpose of its weight as `y`.
    is_large_linear = is_large and y.T.is_contiguous()
    # The oneDNN operator has no backward pass. Megatron's linear layer multiplies inside an autograd
    # function, where gradients are off.
    if is_large_linear and x.dtype == torch.float32 and not options and not torch.is_grad_enabled():
        # The last four arguments mean no bias and no fused activation.
        return torch.ops.mkldnn._linear_pointwise(x, y.T, None, "none", [], "")
    return torch.matmul(x, y, **options)


def _l2_norm(_chunk: int, _flag: Tensor, lists: list[list[Tensor]], *_: Any) -> tuple[Tensor, None]:
    """Apex's `multi_tensor_l2norm` on a CPU: the norm of all tensors of `lists[0]`, of shape [1].

    It sums in chunks, as the CPU's float32 norm of a whole embedding table is wrong in the fourth digit.
    """
    squares = []
    for tensor in lists[0]:
        for chunk in tensor.reshape(-1).split(_NORM_CHUNK):
            squares.append(chunk @ chunk)
    norm = torch.stack(squares).double().sum().sqrt()
    return norm.float()[None], None


def _l2_norm_on_gpu(_chunk: int, _flag: Tensor, lists: list[list[Tensor]], *_: Any) -> tuple[Tensor, None]:
    """Apex's `multi_tensor_l2norm` without Apex: the norm of all tensors of `lists[0]`, of shape [1]."""
    norms = torch._foreach_norm(lists[0])
    return torch.stack(norms).norm()[None], None
