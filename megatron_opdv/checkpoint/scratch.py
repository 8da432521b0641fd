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
_OUR_CONTENTS = ("hf", "model", "peft")  # the names that callers give to what they put in it
# `read` returns when our end of the pipe closes, which it does after kill -9 too.
_REMOVE_WHEN_PIPE_CLOSES = 'trap "" HUP INT TERM; read -r _; rm -rf -- "$0"'


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yield a new hidden folder in `parent`. A shell process deletes it when the block or our process ends.

    Scratch folders that a crash of the whole machine has left in `parent` are deleted first.
    """
    _remove_abandoned(parent)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    command = ["/bin/sh", "-c", _REMOVE_WHEN_PIPE_CLOSES, str(folder.absolute())]
    with ExitStack() as stack:
        remover = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        stack.enter_context(remover)
        with suppress(OSError):  # some cluster file systems have no locks
            stack.enter_context(_locked(folder))
        yield folder


def _remove_abandoned(parent: Path) -> None:
    """Delete the scratch folders in `parent` that no process has locked."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):  # it is in use, or not ours to remove
            if _is_filled_scratch_folder(folder):
                with _locked(folder):
                    shutil.rmtree(folder)


def _is_filled_scratch_folder(folder: Path) -> bool:
    """Return whether a folder is a non-empty scratch folder of ours, by its name and contents."""
    if not _NAME.fullmatch(folder.name):
        return False
    names = [path.name for path in folder.iterdir()]
    if not names:  # it may have been made a moment ago, and not be locked yet
        return False
    return all(name in _OUR_CONTENTS or _NAME.fullmatch(name) for name in names)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Hold a lock on the folder. Raise OSError at once if another process has it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
