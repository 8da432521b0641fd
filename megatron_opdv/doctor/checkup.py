"""The checks of the machine and the loss, which need only torch, and the order in which all checks run."""

import importlib.metadata
import importlib.util
import os
import platform
import shutil
import time
from collections.abc import Iterator
from functools import partial

import torch

from megatron_opdv.bench import loss
from megatron_opdv.doctor.findings import FAILED, NOTE, OK, Finding, guarded, in_subprocess
from megatron_opdv.errors import UserError
from megatron_opdv.gpu import has_gpu
from megatron_opdv.loss import describe_path, topk_jsd
from megatron_opdv.loss.build import find_nvcc
from megatron_opdv.loss.kernels import Kernels
from megatron_opdv.loss.paths import ops_for
from megatron_opdv.verify import loss_accuracy
from megatron_opdv.verify.loss_accuracy import DTYPES, Case

PACKAGES = {
    "megatron-core": "needed to train",
    "transformers": "needed to train",
    "transformer-engine": "Megatron's own layers are used",
    "apex": "optional",
    "triton": "without it a GPU runs every layer uncompiled",
    "flash-attn-4": "optional; Hopper and later cards then use cuDNN's attention",
    "fla-core": "flash-linear-attention, without which Qwen3.5 is slow",
    "vllm": "it may live in an environment of its own",
}


def machine() -> Iterator[Finding]:
    yield Finding("Python", OK, f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    cores = f"{os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}"
    disk = shutil.disk_usage(".").free / 2**30
    yield Finding("CPU", OK, f"{cores}; {memory:.0f} GiB of memory; {disk:.0f} GiB free here")
    yield Finding("torch", OK, f"{torch.__version__}, built for CUDA {torch.version.cuda or 'none'}")
    gpus = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    names = "; ".join(f"{g.name}, sm_{g.major}{g.minor}, {g.total_memory / 2**30:.0f} GiB" for g in gpus)
    try:
        yield Finding("GPU", OK if has_gpu() else NOTE, names or "none: training runs on the CPU")
    except UserError as error:
        yield Finding("GPU", FAILED, str(error))
    backend = "nccl" if gpus else "gloo"
    yield Finding("collectives", OK if torch.distributed.is_backend_available(backend) else FAILED, backend)
    nvcc = find_nvcc()
    yield Finding("nvcc", OK if nvcc else NOTE, nvcc or "not found; only building the CUDA kernels needs it")
    for package, without in PACKAGES.items():
        try:
            yield Finding(package, OK, importlib.metadata.version(package))
        except importlib.metadata.PackageNotFoundError:
            yield Finding(package, NOTE, f"not installed: {without}")


def loss_checks(device: torch.device, full: bool) -> Iterator[Finding]:
    def path() -> tuple[str, str]:
        as_meant = device.type != "cuda" or isinstance(ops_for(device), Kernels)
        return OK if as_meant else FAILED if full else NOTE, describe_path(device)

    yield guarded("loss path", path)
    cases = loss_accuracy.standard_cases() if full else [Case(dtype=dtype) for dtype in DTYPES]
    if full and device.type == "cuda":  # enough rows to fill the GPU; the padding makes for several chunks
        cases.append(Case(49280, 2**19, 1500, rows="tied", dtype=torch.bfloat16, main_grad=True))
    for dtype in DTYPES:
        name = f"loss against float64, {str(dtype).removeprefix('torch.')}"
        yield guarded(name, partial(_accuracy, [case for case in cases if case.dtype == dtype], device))
    if full:
        yield guarded("loss repeats", partial(_repeats, device))


def _accuracy(cases: list[Case], device: torch.device) -> tuple[str, str]:
    measured = [(case, loss_accuracy.measure(case, device)) for case in cases]
    wrong = [failure for case, errors in measured for failure in loss_accuracy.failures(case, errors)]
    if wrong:
        return FAILED, f"{len(wrong)} wrong, first: {wrong[0]}"
    worst = max(max(errors.values()) for _, errors in measured)
    return OK, f"{len(cases)} case(s), largest relative error {worst:.1e}"


def _repeats(device: torch.device) -> tuple[str, str]:
    """Looks for races. They show under load, so a GPU gets many rows, and a second stream too."""
    gpu = device.type == "cuda"
    case = Case(151936, tokens=3000 if gpu else 6, size=64, rows="rising", dtype=torch.bfloat16)
    inputs = [tensor.to(device) for tensor in loss_accuracy.draw_inputs(case)[:5]]

    def run() -> list[torch.Tensor]:
        student = [tensor.clone().requires_grad_() for tensor in inputs[:2]]
        loss = topk_jsd(student[0], student[1], *inputs[2:])
        return [result.cpu() for result in (loss.detach(), *torch.autograd.grad(loss, student))]

    first, others = run(), [run(), run()]
    if not all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True)):
        return FAILED, "the same input gave different bits"
    if gpu:
        with torch.cuda.stream(torch.cuda.Stream(device)):  # cuBLAS promises the same bits on one stream only
            pairs = zip(first, run(), strict=True)
            if any((a - b).float().norm() > 0.01 * a.float().norm() for a, b in pairs):
                return FAILED, "the result differs on another stream"
    return OK, "three runs gave the same bits"


