"""The checks of the loss: its path, its accuracy, whether it repeats, and its speed. They need only torch.

The loss's "path" is the implementation that runs: our CUDA kernels, or PyTorch. A `Case` describes one set
of random inputs; its `rows` names how each token's logits are distributed.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from megatron_opdv.bench import loss as loss_benchmark
from megatron_opdv.doctor.findings import FAILED, NOTE, OK, CheckResult, Finding, guarded
from megatron_opdv.loss import describe_path, topk_jsd
from megatron_opdv.loss.kernels import Kernels
from megatron_opdv.loss.paths import ops_for
from megatron_opdv.verify import loss_accuracy
from megatron_opdv.verify.loss_accuracy import DTYPES, Case

_SPEED_GOAL = 1.15  # the loss's time over that of its bare matrix products


def quick_checks() -> Iterator[Finding]:
    """Say whether the loss runs as CUDA kernels or in PyTorch, and check one small case of each dtype."""
    device = _device()
    yield guarded("loss path", partial(_check_path, device, verdict_without_kernels=NOTE))
    yield from _accuracy_by_dtype([Case(dtype=dtype) for dtype in DTYPES], device)


def full_checks() -> Iterator[Finding]:
    """Require the CUDA kernels on a GPU, compare all standard cases with float64, and look for races."""
    device = _device()
    yield guarded("loss path", partial(_check_path, device, verdict_without_kernels=FAILED))
    cases = loss_accuracy.standard_cases()
    if device.type == "cuda":  # enough rows to fill the GPU; the padding makes for several chunks
        cases.append(
            Case(vocab=49280, padding=2**19, tokens=1500, rows="tied", dtype=torch.bfloat16, main_grad=True)
        )
    yield from _accuracy_by_dtype(cases, device)
    yield guarded("loss repeats", partial(_check_repeats, device))


def speed() -> Iterator[Finding]:
    """Time the loss beside its bare matrix products and the eager formula. A CPU gets a small problem."""
    flags = ["--peers", "eager"]
    if not torch.cuda.is_available():
        flags += ["--tokens=64", "--hidden-size=64"]
    report = loss_benchmark.run(loss_benchmark.parse(flags))
    seconds = {name: result["seconds"] for name, result in report["results"].items()}

    ours = seconds["ours"]
    ratio = ours / seconds["floor"]  # the floor is the time of the bare matrix products
    detail = f"{1000 * ours:.1f} ms, {ratio:.2f}× them (the goal on a GPU is {_SPEED_GOAL}×)"
    if "eager" in seconds:
        detail += f"; eager takes {seconds['eager'] / ours:.1f}× as long"
    verdict = OK if ratio <= _SPEED_GOAL else NOTE
    yield Finding("loss against its matrix products", verdict, f"{report['setting']}: {detail}")


def _device() -> torch.device:
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def _check_path(device: torch.device, verdict_without_kernels: str) -> CheckResult:
    """Return OK, or `verdict_without_kernels` if `device` is a GPU whose loss has fallen back to PyTorch."""
    fell_back = device.type == "cuda" and not isinstance(ops_for(device), Kernels)
    verdict = verdict_without_kernels if fell_back else OK
    return verdict, describe_path(device)


def _accuracy_by_dtype(cases: list[Case], device: torch.device) -> Iterator[Finding]:
    """One finding for each of DTYPES, over the `cases` of that type."""
    for dtype in DTYPES:
        dtype_name = str(dtype).removeprefix("torch.")
        own_cases = [case for case in cases if case.dtype == dtype]
        yield guarded(f"loss against float64, {dtype_name}", partial(_check_accuracy, own_cases, device))


def _check_accuracy(cases: list[Case], device: torch.device) -> CheckResult:
    """Compare the loss and its gradients with the float64 formula, on each case."""
    failures = []
    errors = []
    for case in cases:
        case_errors = loss_accuracy.measure(case, device)
        failures += loss_accuracy.failures(case, case_errors)
        errors += list(case_errors.values())
    if failures:
        return FAILED, f"{len(failures)} wrong, first: {failures[0]}"
    return OK, f"{len(cases)} case(s), largest relative error {max(errors):.1e}"


def _check_repeats(device: torch.device) -> CheckResult:
    """Look for races: three runs of the loss on one input must give the same bits, gradients included.

    Races show under load, so a GPU gets many tokens. It also gets a fourth run on another CUDA stream,
    which must agree within 1%.
    """
    on_gpu = device.type == "cuda"
    case = Case(vocab=151936, tokens=3000 if on_gpu else 6, size=64, rows="rising", dtype=torch.bfloat16)
    inputs = [tensor.to(device) for tensor in loss_accuracy.draw_inputs(case)[:5]]  # all but the token ids

    first = _loss_and_gradients(*inputs)
    for _ in range(2):
        for expected, result in zip(first, _loss_and_gradients(*inputs), strict=True):
            if not torch.equal(expected, result):
                return FAILED, "the same input gave different bits"

    if on_gpu:
        with torch.cuda.stream(torch.cuda.Stream(device)):  # cuBLAS promises the same bits on one stream only
            on_other_stream = _loss_and_gradients(*inputs)
        for expected, result in zip(first, on_other_stream, strict=True):
            distance = (expected - result).float().norm()
            if distance > 0.01 * expected.float().norm():
                return FAILED, "the result differs on another stream"
    return OK, "three runs gave the same bits"


def _loss_and_gradients(hidden: Tensor, weight: Tensor, *other_inputs: Tensor) -> list[Tensor]:
    """`topk_jsd` of the arguments, and its gradients in the first two, all on the CPU."""
    hidden = hidden.clone().requires_grad_()
    weight = weight.clone().requires_grad_()
    loss = topk_jsd(hidden, weight, *other_inputs)
    hidden_grad, weight_grad = torch.autograd.grad(loss, [hidden, weight])
    return [loss.detach().cpu(), hidden_grad.cpu(), weight_grad.cpu()]
