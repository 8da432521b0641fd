"""The models' kernels against float64 formulas, at the real models' head sizes."""

import os
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from megatron_opdv.bench.meters import seconds
from megatron_opdv.distributed.device import prepare
from megatron_opdv.doctor.findings import FAILED, NOTE, OK, Finding, guarded
from megatron_opdv.models import kernel_errors, self_check
from megatron_opdv.models.kernel_errors import AttentionShape, RecurrentShape
from megatron_opdv.models.kernels.accuracy import error_with_gradients, largest_error, tolerance
from megatron_opdv.models.kernels.attention import segment_attention
from megatron_opdv.models.kernels.choice import chosen
from megatron_opdv.models.kernels.cudnn_attention import CudnnAttention
from megatron_opdv.models.kernels.delta_rule import forked_delta_rule, triton_fault
from megatron_opdv.models.kernels.segments import Segments

BF16 = torch.bfloat16
TEXT_SHAPES = [AttentionShape(128, 2, causal=True), AttentionShape(256, 2, causal=True)]
ENCODER_SHAPES = [AttentionShape(64, 2, causal=False), AttentionShape(72, 2, causal=False)]


def attention() -> Iterator[Finding]:
    device = prepare()
    for kernel in reversed(self_check.ATTENTION_KERNELS) if device.type == "cuda" else ("on the CPU",):
        yield guarded(f"attention against float64, bf16, {kernel}", partial(_attention, kernel, device))


def others() -> Iterator[Finding]:
    device = prepare()
    yield guarded("gated delta rule against float64, bf16", partial(_delta_rule, device))
    if device.type == "cuda":
        yield guarded("attention for decoding against the CPU, bf16", partial(_decoding, device))
        yield guarded("one token of the delta rule against the CPU, bf16", partial(_delta_step, device))


def _attention(name: str, device: torch.device) -> tuple[str, str]:
    shapes = ENCODER_SHAPES[:1]
    choice = "PyTorch's"
    if device.type == "cuda":
        os.environ["OPDV_ATTENTION"] = name
        shapes = TEXT_SHAPES + ENCODER_SHAPES
        choice = self_check.choose_attention(shapes, BF16, device)
        if self_check.ATTENTION_KERNELS[name] not in choice:
            return NOTE, f"not there, or not right; training would use {choice}"

    errors = []
    for shape in shapes:
        kernel = chosen.attention.get(shape.size)
        if isinstance(kernel, CudnnAttention):
            kernel = CudnnAttention(least_work=0)  # or it would pass these short spans on
        ours = kernel_errors.on_segments(partial(segment_attention, causal=shape.causal, kernel=kernel))
        formula = _each_alone(partial(_attention_formula, causal=shape.causal))
        inputs = kernel_errors.draw(BF16, (shape.group, shape.size), (1, shape.size), (1, shape.size))
        errors.append(error_with_gradients(ours, formula, inputs, device, torch.float64))
    verdict, detail = _judge(errors)
    return verdict, f"{choice}: {detail}; {_attention_speed(device)}"


def _attention_speed(device: torch.device) -> str:
    """Times the attention of one layer of a 4B model at the paper's shape; a CPU gets one head."""
    heads = (32, 8, 8) if device.type == "cuda" else (1, 1, 1)

    def once(prompt: int) -> None:
        segments = Segments([prompt], [[140] * 8], device)
        shapes = [(segments.all.total, count, 128) for count in heads]
        inputs = [torch.ones(shape, dtype=BF16, device=device, requires_grad=True) for shape in shapes]
        segment_attention(inputs[0], inputs[1], inputs[2], segments).sum().backward()

    # Each length is new, so the time includes any planning that a kernel does for each length.
    times = [seconds(partial(once, 3366 + index), device) for index in range(5)]
    return (
        f"forward and backward at the paper's shape in {1000 * min(times):.1f} ms "
        f"({1000 * times[0]:.0f} ms the first time)"
    )


def _decoding(device: torch.device) -> tuple[str, str]:
    self_check.choose_decoding(TEXT_SHAPES, BF16, device)
    verdict, detail = _judge([kernel_errors.decoding(shape, BF16, device) for shape in TEXT_SHAPES])
    if chosen.flash_decoding:
        return verdict, f"FlashAttention 2: {detail}"
    return NOTE if verdict == OK else verdict, f"the slow PyTorch form: {detail}"