def loss_floor() -> Iterator[Finding]:
    small = [] if torch.cuda.is_available() else ["--tokens=64", "--hidden-size=64"]
    report = loss.run(loss.parse(["--peers", "eager", *small]))
    times = {name: result["seconds"] for name, result in report["results"].items()}
    ratio = times["ours"] / times["floor"]
    detail = f"{1000 * times['ours']:.1f} ms, {ratio:.2f}× them (the goal on a GPU is 1.15×)"
    detail += f"; eager takes {times['eager'] / times['ours']:.1f}× as long" if "eager" in times else ""
    verdict = OK if ratio <= 1.15 else NOTE
    yield Finding("loss against its matrix products", verdict, f"{report['setting']}: {detail}")


def whole_loss() -> Iterator[Finding]:
    return loss_checks(torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu"), True)


def all_checks(loss_only: bool, minutes: float) -> Iterator[Finding]:
    """Every group of checks, the most important first, each in its own process."""
    deadline = time.monotonic() + 60 * minutes

    def group(name: str, function: str, *launcher: str) -> Iterator[Finding]:
        left = min(deadline - time.monotonic(), 30 * minutes)  # at most half of the whole time
        return in_subprocess(name, [*launcher, "-m", "megatron_opdv.doctor", function], left)

    yield from group("the loss", "checkup.whole_loss")
    missing = [name for name in ("megatron", "transformers") if importlib.util.find_spec(name) is None]
    if missing and not loss_only:
        yield Finding("training steps", FAILED, f"not run without {' and '.join(missing)}; see docs/gpu.md")
    if missing or loss_only:
        yield from group("the loss's speed", "checkup.loss_floor")
        return
    yield from group("attention", "kernels.attention")
    for row in group("the other kernels", "kernels.others"):
        if "OPDV_FLA=0" in row.detail:
            os.environ["OPDV_FLA"] = "0"  # so that later checks still try Qwen3.5, without that kernel
        yield row
    yield from group("steps in bf16", "steps.in_bf16")
    yield from group("the loss's speed", "checkup.loss_floor")
    yield from group("the full-size step", "full_size.step")
    yield from group("steps in float32", "steps.in_float32")
    yield from group("the sampler's speed", "full_size.sampler")
    cards = torch.cuda.device_count() or 2  # a CPU rehearses with two processes
    if cards == 1:
        yield Finding("more ranks", NOTE, "not run: there is one GPU")
    for ranks in (each for each in (2, 4) if each <= cards):
        launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
        yield from group(f"{ranks} ranks", "steps.in_ranks", *launcher, f"--nproc-per-node={ranks}")
