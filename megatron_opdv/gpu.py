"""Whether there is a GPU to use, which precision it takes, and how much memory the host has."""

import logging
import os
import shutil
import subprocess

import torch

from megatron_opdv.errors import UserError

log = logging.getLogger(__name__)

_MIN_DRIVER = {12: 525, 13: 580}  # for each major release of CUDA
_AMPERE = 8  # its major compute capability


def has_gpu() -> bool:
    """Return whether torch can use a GPU.

    Raises:
        UserError: If the machine has a GPU that torch cannot use, as a run would then crawl on the CPU.
            Hiding the GPU with CUDA_VISIBLE_DEVICES avoids that.
    """
    if torch.cuda.is_available():
        return True
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    driver = _driver_version()
    if driver is None:
        return False
    cause = _why_unusable(driver)
    raise UserError(f'this machine has a GPU, but {cause}. To use the CPU, set CUDA_VISIBLE_DEVICES to "".')


def has_fast_bf16() -> bool:
    """Return whether the GPU, or else the CPU, has instructions that multiply bf16."""
    if torch.cuda.is_available():
        major, _ = torch.cuda.get_device_capability()
        return major >= _AMPERE
    return torch.cpu._is_avx512_bf16_supported()


def prefers_bf16() -> bool:
    """Return whether a command with no flag for precision computes in bf16: on a GPU, from Ampere on."""
    return has_gpu() and has_fast_bf16()


def require_bf16() -> None:
    """Check --bf16: raise UserError on a GPU with no kernels for it, and warn on a CPU where it is slow."""
    if has_fast_bf16():
        return
    if torch.cuda.is_available():
        raise UserError(
            f"--bf16 needs an Ampere GPU or a later one, and the {torch.cuda.get_device_name()} is older. "
            "Remove --bf16 to train in float32, in which the weights take twice the memory."
        )
    log.warning("This CPU has no bf16 instructions, so --bf16 is several times slower than float32.")


def host_memory() -> int:
    """Return the bytes of physical memory that this machine has."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _driver_version() -> str | None:
    """The version of NVIDIA's driver, such as "580.65.06", or None if nvidia-smi shows no GPU."""
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        printed = subprocess.run(query, capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    version = printed.partition("\n")[0]  # there is a line for each GPU
    if not version.partition(".")[0].isdecimal():
        return None
    return version.strip()


def _why_unusable(driver: str) -> str:
    """The likely reason that torch sees no GPU although this version of the driver does, with its fix."""
    cuda = torch.version.cuda
    if cuda is None:
        return f"torch {torch.__version__} is built without CUDA. Install a CUDA build"
    min_driver = _MIN_DRIVER.get(_major(cuda), 0)
    if _major(driver) < min_driver:
        return (
            f"its driver, {driver}, is too old for this torch's CUDA {cuda}. Upgrade the driver to "
            f"{min_driver} or later, or install a torch built for an older CUDA"
        )
    return f"torch cannot open it (driver {driver}, CUDA {cuda}). Check CUDA_VISIBLE_DEVICES"


def _major(version: str) -> int:
    """Return the first number of a version, such as 580 of "580.65.06"."""
    return int(version.partition(".")[0])
