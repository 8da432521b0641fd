"""A row of the doctor's table, and how a group of checks runs in a process of its own."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from threading import Timer
from typing import NamedTuple

from megatron_opdv.distributed.background import showing_progress

OK, NOTE, FAILED = "ok", "note", "FAILED"
_MARK = "opdv-doctor-row "


class Finding(NamedTuple):
    check: str
    verdict: str
    detail: str


def guarded(name: str, check: Callable[[], tuple[str, str]]) -> Finding:
    try:
        return Finding(name, *check())
    except Exception as error:  # whatever went wrong is the finding
        return Finding(name, FAILED, f"{type(error).__name__}: {error}"[:600])


def send(rows: Iterable[Finding]) -> None:
    """The child's side of `in_subprocess`."""
    for row in rows:
        if os.environ.get("RANK", "0") == "0":
            print(f"\n{_MARK}{json.dumps(row)}", flush=True)


def in_subprocess(name: str, arguments: list[str], seconds: float) -> Iterator[Finding]:
    """Runs `python ARGUMENTS` and yields its rows as they come. A crash or a hang adds a failed row."""
    if seconds <= 0:
        yield Finding(name, FAILED, "not run: the time was up; raise --minutes")
        return
    # Transformer Engine would round float32 products to TF32, and transformers would not.
    environment = os.environ | {"NVIDIA_TF32_OVERRIDE": "0"}
    progress = showing_progress(f"Checking {name}", partial(print, file=sys.stderr, flush=True))
    with tempfile.TemporaryFile("w+", errors="replace") as errors, progress:
        child = subprocess.Popen(
            [sys.executable, *arguments],
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            errors="replace",
            env=environment,
            start_new_session=True,
        )

        def kill() -> None:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)

        timer = Timer(seconds, kill)
        timer.start()
        try:
            for line in child.stdout or ():
                if line.startswith(_MARK):
                    yield Finding(*json.loads(line.removeprefix(_MARK)))
            status, late = child.wait(), timer.finished.is_set()
        finally:
            timer.cancel()
            kill()
        errors.seek(0)
        said = [line for line in errors.read().splitlines() if line.strip()]
    if status and late:
        yield Finding(name, FAILED, f"stopped unfinished after {seconds:.0f} s; raise --minutes")
    elif status:
        cause = next((line for line in said if "Error: " in line), said[-1] if said else "")
        yield Finding(name, FAILED, f"exit status {status}: {cause[:600]}")
