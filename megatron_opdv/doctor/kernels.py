"""The models' kernels against float64 formulas, at the real models' head sizes.

"The paper's shape" is one prompt of 3,366 tokens with eight responses of 140, as in OPD-V's paper.
`chosen` records which kernels this process uses, and the `self_check.choose_*` functions set it.
"""

import os
from collections.abc import Iterator
from functools import partial

import torch

from megatron_opdv.bench.meters import seconds
from megatron_opdv.distributed.device import prepare
from megatron_opdv.doctor import formulas
from megatron_opdv.doctor.findings import FAILED, NOTE, OK, CheckResult, Finding, guarded
from megatron_opdv.models import kernel_errors, self_check
from megatron_opdv.models.kernel_errors import AttentionShape, RecurrentShape
from megatron_opdv.models.kernels.accuracy import error_with_gradients, largest_error, tolerance
from megatron_opdv.models.kernels.attention import segment_attention
from megatron_opdv.models.kernels.choice import chosen
from megatron_opdv.models.kernels.cudnn_attention import CudnnAttention
from megatron_opdv.models.kernels.delta_rule import forked_delta_rule, triton_fault
from megatron_opdv.models.kernels.segments import Segments

BF16 = torch.bfloat16
TEXT_SHAPES = [
    AttentionShape(128, 2, causal=True),
    AttentionShape(256, 2, causal=True),
    AttentionShape(256, 2, causal=True, sliding=True),
    AttentionShape(512, 2, causal=True),
]
ENCODER_SHAPES = [AttentionShape(64, 2, causal=False), AttentionShape(72, 2, causal=False)]

# The paper's shape, in tokens.
_PROMPT_LENGTH = 3366
_RESPONSE_LENGTHS = [140] * 8


def attention() -> Iterator[Finding]:
    """Check and time each of a GPU's attention kernels, or else the CPU's one."""
    device = prepare()
    names = list(reversed(self_check.ATTENTION_KERNELS)) if device.type == "cuda" else ["on the CPU"]
    for name in names:
        yield guarded(f"attention against float64, bf16, {name}", partial(_check_attention, name, device))


def others() -> Iterator[Finding]:
    """Check the gated delta rule and, on a GPU, the two kernels that decode one token."""
    device = prepare()
    yield guarded("gated delta rule against float64, bf16", partial(_check_delta_rule, device))
    if device.type == "cuda":
        yield guarded("attention for decoding against the CPU, bf16", partial(_check_decoding, device))
        yield guarded("one token of the delta rule against the CPU, bf16", partial(_check_delta_step, device))


def _check_attention(name: str, device: torch.device) -> CheckResult:
    """Compare attention with float64, and time it. On a GPU, `name` is the kernel's OPDV_ATTENTION.

    The verdict is NOTE if that kernel is missing or fails training's own check, so that another is chosen.
    """
    if device.type == "cuda":
        os.environ["OPDV_ATTENTION"] = name
        shapes = TEXT_SHAPES + ENCODER_SHAPES
        choice = self_check.choose_attention(shapes, BF16, device)
        if self_check.ATTENTION_KERNELS[name] not in choice:
            return NOTE, f"not there, or not right; training would use {choice}"
    else:
        shapes = ENCODER_SHAPES[:1]
        choice = "PyTorch's"

    # The float64 formula has no sliding window. `choose_attention` has compared that shape with the CPU.
    verdict, detail = _judge([_attention_error(shape, device) for shape in shapes if not shape.sliding])
    return verdict, f"{choice}: {detail}; {_attention_speed(device)}"


def _attention_error(shape: AttentionShape, device: torch.device) -> float:
    """Return the largest relative error, against float64, of attention's output and gradients.

    It runs the kernel that `self_check.choose_attention` picked for this head size, or else the default
    one.
    """
    kernel = chosen.attention.get(shape.head_size)
    if isinstance(kernel, CudnnAttention):
        kernel = CudnnAttention(min_work=0)  # or it would leave these short spans to FlashAttention 2
    ours = kernel_errors.on_segments(partial(segment_attention, causal=shape.causal, kernel=kernel))
    formula = partial(formulas.on_packed_row, partial(formulas.attention, causal=shape.causal))
    query_shape = (shape.group_size, shape.head_size)
    key_shape = (1, shape.head_size)
    inputs = kernel_errors.random_inputs(BF16, query_shape, key_shape, key_shape)
    return error_with_gradients(ours, formula, inputs, device, torch.float64)


