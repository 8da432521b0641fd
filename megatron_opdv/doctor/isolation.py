"""Runs a group of checks in a process of its own, so that a crash or a hang costs only that group."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from threading import Timer

from megatron_opdv.distributed.background import showing_progress
from megatron_opdv.doctor.findings import FAILED, Finding

_FINDING_PREFIX = "opdv-doctor-row "  # tells a finding from whatever else the child prints


def send_findings(findings: Iterable[Finding]) -> None:
    """In the child process, print each finding for `run_in_subprocess` to read. Only rank 0 prints."""
    for finding in findings:
        if os.environ.get("RANK", "0") == "0":
            print(f"\n{_FINDING_PREFIX}{json.dumps(finding)}", flush=True)


def run_in_subprocess(name: str, arguments: list[str], timeout: float) -> Iterator[Finding]:
    """Run `python ARGUMENTS`, and yield the findings that it sends as they come.

    Args:
        name: The group's name, for the progress line and for the FAILED finding that a crash or a hang adds.
        arguments: Python's arguments.
        timeout: The seconds after which the child, and all that it started, is killed.
    """
    if timeout <= 0:
        yield Finding(name, FAILED, "not run: the time was up; raise --minutes")
        return

    # Transformer Engine would round float32 products to TF32, and transformers would not.
    environment = os.environ | {"NVIDIA_TF32_OVERRIDE": "0"}
    progress = showing_progress(f"Checking {name}", partial(print, file=sys.stderr, flush=True))
    with tempfile.TemporaryFile("w+", errors="replace") as stderr_file, progress:
        child = subprocess.Popen(
            [sys.executable, *arguments],
            stdout=subprocess.PIPE,
            stderr=stderr_file,
            text=True,
            errors="replace",
            env=environment,
            start_new_session=True,
        )
        assert child.stdout
        timer = Timer(timeout, _kill_process_group, [child.pid])
        timer.start()
        try:
            for line in child.stdout:
                if line.startswith(_FINDING_PREFIX):
                    fields = json.loads(line.removeprefix(_FINDING_PREFIX))
                    yield Finding(*fields)
            status = child.wait()
            timed_out = timer.finished.is_set()
        finally:
            timer.cancel()
            _kill_process_group(child.pid)
        stderr_file.seek(0)
        stderr = stderr_file.read()

    if status and timed_out:
        yield Finding(name, FAILED, f"stopped unfinished after {timeout:.0f} s; raise --minutes")
    elif status:
        yield Finding(name, FAILED, f"exit status {status}: {_cause_of_crash(stderr)[:600]}")


def _kill_process_group(leader: int) -> None:
    """Kill the process `leader` and all that it started, if any of them still runs."""
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def _cause_of_crash(stderr: str) -> str:
    """The first line of `stderr` that names an exception, or else the last that is not blank."""
    lines = [line for line in stderr.splitlines() if line.strip()]
    for line in lines:
        if "Error: " in line:
            return line
    return lines[-1] if lines else ""
