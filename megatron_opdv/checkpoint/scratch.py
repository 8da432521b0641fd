"""A hidden folder for a model that is being exported. It goes away however its process ends."""

import fcntl
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_PREFIX = ".export-"
_NAME = re.compile(r"\.export-[a-z0-9_]{8}")
# `read` returns when our end of the pipe closes, which it does after kill -9 too.
_REMOVE_AFTER_US = 'trap "" HUP INT TERM; read -r _; rm -rf -- "$0"'


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yield a new folder in `parent`, after removing those that a crash of the machine has left there."""
    _remove_abandoned(parent)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    with ExitStack() as stack:
        command = ["/bin/sh", "-c", _REMOVE_AFTER_US, str(folder.absolute())]
        stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True))
        with suppress(OSError):  # some cluster file systems have no locks
            stack.enter_context(_locked(folder))
        yield folder


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):  # it is in use, or not ours to remove
            names = [path.name for path in folder.iterdir()]
            ours = all(name in ("hf", "model") or _NAME.fullmatch(name) for name in names)
            # An empty one may have been made a moment ago, and not be locked yet.
            if _NAME.fullmatch(folder.name) and names and ours:
                with _locked(folder):
                    shutil.rmtree(folder)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
