"""Whether there is a GPU to use, and whether one is there that cannot be used."""

import os
import shutil
import subprocess

import torch

from megatron_opdv.errors import UserError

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
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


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
