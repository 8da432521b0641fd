"""Whether there is a GPU to use, and which precision it takes."""

import logging
import os
import shutil
import subprocess

import torch

from megatron_opdv.errors import UserError

log = logging.getLogger(__name__)

_LEAST_DRIVER = {"12": 525, "13": 580}  # for each major release of CUDA


def has_gpu() -> bool:
    """Raise UserError where the machine has a GPU that torch cannot use: a run would crawl on the CPU."""
    if torch.cuda.is_available():
        return True
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not (driver := _driver()):
        return False
    cuda = torch.version.cuda
    if cuda is None:
        cause = f"torch {torch.__version__} is built without CUDA. Install a CUDA build"
    elif int(driver.partition(".")[0]) < (least := _LEAST_DRIVER.get(cuda.partition(".")[0], 0)):
        cause = (
            f"its driver, {driver}, is too old for this torch's CUDA {cuda}. Upgrade the driver to {least} "
            "or later, or install a torch built for an older CUDA"
        )
    else:
        cause = f"torch cannot open it (driver {driver}, CUDA {cuda}). Check CUDA_VISIBLE_DEVICES"
    raise UserError(f'this machine has a GPU, but {cause}. To use the CPU, set CUDA_VISIBLE_DEVICES to "".')


def has_fast_bf16() -> bool:
    """Whether the GPU, or else the CPU, multiplies bf16 with instructions of its own."""
    if torch.cuda.is_available():
        return torch.cuda.get_device_capability()[0] >= 8  # Ampere
    return torch.cpu._is_avx512_bf16_supported()


def prefers_bf16() -> bool:
    """Whether a command with no flag for precision computes in bf16: on a GPU that has it, from Ampere on."""
    return has_gpu() and has_fast_bf16()


def require_bf16() -> None:
    """For --bf16: refuse a GPU that has no kernels for it, and warn on a CPU where it is slow."""
    if has_fast_bf16():
        return
    if torch.cuda.is_available():
        raise UserError(
            f"--bf16 needs an Ampere GPU or a later one, and the {torch.cuda.get_device_name()} is older. "
            "Remove --bf16 to train in float32, in which the weights take twice the memory."
        )
    log.warning("This CPU has no bf16 instructions, so --bf16 is several times slower than float32.")


def _driver() -> str | None:
    """The version of NVIDIA's driver, where it has a GPU."""
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        first = subprocess.run(query, capture_output=True, text=True, timeout=60).stdout.partition("\n")[0]
    except (OSError, subprocess.TimeoutExpired):
        return None
    return first.strip() if first.partition(".")[0].isdecimal() else None
