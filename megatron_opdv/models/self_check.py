"""Tries each of a GPU's kernels against the CPU's tested form, and chooses the fastest that is right.

Compiled functions and CUDA graphs check themselves when they are first used.

`chosen` records the choice for the whole process. A "measure" runs a kernel on a small input and returns
its relative error, and a "fault" is the words that say how it failed. fla is flash-linear-attention.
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

# The values of OPDV_ATTENTION, fastest first, and their names in messages.
ATTENTION_KERNELS = {"flash4": "FlashAttention 4", "cudnn": "cuDNN", "flash2": "FlashAttention 2"}

type Measure = Callable[[], float]  # runs a kernel, and returns its relative error


def check_kernels(
    families: list[Family], layout: Layout, device: torch.device, training: bool = True
) -> None:
    """Choose this process's kernels, and record them in `chosen`. An optional one that is wrong is left out.

    Args:
        families: The models that will run, whose head sizes and kinds of layer decide what is tried.
        layout: Gives the precision, the tensor-parallel size and the fusions that are switched off.
        device: On a CPU nothing is tried.
        training: Whether the gated delta rule's gradients must be right too.

    Raises:
        UserError: If the installed Triton is known to give wrong gradients.
        RunError: If a kernel is wrong and no other can replace it.
    """
    compiled.state.switched_off = layout.unfused
    if device.type == "cpu":
        return

    dtype = torch.bfloat16 if layout.bf16 else torch.float32
    attention_shapes = []
    recurrent_shapes = set()
    for family in families:
        for shape in AttentionShape.of(family):
            if shape not in attention_shapes:
                attention_shapes.append(shape)
        if family.recurrent_layers:
            recurrent_shapes.add(RecurrentShape.of(family, layout.tensor_model_parallel_size))

    if recurrent_shapes and training and layout.bf16:
        fault = triton_fault(device)
        if fault:
            raise UserError(fault)

    log.info("Checking this GPU's kernels. At a first start, compiling and tuning them can take minutes.")
    with showing_progress("Checking attention"):
        log.info("Attention: %s.", choose_attention(attention_shapes, dtype, device))
        choose_decoding([shape for shape in attention_shapes if shape.causal], dtype, device)
    if recurrent_shapes:
        with showing_progress("Tuning flash-linear-attention"):
            choose_delta_rule(sorted(recurrent_shapes), dtype, device, training)
    if any(family.experts for family in families):
        _require_correct("grouped product", [partial(kernel_errors.grouped_product, dtype, device)], dtype)


def choose_attention(shapes: Sequence[AttentionShape], dtype: torch.dtype, device: torch.device) -> str:
    """Set `chosen.attention`: for each head size, the fastest kernel that is right on all its `shapes`.

    If OPDV_ATTENTION names a kernel, only that one is tried before FlashAttention 2.

    Returns:
        What was chosen, in words, such as "cuDNN at head size 128".
    """
    requested = os.environ.get("OPDV_ATTENTION", "")
    if requested and requested not in ATTENTION_KERNELS:
        raise UserError(f"OPDV_ATTENTION must be one of {', '.join(ATTENTION_KERNELS)}, not {requested!r}.")
    chosen.attention.clear()

    # PyTorch's own kernel must be right whatever is chosen, as the others leave some spans to it.
    measures = [partial(kernel_errors.attention, flash_attention, shape, dtype, device) for shape in shapes]
    _require_correct("attention", measures, dtype)
    if dtype == torch.float32:
        return "PyTorch's memory-efficient kernel"

    candidates = []
    if requested in ("", "flash4") and flash4_attention.is_available(device):
        candidates.append("flash4")
    if requested in ("", "cudnn") and cudnn_attention.is_available(device):
        candidates.append("cudnn")

    descriptions = []
    for head_size in sorted({shape.head_size for shape in shapes}):
        if head_size > flash_attention.MAX_HEAD_SIZE:
            descriptions.append(f"PyTorch's memory-efficient kernel at head size {head_size}")
            continue
        own_shapes = [shape for shape in shapes if shape.head_size == head_size]
        name = _first_correct_attention(candidates, own_shapes, dtype, device)
        if name != "flash2":
            chosen.attention[head_size] = _attention_kernel(name, cudnn_attention.MIN_WORK)
        descriptions.append(f"{ATTENTION_KERNELS[name]} at head size {head_size}")
    return ", ".join(descriptions)


def choose_decoding(shapes: Sequence[AttentionShape], dtype: torch.dtype, device: torch.device) -> None:
    """Check FlashAttention 2 on a decoding KV cache, and set `chosen.flash_decoding` if it is right.

    If it is wrong, or the dtype is float32, the plain PyTorch form is checked. RunError is raised if that
    fails.
    """
    # The measures run whichever kernel `chosen` names at the time.
    measures = [partial(kernel_errors.decoding, shape, dtype, device) for shape in shapes]
    chosen.flash_decoding = dtype != torch.float32
    if chosen.flash_decoding:
        fault = _first_fault(measures, dtype)
        if fault:
            log.warning("FlashAttention 2 for decoding %s, so the slower plain form runs.", fault)
            chosen.flash_decoding = False
    if not chosen.flash_decoding:
        _require_correct("attention for decoding", measures, dtype)


def choose_delta_rule(
    shapes: Sequence[RecurrentShape], dtype: torch.dtype, device: torch.device, training: bool
) -> None:
    """Set `chosen.fla_steps` and `chosen.fla_chunks`: whether flash-linear-attention's two kernels are used.

    Each is used if it is installed and right on all `shapes`. With `training`, gradients are compared too.

    The chunked kernel takes no float32. If it is not used, the PyTorch form must be right, or RunError is
    raised.
    """
    has_fla = bool(fla_kernel())
    chosen.fla_steps = has_fla
    chosen.fla_chunks = has_fla and dtype != torch.float32
    if not has_fla:
        log.warning("Gated DeltaNet will be slow: pip install flash-linear-attention")

    # The measures run whichever kernel `chosen` names at the time.
    step_measures = [partial(kernel_errors.delta_step, shape, dtype, device) for shape in shapes]
    if chosen.fla_steps:
        fault = _first_fault(step_measures, dtype)
        if fault:
            log.warning("flash-linear-attention's decoding kernel %s, so the slower plain form runs.", fault)
            chosen.fla_steps = False

    chunk_measures = [partial(kernel_errors.delta_rule, shape, dtype, device, training) for shape in shapes]
    if chosen.fla_chunks:
        fault = _first_fault(chunk_measures, dtype)
        if fault:
            log.warning(
                "flash-linear-attention %s, so the plain form runs, which is slower and larger.", fault
            )
            chosen.fla_chunks = False
    if not chosen.fla_chunks:
        _require_correct("gated delta rule", chunk_measures, dtype)


def _first_correct_attention(
    candidates: list[str], shapes: Sequence[AttentionShape], dtype: torch.dtype, device: torch.device
) -> str:
    """The first of `candidates` that is right on all `shapes`, which have one head size, or else "flash2"."""

    def measure(name: str, shape: AttentionShape) -> float:
        kernel = _attention_kernel(name, cudnn_min_work=0)  # or cuDNN would not get these short spans
        return kernel_errors.attention(kernel, shape, dtype, device)

    head_size = shapes[0].head_size
    for name in candidates:
        fault = _first_fault([partial(measure, name, shape) for shape in shapes], dtype)
        if not fault:
            return name
        log.warning("At head size %d, %s %s, so it is not used.", head_size, ATTENTION_KERNELS[name], fault)
    return "flash2"


def _attention_kernel(name: str, cudnn_min_work: int) -> AttentionKernel:
    """Make the kernel called "flash4" or "cudnn". The first imports its package, which may raise."""
    if name == "flash4":
        return Flash4Attention()
    return CudnnAttention(cudnn_min_work)


def _first_fault(measures: Sequence[Measure], dtype: torch.dtype) -> str | None:
    """Run kernel checks, each of which returns an error, and describe the first that fails; else None."""
    for measure in measures:
        fault = find_fault(measure, dtype)
        if fault:
            return fault
    return None


def _require_correct(name: str, measures: Sequence[Measure], dtype: torch.dtype) -> None:
    """Raise RunError if any of `measures` fails. It is for a kernel, called `name`, that has no fallback."""
    fault = _first_fault(measures, dtype)
    if fault:
        raise RunError(
            f"in a check against the CPU, this GPU's {name} {fault}, and there is no other kernel for it. "
            "Please report it, with the output of `opdv doctor --gpu`."
        )
