"""The checks of `opdv doctor`. Each gives a row of its table, and none stops the others."""

import importlib.metadata
import importlib.util
import json
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from megatron_opdv.bench import accuracy
from megatron_opdv.loss import describe_path, topk_jsd
from megatron_opdv.loss.build import find_nvcc
from megatron_opdv.loss.kernels import Kernels
from megatron_opdv.loss.paths import steps_for

OK, NOTE, FAILED = "ok", "note", "FAILED"
FAMILIES = ("smolvlm", "qwen3_vl", "qwen3_5")
PARITY_TOLERANCE = 1e-4
PACKAGES = {
    "megatron-core": "needed to train",
    "transformers": "needed to train",
    "transformer-engine": "Megatron's own layers are used",
    "apex": "optional",
    "flash-linear-attention": "optional, for Qwen3.5",
    "vllm": "it may live in an environment of its own",
}


class Row(NamedTuple):
    check: str
    verdict: str
    detail: str


def guarded(name: str, check: Callable[[], tuple[str, str]]) -> Row:
    try:
        return Row(name, *check())
    except Exception as error:  # whatever went wrong is the finding
        return Row(name, FAILED, f"{type(error).__name__}: {error}")


def machine() -> Iterator[Row]:
    yield Row("Python", OK, f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    cores = f"{os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}"
    yield Row(
        "CPU",
        OK,
        f"{cores}; {memory:.0f} GiB of memory; {shutil.disk_usage('.').free / 2**30:.0f} GiB free here",
    )
    yield Row("torch", OK, f"{torch.__version__}, built for CUDA {torch.version.cuda or 'none'}")
    gpus = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    names = "; ".join(f"{g.name}, sm_{g.major}{g.minor}, {g.total_memory / 2**30:.0f} GiB" for g in gpus)
    yield Row("GPU", OK if gpus else NOTE, names or "none: training runs on the CPU")
    backend = "nccl" if gpus else "gloo"
    yield Row("collectives", OK if torch.distributed.is_backend_available(backend) else FAILED, backend)
    nvcc = find_nvcc()
    yield Row("nvcc", OK if nvcc else NOTE, nvcc or "not found; only building the CUDA kernels needs it")
    for package, without in PACKAGES.items():
        try:
            yield Row(package, OK, importlib.metadata.version(package))
        except importlib.metadata.PackageNotFoundError:
            yield Row(package, NOTE, f"not installed: {without}")


def loss_checks(device: torch.device, full: bool) -> Iterator[Row]:
    def path() -> tuple[str, str]:
        as_meant = device.type != "cuda" or isinstance(steps_for(device), Kernels)
        return OK if as_meant else FAILED if full else NOTE, describe_path(device)

    yield guarded("loss path", path)
    cases = accuracy.standard_cases() if full else [accuracy.Case(dtype=dtype) for dtype in accuracy.DTYPES]
    if full and device.type == "cuda":  # enough rows to fill the GPU; the padding makes for several chunks
        cases.append(accuracy.Case(49280, 2**19, 1500, rows="tied", dtype=torch.bfloat16, main_grad=True))
    for dtype in accuracy.DTYPES:
        own = [case for case in cases if case.dtype == dtype]
        yield guarded(
            f"loss against float64, {str(dtype).removeprefix('torch.')}", partial(_accuracy, own, device)
        )
    if full:
        yield guarded("loss repeats", partial(_repeats, device))


def _accuracy(cases: list[accuracy.Case], device: torch.device) -> tuple[str, str]:
    measured = [(case, accuracy.measure(case, device)) for case in cases]
    wrong = [failure for case, errors in measured for failure in accuracy.failures(case, errors)]
    if wrong:
        return FAILED, f"{len(wrong)} wrong, first: {wrong[0]}"
    worst = max(max(errors.values()) for _, errors in measured)
    return OK, f"{len(cases)} case(s), largest relative error {worst:.1e}"


def _repeats(device: torch.device) -> tuple[str, str]:
    """Races show on a busy GPU, so there this runs many rows, and on a stream of its own too."""
    gpu = device.type == "cuda"
    case = accuracy.Case(151936, tokens=3000 if gpu else 6, size=64, rows="rising", dtype=torch.bfloat16)
    inputs = [tensor.to(device) for tensor in accuracy.draw_inputs(case)[:5]]

    def run() -> list[torch.Tensor]:
        student = [tensor.clone().requires_grad_() for tensor in inputs[:2]]
        loss = topk_jsd(student[0], student[1], *inputs[2:])
        return [result.cpu() for result in (loss.detach(), *torch.autograd.grad(loss, student))]

    first, others = run(), [run(), run()]
    if not all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True)):
        return FAILED, "the same input gave different bits"
    if gpu:
        with torch.cuda.stream(torch.cuda.Stream(device)):  # cuBLAS promises the same bits on one stream only
            if any(
                (a - b).float().norm() > 0.01 * a.float().norm() for a, b in zip(first, run(), strict=True)
            ):
                return FAILED, "the result differs on another stream"
    return OK, "three runs gave the same bits"


def model_checks() -> Iterator[Row]:
    missing = [name for name in ("megatron", "transformers") if importlib.util.find_spec(name) is None]
    if missing:
        yield Row("training steps", NOTE, f"not run without {' and '.join(missing)}")
        return
    for family in FAMILIES:
        yield guarded(f"{family} step against transformers", partial(_parity, family))
        yield guarded(f"{family} step speed", partial(_speed, family))


def _last_json(*arguments: str) -> dict[str, Any]:
    """Megatron's process groups are global, so each step gets a process of its own."""
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=1800)
    if done.returncode:
        raise RuntimeError(f"exit status {done.returncode}: {done.stderr.strip().rpartition(chr(10))[2]}")
    return json.loads(done.stdout.splitlines()[-1])


def _parity(family: str) -> tuple[str, str]:
    errors = _last_json("-m", "megatron_opdv.bench.parity", family)
    wrong = [f"{name} {error:.1e}" for name, error in errors.items() if not error <= PARITY_TOLERANCE]
    if wrong:
        return FAILED, f"relative error above {PARITY_TOLERANCE}: {', '.join(wrong[:5])}"
    return OK, f"largest relative error {max(errors.values()):.1e}"


def _speed(family: str) -> tuple[str, str]:
    opdv = "import sys, megatron_opdv.cli; sys.exit(megatron_opdv.cli.main())"
    times = _last_json("-c", opdv, "bench", "step", "--family", family, "--json")
    return (
        OK,
        f"{times['ours_s']:.2f} s against {times['plain_s']:.2f} s in transformers: {times['speedup']:.1f}×",
    )
