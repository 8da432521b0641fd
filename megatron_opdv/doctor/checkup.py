"""Which checks run, and in what order."""

import importlib.util
import os
import time
from collections.abc import Iterator
from itertools import chain

import torch

from megatron_opdv.doctor import loss
from megatron_opdv.doctor.findings import FAILED, NOTE, Finding
from megatron_opdv.doctor.isolation import run_in_subprocess
from megatron_opdv.doctor.machine import describe_machine
from megatron_opdv.errors import UserError
from megatron_opdv.gpu import has_gpu

_EXIT_SECONDS = 10  # kept back from the deadline, to finish the table and exit
_TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")


def run_checks(*, full: bool, require_gpu: bool, loss_only: bool, deadline: float) -> Iterator[Finding]:
    """Return the findings about this machine. Each check runs when its finding is asked for.

    Args:
        full: Whether to run every group of checks. If not, only the machine is listed and the loss is tried.
        require_gpu: Whether to refuse a machine with no GPU. If not, the checks run there on the CPU.
        loss_only: With `full`, whether to run only the groups that check the loss.
        deadline: With `full`, the `time.monotonic()` by which all groups must have stopped.

    Raises:
        UserError: At once, if a GPU is required and torch sees none.
    """
    if require_gpu and not has_gpu():
        raise UserError("--gpu: torch sees no GPU. Check `nvidia-smi`, or use --full to run on the CPU")
    checks = _all_groups(loss_only, deadline - _EXIT_SECONDS) if full else loss.quick_checks()
    return chain(describe_machine(), checks)


def _all_groups(loss_only: bool, deadline: float) -> Iterator[Finding]:
    """Run every group of checks, the most important first, each in a process of its own.

    A group may take half of the time that is left now, and must end by `deadline`, a `time.monotonic()`.
    With `loss_only`, or without Megatron or transformers, only the loss's two groups run.
    """
    group_timeout = (deadline - time.monotonic()) / 2  # so that one that hangs leaves time for the others

    def run_group(name: str, function: str, ranks: int = 1) -> Iterator[Finding]:
        """Yield the findings of `function`, a "MODULE.FUNCTION" of this package, run in `ranks` processes."""
        arguments = ["-m", "megatron_opdv.doctor", function]
        if ranks > 1:
            arguments = [*_TORCHRUN, f"--nproc-per-node={ranks}", *arguments]
        timeout = min(deadline - time.monotonic(), group_timeout)
        return run_in_subprocess(name, arguments, timeout)

    yield from run_group("the loss", "loss.full_checks")
    missing = [name for name in ("megatron", "transformers") if importlib.util.find_spec(name) is None]
    if missing and not loss_only:
        detail = f"not run without {' and '.join(missing)}; see docs/reference/gpu.md"
        yield Finding("training steps", FAILED, detail)
    if missing or loss_only:
        yield from run_group("the loss's speed", "loss.speed")
        return

    yield from run_group("attention", "kernels.attention")
    for finding in run_group("the other kernels", "kernels.others"):
        if "OPDV_FLA=0" in finding.detail:  # flash-linear-attention failed its check
            os.environ["OPDV_FLA"] = "0"  # so that later checks still try Qwen3.5, without that kernel
        yield finding
    yield from run_group("steps in bf16", "steps.in_bf16")
    yield from run_group("the loss's speed", "loss.speed")
    yield from run_group("the full-size step", "full_size.step")
    yield from run_group("steps in float32", "steps.in_float32")
    yield from run_group("the sampler's speed", "full_size.sampler")

    max_ranks = torch.cuda.device_count() or 2  # a CPU rehearses with two processes
    if max_ranks == 1:
        yield Finding("more ranks", NOTE, "not run: there is one GPU")
    for ranks in (2, 4):
        if ranks <= max_ranks:
            yield from run_group(f"{ranks} ranks", "steps.in_ranks", ranks)