def _attention_speed(device: torch.device) -> str:
    """Time the attention of one layer of a 4B model at the paper's shape, in words. A CPU gets one head."""
    query_heads = 32 if device.type == "cuda" else 1  # Qwen3-VL-4B's, whose head size is 128
    key_heads = 8 if device.type == "cuda" else 1

    def forward_and_backward(prompt_length: int) -> None:
        """Run attention over one prompt of this length and its eight responses, and backpropagate."""
        segments = Segments([prompt_length], [_RESPONSE_LENGTHS], device)
        ones = partial(torch.ones, dtype=BF16, device=device, requires_grad=True)
        q = ones(segments.all.total, query_heads, 128)
        k = ones(segments.all.total, key_heads, 128)
        v = ones(segments.all.total, key_heads, 128)
        segment_attention(q, k, v, segments).sum().backward()

    # Each length is new, so the time includes any planning that a kernel does for each length.
    lengths = range(_PROMPT_LENGTH, _PROMPT_LENGTH + 5)
    times = [seconds(partial(forward_and_backward, length), device) for length in lengths]
    return (
        f"forward and backward at the paper's shape in {1000 * min(times):.1f} ms "
        f"({1000 * times[0]:.0f} ms the first time)"
    )


def _check_decoding(device: torch.device) -> CheckResult:
    """Choose the attention kernel for decoding as training does, and compare it with the CPU's."""
    self_check.choose_decoding(TEXT_SHAPES, BF16, device)
    verdict, detail = _judge([kernel_errors.decoding(shape, BF16, device) for shape in TEXT_SHAPES])
    if chosen.flash_decoding:
        return verdict, f"FlashAttention 2: {detail}"
    return _note_if_ok(verdict), f"the slow PyTorch form: {detail}"


def _check_delta_rule(device: torch.device) -> CheckResult:
    """Choose the delta rule's kernel as training does, and compare it with float64.

    With a release of Triton that is known to give wrong gradients, only the forward pass is compared.
    """
    shape = _recurrent_shape(device)
    fault = triton_fault(device)
    if device.type == "cuda":
        self_check.choose_delta_rule([shape], BF16, device, training=not fault)
    inputs = kernel_errors.delta_rule_inputs(shape, BF16)
    kernel = kernel_errors.on_segments(forked_delta_rule)
    formula = partial(formulas.on_packed_row, formulas.delta_rule)

    if fault:
        result = kernel(*(tensor.to(device) for tensor in inputs))
        reference = formula(*(tensor.double() for tensor in inputs))
        verdict, detail = _judge([largest_error([result], [reference])])
        return _note_if_ok(verdict), f"forward pass only: {detail}. Training is refused: {fault}"

    verdict, detail = _judge([error_with_gradients(kernel, formula, inputs, device, torch.float64)])
    return verdict, f"{_delta_rule_kernel_name(chosen.fla_chunks)}: {detail}"


def _check_delta_step(device: torch.device) -> CheckResult:
    """Compare the delta rule for one token with the CPU's. `_check_delta_rule` has chosen its kernel."""
    error = kernel_errors.delta_step(_recurrent_shape(device), BF16, device)
    verdict, detail = _judge([error])
    return verdict, f"{_delta_rule_kernel_name(chosen.fla_steps)}: {detail}"


def _recurrent_shape(device: torch.device) -> RecurrentShape:
    """A few heads: of Qwen3.5's size on a GPU, and small ones on a CPU."""
    size = 128 if device.type == "cuda" else 16
    return RecurrentShape(key_heads=1, value_heads=2, key_size=size, value_size=size)


def _delta_rule_kernel_name(uses_fla: bool) -> str:
    return "flash-linear-attention" if uses_fla else "the slow PyTorch form"


def _judge(errors: list[float]) -> CheckResult:
    """OK if every relative error is within bf16's tolerance, and else FAILED."""
    worst = float(torch.tensor(errors).max())  # Python's max() could drop a NaN
    verdict = OK if worst < tolerance(BF16) else FAILED
    return verdict, f"largest relative error {worst:.1e}"


def _note_if_ok(verdict: str) -> str:
    """Turn OK into NOTE, for a result that is right but slow or partial. FAILED stays."""
    return NOTE if verdict == OK else verdict
