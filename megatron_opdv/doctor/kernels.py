"""The models' kernels against float64 formulas, at the real models' head sizes."""

import os
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from megatron_opdv.bench.meters import seconds
from megatron_opdv.config.layout import FUSIONS
from megatron_opdv.distributed.device import prepare
from megatron_opdv.doctor.findings import FAILED, NOTE, OK, Finding, guarded
from megatron_opdv.models import self_check
from megatron_opdv.models.kernels import cudnn_attention
from megatron_opdv.models.kernels.attention import segment_attention
from megatron_opdv.models.kernels.delta_rule import fla_kernel, forked_delta_rule, triton_fault
from megatron_opdv.models.kernels.segments import Segments

BF16 = torch.bfloat16
HEADS = [(128, True), (256, True), (64, False), (72, False)]  # each size, and whether it is causal


def attention() -> Iterator[Finding]:
    device = prepare()
    for kernel in ("flash2", "cudnn", "flash3") if device.type == "cuda" else ("on the CPU",):
        yield guarded(f"attention against float64, bf16, {kernel}", partial(_attention, kernel, device))


def others() -> Iterator[Finding]:
    device = prepare()
    yield guarded("gated delta rule against float64, bf16", partial(_delta_rule, device))
    for name in FUSIONS:
        yield guarded(f"Megatron's fused {name}, bf16", partial(_fusion, name, device))


def _attention(kernel: str, device: torch.device) -> tuple[str, str]:
    heads, chosen = HEADS if device.type == "cuda" else HEADS[2:3], "PyTorch's"
    if device.type == "cuda":
        os.environ["OPDV_ATTENTION"] = kernel
        chosen = self_check.choose_attention(heads, BF16, device)
        if not chosen.startswith({"cudnn": "cuDNN", "flash3": "FlashAttention 3", "flash2": ""}[kernel]):
            return NOTE, f"not there, or not right; training would use {chosen}"
    errors = []
    for size, causal in heads:
        ours = self_check.on_segments(partial(segment_attention, causal=causal))
        formula = _each_alone(partial(_attention_formula, causal=causal))
        inputs = self_check.draw(BF16, (2, size), (1, size), (1, size))
        errors.append(self_check.relative_error(ours, formula, inputs, device, torch.float64))
    verdict, detail = _judge(errors)
    return verdict, f"{chosen}: {detail}; {_attention_speed(device)}"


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
    planned = f" ({1000 * times[0]:.0f} ms with its plans)" * bool(cudnn_attention.checked_sizes)
    return f"forward and backward at the paper's shape in {1000 * min(times):.1f} ms{planned}"


def _delta_rule(device: torch.device) -> tuple[str, str]:
    size = 128 if device.type == "cuda" else 16
    inputs, kernel = self_check.delta_rule_inputs(size, size, BF16), self_check.on_segments(forked_delta_rule)
    formula = _each_alone(_delta_rule_formula)
    if fault := triton_fault(device):
        with torch.no_grad():
            got = kernel(*(each.to(device) for each in inputs)).cpu()
            wanted = formula(*(each.double() for each in inputs))
        verdict, detail = _judge([float((got - wanted).norm() / wanted.norm())])
        detail = f"forward pass only: {detail}. Training is refused: {fault}"
        return NOTE if verdict == OK else verdict, detail

    def exact(*tensors: Tensor) -> Tensor:
        return formula(*(tensor.to(device) for tensor in tensors))

    verdict, detail = _judge([self_check.relative_error(kernel, exact, inputs, device, torch.float64)])
    fused = device.type == "cuda" and fla_kernel()
    return verdict, f"{'flash-linear-attention' if fused else 'the slow PyTorch form'}: {detail}"


def _fusion(name: str, device: torch.device) -> tuple[str, str]:
    if device.type != "cuda" or (name == "rope" and not self_check.rope_utils.fused_apply_rotary_pos_emb):
        return NOTE, "not used without " + ("Transformer Engine" if name == "rope" else "a GPU")
    return _judge([self_check.fusion_error(name, BF16, device)])


def _judge(errors: list[float]) -> tuple[str, str]:
    worst = float(torch.tensor(errors).max())  # Python's max() could drop a NaN
    return OK if worst < self_check.tolerance(BF16) else FAILED, f"largest relative error {worst:.1e}"


def _each_alone(formula: Callable[..., tuple[Tensor, object]]) -> Callable[..., Tensor]:
    """Apply a formula to each prompt, and to each response with its prompt's keys or state."""

    def apply(*tensors: Tensor) -> Tensor:
        segments = Segments(self_check.PROMPTS, self_check.RESPONSES, torch.device("cpu"))
        pieces = list(zip(*(tensor.split(segments.all.lengths) for tensor in tensors), strict=True))
        prompts, responses = pieces[: len(self_check.PROMPTS)], pieces[len(self_check.PROMPTS) :]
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
