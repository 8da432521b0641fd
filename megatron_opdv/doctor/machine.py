"""Lists the machine: its processors, its GPUs, and the packages that matter to training."""

import importlib.metadata
import os
import platform
import shutil
from collections.abc import Iterator

import torch

from megatron_opdv.doctor.findings import FAILED, NOTE, OK, Finding
from megatron_opdv.errors import UserError
from megatron_opdv.gpu import has_gpu, host_memory
from megatron_opdv.loss.build import find_nvcc

# Each package, and what to say if it is not installed.
PACKAGES = {
    "megatron-core": "needed to train",
    "transformers": "needed to train",
    "transformer-engine": "Megatron's own layers are used",
    "apex": "optional",
    "triton": "without it a GPU runs every layer uncompiled",
    "flash-attn-4": "optional; Hopper and later cards then use cuDNN's attention",
    "fla-core": "flash-linear-attention, without which Qwen3.5 is slow",
    "vllm": "it may live in an environment of its own",
}
_GIB = 2**30


def describe_machine() -> Iterator[Finding]:
    """Yield a finding for Python, the CPU, torch, the GPUs, collectives, nvcc and each of PACKAGES."""
    yield Finding("Python", OK, f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    yield _cpu()
    yield Finding("torch", OK, f"{torch.__version__}, built for CUDA {torch.version.cuda or 'none'}")
    yield _gpus()

    backend = "nccl" if torch.cuda.device_count() else "gloo"
    has_backend = torch.distributed.is_backend_available(backend)
    yield Finding("collectives", OK if has_backend else FAILED, backend)

    nvcc = find_nvcc()
    if nvcc:
        yield Finding("nvcc", OK, nvcc)
    else:
        yield Finding("nvcc", NOTE, "not found; only building the CUDA kernels needs it")

    for package, if_missing in PACKAGES.items():
        try:
            yield Finding(package, OK, importlib.metadata.version(package))
        except importlib.metadata.PackageNotFoundError:
            yield Finding(package, NOTE, f"not installed: {if_missing}")


def _cpu() -> Finding:
    """The cores and their instruction set, the memory, and the free disk space in the current folder."""
    cores = f"{os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}"
    memory = host_memory() / _GIB
    free_disk = shutil.disk_usage(".").free / _GIB
    return Finding("CPU", OK, f"{cores}; {memory:.0f} GiB of memory; {free_disk:.0f} GiB free here")


def _gpus() -> Finding:
    """Each GPU's name, architecture and memory. It fails if there is a GPU that torch cannot use."""
    descriptions = []
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        descriptions.append(f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / _GIB:.0f} GiB")
    try:
        verdict = OK if has_gpu() else NOTE
    except UserError as error:
        return Finding("GPU", FAILED, str(error))
    return Finding("GPU", verdict, "; ".join(descriptions) or "none: training runs on the CPU")