def _recurrent_shape(device: torch.device) -> RecurrentShape:
    size = 128 if device.type == "cuda" else 16
    return RecurrentShape(key_heads=1, value_heads=2, key_size=size, value_size=size)


def _delta_rule(device: torch.device) -> tuple[str, str]:
    shape = _recurrent_shape(device)
    fault = triton_fault(device)
    if device.type == "cuda":
        self_check.choose_delta_rule([shape], BF16, device, training=not fault)
    inputs = kernel_errors.delta_rule_inputs(shape, BF16)
    kernel = kernel_errors.on_segments(forked_delta_rule)
    formula = _each_alone(_delta_rule_formula)
    if fault:
        result = kernel(*(tensor.to(device) for tensor in inputs))
        verdict, detail = _judge(
            [largest_error([result], [formula(*(tensor.double() for tensor in inputs))])]
        )
        detail = f"forward pass only: {detail}. Training is refused: {fault}"
        return NOTE if verdict == OK else verdict, detail

    verdict, detail = _judge([error_with_gradients(kernel, formula, inputs, device, torch.float64)])
    return verdict, f"{_delta_rule_form(chosen.fla_chunks)}: {detail}"


def _delta_step(device: torch.device) -> tuple[str, str]:
    """With the kernel that the check of the whole rule chose."""
    verdict, detail = _judge([kernel_errors.delta_step(_recurrent_shape(device), BF16, device)])
    return verdict, f"{_delta_rule_form(chosen.fla_steps)}: {detail}"


def _delta_rule_form(is_fused: bool) -> str:
    return "flash-linear-attention" if is_fused else "the slow PyTorch form"


def _judge(errors: list[float]) -> tuple[str, str]:
    worst = float(torch.tensor(errors).max())  # Python's max() could drop a NaN
    return OK if worst < tolerance(BF16) else FAILED, f"largest relative error {worst:.1e}"


def _each_alone(formula: Callable[..., tuple[Tensor, object]]) -> Callable[..., Tensor]:
    """Apply a formula to each prompt, and to each response with its prompt's keys or state."""

    def apply(*tensors: Tensor) -> Tensor:
        segments = Segments(kernel_errors.PROMPTS, kernel_errors.RESPONSES, torch.device("cpu"))
        pieces = list(zip(*(tensor.split(segments.all.lengths) for tensor in tensors), strict=True))
        prompts, responses = pieces[: len(kernel_errors.PROMPTS)], pieces[len(kernel_errors.PROMPTS) :]
        outs, pasts = zip(*(formula(*prompt, None) for prompt in prompts), strict=True)
        inherited = [pasts[parent] for parent in segments.parents]
        after = [formula(*each, past)[0] for each, past in zip(responses, inherited, strict=True)]
        return torch.cat([*outs, *after])

    return apply


def _attention_formula(
    q: Tensor, k: Tensor, v: Tensor, past: tuple[Tensor, Tensor] | None, causal: bool
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Plain attention, for a single key head."""
    keys, values = (k, v) if past is None else (torch.cat([past[0], k]), torch.cat([past[1], v]))
    scores = q.transpose(0, 1) @ keys[:, 0].T / q.shape[2] ** 0.5
    if causal:
        scores = scores + torch.full_like(scores, -torch.inf).triu(1 + len(keys) - len(q))
    return (scores.softmax(-1) @ values[:, 0]).transpose(0, 1), (keys, values)


def _delta_rule_formula(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    q, k = (each / (each.square().sum(-1, keepdim=True) + 1e-6).sqrt() for each in (q, k))
    q, k = (each.repeat_interleave(v.shape[1] // each.shape[1], dim=1) for each in (q, k))
    now = v.new_zeros(v.shape[1], k.shape[2], v.shape[2]) if state is None else state
    outs = []
    for query, key, value, decay, rate in zip(q, k, v, g.exp(), beta, strict=True):
        now = now * decay[:, None, None]
        now = now + key[..., None] * (rate[:, None] * (value - (key[:, None] @ now)[:, 0]))[:, None]
        outs.append((query[:, None] @ now)[:, 0] / k.shape[2] ** 0.5)
    return torch.stack(outs), now
