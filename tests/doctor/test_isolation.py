"""A group of the doctor's checks in a process of its own."""

import time

from megatron_opdv.doctor.isolation import run_in_subprocess

SENDS_ONE_FINDING = """
import signal
from megatron_opdv.doctor.findings import OK, Finding
from megatron_opdv.doctor.isolation import send_findings
print("noise", end="")
send_findings([Finding("a", OK, "b")])
"""


def run_group(last_line, timeout):
    """The findings of a group that sends one, and then runs `last_line`."""
    return run_in_subprocess("group", ["-c", SENDS_ONE_FINDING + last_line], timeout)


def test_a_group_that_crashes_or_hangs_keeps_its_rows_and_fails():
    first, crash = run_group("raise OSError('out of memory')", 60)
    assert first == ("a", "ok", "b")
    assert crash == ("group", "FAILED", "exit status 1: OSError: out of memory")

    started = time.monotonic()
    hanging = run_group("signal.pause()", 5)
    assert next(hanging) == first and time.monotonic() < started + 5
    assert [row[:2] for row in hanging] == [("group", "FAILED")]
    assert [row.verdict for row in run_group("", 0)] == ["FAILED"]
