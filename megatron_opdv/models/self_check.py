"""Tries each of a GPU's kernels against the CPU's tested form, and chooses the fastest that is right.

Compiled functions and CUDA graphs check themselves when they are first used.
"""

import logging
import os
from collections.abc import Callable, Sequence
from functools import partial

import torch

from megatron_opdv.config.layout import Layout
from megatron_opdv.distributed.background import showing_progress
from megatron_opdv.errors import RunError, UserError
from megatron_opdv.models import kernel_errors
from megatron_opdv.models.families.base import Family
from megatron_opdv.models.kernel_errors import AttentionShape, RecurrentShape
from megatron_opdv.models.kernels import compiled, cudnn_attention, flash4_attention, flash_attention
from megatron_opdv.models.kernels.accuracy import find_fault
from megatron_opdv.models.kernels.choice import AttentionKernel, chosen
from megatron_opdv.models.kernels.cudnn_attention import CudnnAttention
from megatron_opdv.models.kernels.delta_rule import fla_kernel, triton_fault
from megatron_opdv.models.kernels.flash4_attention import Flash4Attention

log = logging.getLogger(__name__)

ATTENTION_KERNELS = {"flash4": "FlashAttention 4", "cudnn": "cuDNN", "flash2": "FlashAttention 2"}


def check_kernels(
    families: list[Family], layout: Layout, device: torch.device, training: bool = True
) -> None:
    """Set this process's kernels. An optional one that is wrong is left out; any other stops the run."""
    compiled.state.switched_off = layout.unfused
    if device.type == "cpu":
        return
    dtype = torch.bfloat16 if layout.bf16 else torch.float32
    ranks = layout.tensor_model_parallel_size
    recurrent = {RecurrentShape.of(family, ranks) for family in families if family.recurrent_layers}
    if recurrent and training and layout.bf16 and (fault := triton_fault(device)):
        raise UserError(fault)

    log.info("Checking this GPU's kernels. At a first start, compiling and tuning them can take minutes.")
    with showing_progress("Checking attention"):
        shapes = list(dict.fromkeys(shape for family in families for shape in AttentionShape.of(family)))
        log.info("Attention: %s.", choose_attention(shapes, dtype, device))
        choose_decoding([shape for shape in shapes if shape.causal], dtype, device)
    if recurrent:
        with showing_progress("Tuning flash-linear-attention"):
            choose_delta_rule(sorted(recurrent), dtype, device, training)
    if any(family.experts for family in families):
        _require_right("grouped product", partial(kernel_errors.grouped_product, dtype, device), dtype)


def choose_attention(shapes: Sequence[AttentionShape], dtype: torch.dtype, device: torch.device) -> str:
    """For each head size, choose the first kernel that proves right. Return what was chosen, and why."""
    wanted = os.environ.get("OPDV_ATTENTION", "")
    if wanted and wanted not in ATTENTION_KERNELS:
        raise UserError(f"OPDV_ATTENTION must be one of {', '.join(ATTENTION_KERNELS)}, not {wanted!r}.")
    chosen.attention.clear()
    for shape in shapes:  # every other kernel leaves some spans to PyTorch's
        measure = partial(kernel_errors.attention, flash_attention, shape, dtype, device)
        _require_right("attention", measure, dtype)
    if dtype == torch.float32:
        return "PyTorch's memory-efficient kernel"

    offered = {"flash4": flash4_attention.is_offered(device), "cudnn": cudnn_attention.is_offered(device)}
    candidates = [name for name, is_offered in offered.items() if is_offered and wanted in ("", name)]
    reports = []
    for size in sorted({shape.size for shape in shapes}):
        own_shapes = [shape for shape in shapes if shape.size == size]
        taken = "flash2"
        for name in candidates:
            if fault := _attention_fault(name, own_shapes, dtype, device):
                log.warning(
                    "At head size %d, %s %s, so it is not used.", size, ATTENTION_KERNELS[name], fault
                )
                continue
            chosen.attention[size] = _attention_kernel(name, cudnn_attention.LEAST_WORK)
            taken = name
            break
        reports.append(f"{ATTENTION_KERNELS[taken]} at head size {size}")
    return ", ".join(reports)


def choose_decoding(shapes: Sequence[AttentionShape], dtype: torch.dtype, device: torch.device) -> None:
    """Use FlashAttention 2 over the responses' caches, if it proves right."""
    measures = [partial(kernel_errors.decoding, shape, dtype, device) for shape in shapes]
    chosen.flash_decoding = dtype != torch.float32
    if chosen.flash_decoding and (fault := _first_fault(measures, dtype)):
        log.warning("FlashAttention 2 for decoding %s, so the slower plain form runs.", fault)
        chosen.flash_decoding = False
    if not chosen.flash_decoding:
        for measure in measures:
            _require_right("attention for decoding", measure, dtype)


def choose_delta_rule(
    shapes: Sequence[RecurrentShape], dtype: torch.dtype, device: torch.device, training: bool
) -> None:
    """Use each of flash-linear-attention's two kernels, if it is installed and proves right."""
    chosen.fla_steps = bool(fla_kernel())
    chosen.fla_chunks = chosen.fla_steps and dtype != torch.float32
    if not fla_kernel():
        log.warning("Gated DeltaNet will be slow: pip install flash-linear-attention")

    steps = [partial(kernel_errors.delta_step, shape, dtype, device) for shape in shapes]
    if chosen.fla_steps and (fault := _first_fault(steps, dtype)):
        log.warning("flash-linear-attention's decoding kernel %s, so the slower plain form runs.", fault)
        chosen.fla_steps = False

    chunks = [partial(kernel_errors.delta_rule, shape, dtype, device, training) for shape in shapes]
    if chosen.fla_chunks and (fault := _first_fault(chunks, dtype)):
        log.warning("flash-linear-attention %s, so the plain form runs, which is slower and larger.", fault)
        chosen.fla_chunks = False
    if not chosen.fla_chunks:
        for measure in chunks:
            _require_right("gated delta rule", measure, dtype)


def _attention_kernel(name: str, cudnn_least_work: int) -> AttentionKernel:
    return Flash4Attention() if name == "flash4" else CudnnAttention(cudnn_least_work)


def _attention_fault(
    name: str, shapes: Sequence[AttentionShape], dtype: torch.dtype, device: torch.device
) -> str | None:
    def measure(shape: AttentionShape) -> float:
        kernel = _attention_kernel(name, cudnn_least_work=0)  # or cuDNN would pass these short spans on
        return kernel_errors.attention(kernel, shape, dtype, device)

    return _first_fault([partial(measure, shape) for shape in shapes], dtype)


def _first_fault(measures: Sequence[Callable[[], float]], dtype: torch.dtype) -> str | None:
    return next(filter(None, (find_fault(measure, dtype) for measure in measures)), None)


def _require_right(name: str, measure: Callable[[], float], dtype: torch.dtype) -> None:
    if fault := find_fault(measure, dtype):
        raise RunError(
            f"in a check against the CPU, this GPU's {name} {fault}, and there is no other kernel for it. "
            "Please report it, with the output of `opdv doctor --gpu`."
        )
