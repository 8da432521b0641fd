"""Chooses between the CUDA kernels and PyTorch, once for each device."""

import functools
import os
import warnings

import torch
from torch import Tensor

from megatron_opdv.loss.build import BuildError, find_library
from megatron_opdv.loss.kernels import Kernels
from megatron_opdv.loss.ops import Ops, Terms
from megatron_opdv.loss.products import operand_dtype


def ops_for(device: torch.device) -> Ops:
    return _choose(device)[0]


def describe_path(device: torch.device | str) -> str:
    """Which path the loss takes on this device, and why. The first call may build and check the kernels."""
    device = torch.empty(0, device=device).device  # with its index, as the loss will see it
    description = _choose(device)[1]
    if device.type == "cuda" and operand_dtype(device, torch.bfloat16) != torch.bfloat16:
        description += "; products run slowly in float32, as torch has no bf16-to-float32 product on this GPU"
    return description


@functools.cache
def _choose(device: torch.device) -> tuple[Ops, str]:
    if device.type != "cuda":
        return Ops(), f"chunked PyTorch, as the device is {device.type}"
    if os.environ.get("OPDV_KERNELS") == "0":
        return Ops(), "chunked PyTorch, as OPDV_KERNELS=0"
    try:
        library = find_library()
        kernels = Kernels(library)
        check_kernels(kernels, device)
    except (BuildError, OSError, RuntimeError) as error:
        description = f"chunked PyTorch, as the CUDA kernels cannot be used: {error}"
        warnings.warn(f"the loss runs in {description}", stacklevel=1)
        return Ops(), description
    return kernels, f"CUDA kernels, which agree with PyTorch on this device ({library})"


def check_kernels(kernels: Ops, device: torch.device) -> None:
    """Run each kernel beside its PyTorch form on the same input, and raise RuntimeError if they differ."""
    generator = torch.Generator().manual_seed(0)  # leaves the run's random state alone

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)

    def both(name: str, *arguments: object, tolerance: float = 1e-4) -> list[Tensor]:
        results = []
        for ops in (kernels, Ops()):
            result = getattr(ops, name)(*(a.clone() if isinstance(a, Tensor) else a for a in arguments))
            results.append([result] if isinstance(result, Tensor) else list(result))
        for got, wanted in zip(*results, strict=True):
            exact = not wanted.is_floating_point()
            if not (torch.equal(got, wanted) if exact else torch.allclose(got, wanted, tolerance, 2e-5)):
                raise RuntimeError(f"the {name} kernel disagrees with PyTorch")
        return results[1]

    # Two shards of an odd width. The rows are ordinary, peaked, full of ties and rising.
    width, k = 9001, 20
    logits = draw(4, 2 * width) * 2
    logits[1] *= 4
    logits[2].round_()
    logits[3] = logits[3].sort().values
    tokens = torch.tensor([0, width - 1, width, 2 * width - 1], device=device)
    scans = [both("scan", logits[:, first : first + width], first, tokens, k) for first in (0, width)]
    figures, ids, buckets = both("merge", *map(torch.stack, zip(*scans, strict=True)))
    teacher, weights = buckets + draw(4, k + 1), draw(4).abs()
    both("divergence", buckets, teacher, None, weights, 1.0)
    losses, outside, inside = both("divergence", buckets, teacher[:, :k], figures[:, 0] + 4, weights, 0.5)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        both("dot", draw(4, 44).to(dtype), draw(width, 44).to(dtype), width, ids)
        gradient = figures[:, 0], Terms(losses, outside * 64, ids, inside * 64), dtype
        both("write_gradient", logits[:, width:], width, *gradient, tolerance=1e-4 + torch.finfo(dtype).eps)
