"""What a check finds: one row of the doctor's table."""

from collections.abc import Callable
from typing import NamedTuple

OK = "ok"
NOTE = "note"  # worth knowing, such as a missing optional package or a missed goal for speed
FAILED = "FAILED"

type CheckResult = tuple[str, str]  # the verdict and the detail of a Finding


class Finding(NamedTuple):
    """One row of the table."""

    check: str  # what was checked
    verdict: str  # OK, NOTE or FAILED
    detail: str  # what was measured, or what went wrong


def guarded(name: str, check: Callable[[], CheckResult]) -> Finding:
    """Run `check`, and return its result under `name`. An exception becomes a FAILED finding."""
    try:
        verdict, detail = check()
    except Exception as error:  # whatever went wrong is the finding
        message = f"{type(error).__name__}: {error}"
        return Finding(name, FAILED, message[:600])
    return Finding(name, verdict, detail)
