"""Chooses between the CUDA kernels and PyTorch, once for each device."""

import functools
import os
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_opdv.loss.build import BuildError, find_library
from megatron_opdv.loss.kernels import Kernels
from megatron_opdv.loss.ops import LossTerms, Ops
from megatron_opdv.loss.products import operand_dtype


class _Choice(NamedTuple):
    """The implementation of the loss's operations for one device: CUDA kernels or PyTorch."""

    ops: Ops
    description: str  # what was chosen and why, for the log


def ops_for(device: torch.device) -> Ops:
    """Return the CUDA kernels if they work on `device`, and else the PyTorch operations."""
    return _choose(device).ops


def describe_path(device: torch.device | str) -> str:
    """Say whether the loss runs as CUDA kernels or in PyTorch on `device`, and why.

    The first call may build and check the kernels.
    """
    device = torch.empty(0, device=device).device  # with its index, as the loss will see it
    description = _choose(device).description
    if device.type == "cuda" and operand_dtype(device, torch.bfloat16) != torch.bfloat16:
        description += "; products run slowly in float32, as torch has no bf16-to-float32 product on this GPU"
    return description


@functools.cache
def _choose(device: torch.device) -> _Choice:
    """On a GPU, build and check the kernels. If that fails, warn and choose PyTorch."""
    if device.type != "cuda":
        return _Choice(Ops(), f"chunked PyTorch, as the device is {device.type}")
    if os.environ.get("OPDV_KERNELS") == "0":
        return _Choice(Ops(), "chunked PyTorch, as OPDV_KERNELS=0")
    try:
        library = find_library()
        kernels = Kernels(library)
        check_kernels(kernels, device)
    except (BuildError, OSError, RuntimeError) as error:
        description = f"chunked PyTorch, as the CUDA kernels cannot be used: {error}"
        warnings.warn(f"the loss runs in {description}", stacklevel=1)
        return _Choice(Ops(), description)
    return _Choice(kernels, f"CUDA kernels, which agree with PyTorch on this device ({library})")


def check_kernels(kernels: Ops, device: torch.device) -> None:
    """Run each kernel beside its PyTorch form on the same input, and raise RuntimeError if they differ.

    `kernels` has the five operations of `Ops`. Each is fed PyTorch's results of the earlier ones, as in
    the loss on two shards of the vocabulary. The "buckets" of a token are its top k logits and one for all
    other ids.
    """
    generator = torch.Generator().manual_seed(0)  # leaves the run's random state alone
    compare = functools.partial(_compare_with_pytorch, kernels)

    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)

    # Two shards of an odd width. The four rows are ordinary, peaked, full of ties and ascending.
    width = 9001
    k = 20
    logits = randn(4, 2 * width) * 2
    logits[1] *= 4
    logits[2].round_()
    logits[3] = logits[3].sort().values
    token_ids = torch.tensor([0, width - 1, width, 2 * width - 1], device=device)

    first_summary, first_keys = compare("scan", logits[:, :width], 0, token_ids, k)
    second_summary, second_keys = compare("scan", logits[:, width:], width, token_ids, k)
    summaries = torch.stack([first_summary, second_summary])
    keys = torch.stack([first_keys, second_keys])
    statistics, top_ids, buckets = compare("merge", summaries, keys)
    lse = statistics[:, 0]

    teacher = buckets + randn(4, k + 1)
    weights = randn(4).abs()
    # The arguments end with the teacher's log-sum-exp, the token weights and alpha. First the reverse KL from
    # whole buckets, and then the JSD from the teacher's top k with its log-sum-exp.
    compare("divergence", buckets, teacher, None, weights, 1.0)
    losses, tail_scale, top_gradients = compare("divergence", buckets, teacher[:, :k], lse + 4, weights, 0.5)

    terms = LossTerms(losses, tail_scale * 64, top_ids, top_gradients * 64)  # scaled as for float16
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        hidden = randn(4, 44).to(dtype)
        weight = randn(width, 44).to(dtype)
        compare("dot", hidden, weight, width, top_ids)
        tolerance = 1e-4 + torch.finfo(dtype).eps
        compare("write_gradient", logits[:, width:], width, lse, terms, dtype, tolerance=tolerance)


def _compare_with_pytorch(
    kernels: Ops, name: str, *arguments: object, tolerance: float = 1e-4
) -> list[Tensor]:
    """Run the operation `name` both ways, and return PyTorch's results. Raise RuntimeError if they differ."""

    def run(ops: Ops) -> list[Tensor]:
        """Run the operation on copies of the arguments, as some operations overwrite theirs."""
        copies = [value.clone() if isinstance(value, Tensor) else value for value in arguments]
        result = getattr(ops, name)(*copies)
        return [result] if isinstance(result, Tensor) else list(result)

    results = run(kernels)
    references = run(Ops())
    for result, reference in zip(results, references, strict=True):
        if reference.is_floating_point():
            matches = torch.allclose(result, reference, rtol=tolerance, atol=2e-5)
        else:
            matches = torch.equal(result, reference)
        if not matches:
            raise RuntimeError(f"the {name} kernel disagrees with PyTorch")
    return references
