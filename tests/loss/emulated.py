"""Builds the kernels for the CPU, and makes the loss use them as it would on a GPU.

`python -m tests.loss.emulated SUITE LIBRARY...` runs a suite on each library, in a process of its own,
and prints each one's exit status.
"""

import os
import subprocess
import sys
import traceback
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch

from megatron_opdv.loss import objectives, products
from megatron_opdv.loss.build import SOURCES
from megatron_opdv.loss.kernels import Kernels
from megatron_opdv.loss.paths import check_kernels
from megatron_opdv.verify.loss_accuracy import Case, failures, measure, standard_cases
from tests.loss.cases import random_cases

# The fibers switch stacks behind the sanitizer's back, so it watches heap and shared memory only.
SANITIZERS = [
    "-fsanitize=address,undefined",
    "-fno-sanitize-recover=all",
    "--param=asan-stack=0",
    "-fsanitize-sections=shared_memory",
]


def build(output, *flags, sources=SOURCES):
    """Compile the CUDA sources with g++ and the headers of emulation/, and return the library's path."""
    command = ["g++", "-x", "c++", "-std=c++20", "-shared", "-fPIC"]
    command += ["-fno-strict-aliasing", "-fno-gnu-unique", "-U_FORTIFY_SOURCE"]
    command += ["-I", Path(__file__).parent / "emulation", *flags]
    subprocess.run([*command, sources / "library.cu", "-o", output], check=True)
    return output


def run_sanitized(suite, *libraries):
    """Run a suite on each library, under the sanitizers. Return the exit statuses, and all of stderr."""
    runtimes = []
    for name in ("libasan.so", "libstdc++.so"):
        path = subprocess.check_output(["g++", f"-print-file-name={name}"], text=True)
        runtimes.append(path.strip())
    environment = os.environ | {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    command = [sys.executable, "-m", "tests.loss.emulated", suite, *libraries]
    process = subprocess.run(
        command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    statuses = [int(status) for status in process.stdout.split()]
    return statuses, process.stderr


@contextmanager
def widening_products(adding=True):
    """Stands in for cuBLAS's 16-bit products with float32 results, behind torch's own signatures."""

    def mm(left, right, out_dtype):
        assert left.dtype == right.dtype != out_dtype == torch.float32
        return left.float() @ right.float()

    def mm_out(left, right, out_dtype, *, out):
        return out.copy_(mm(left, right, out_dtype))

    def addmm_out(start, left, right, out_dtype, *, beta=1, alpha=1, out):
        return out.copy_(beta * start + alpha * mm(left, right, out_dtype))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("mm.dtype", mm, "CPU")
        library.impl("mm.dtype_out", mm_out, "CPU")
        if adding:
            library.impl("addmm.dtype_out", addmm_out, "CPU")
        products._supports_float32_output.cache_clear()
        try:
            assert products.operand_dtype(torch.device("cpu"), torch.bfloat16) == torch.bfloat16
            yield
        finally:
            products._supports_float32_output.cache_clear()


@contextmanager
def as_on_a_gpu(library):
    """Make the loss use the kernels of `library`, and 16-bit products. Yields the kernels."""
    kernels = Kernels(library)
    with mock.patch.object(objectives, "ops_for", lambda device: kernels), widening_products():
        yield kernels


def run_suite(suite, library):
    """Check the kernels against float64: on two cases, or if `suite` is "all" on many."""
    cases = [Case(5003, 5, size=37, dtype=torch.bfloat16, loss="scored"), Case(9000, rows="tied")]
    if suite == "all":
        cases += standard_cases() + random_cases(40)
    with as_on_a_gpu(library) as kernels:
        for case in cases:
            wrong = failures(case, measure(case))
            assert not wrong, wrong
        check_kernels(kernels, torch.device("cpu"))


def run_suite_in_a_child(suite, library):
    """Run a suite in a forked process, which a sanitizer may abort, and return its exit status."""
    child = os.fork()
    if child == 0:
        try:
            run_suite(suite, library)
        except Exception:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    _, wait_status = os.waitpid(child, 0)
    return os.waitstatus_to_exitcode(wait_status)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for library in sys.argv[2:]:
        print(run_suite_in_a_child(sys.argv[1], library), flush=True)
