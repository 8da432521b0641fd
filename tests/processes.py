"""Starts the trainer in real processes. Importing is slow, so most are forked from one that has done it."""

import json
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[1]


def torchrun(processes, *arguments):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        f"--nproc-per-node={processes}",
    ]
    return [*launcher, *map(str, arguments)]


def run(command, status=0, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=1200, **{"cwd": ROOT} | options)
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-6000:]
    return done


def train_each(processes, commands, folder):
    """Run every command under one torchrun; return each one's error message, or None."""
    (folder / "commands.json").write_text(json.dumps([list(map(str, command)) for command in commands]))
    Forked(folder, ranks=processes, script=ROOT / "tests/training/worker.py").ends()
    return json.loads((folder / "errors.json").read_text())


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def _command(arguments, ranks, script, log, limit_bytes):
    from torch.distributed.run import main as launch

    from megatron_opdv.cli import main

    with Path(log).open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    if limit_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit_bytes, limit_bytes))
    if not ranks:
        sys.exit(main(arguments))
    options = "--standalone", f"--nproc-per-node={ranks}", "--start-method=fork", "--run-path"
    launch([*options, "--", str(script), *arguments])


class Forked:
    """`opdv ARGUMENTS`; or with `ranks`, `torchrun SCRIPT ARGUMENTS`."""

    def __init__(self, *arguments, ranks=0, script=ROOT / "pretrain_opdv.py", limit_bytes=None):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["tests.preloaded"])
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = context.Process(
            target=_command, args=([*map(str, arguments)], ranks, script, self._log.name, limit_bytes)
        )
        with mock.patch.dict(os.environ, PYTHONPATH=str(ROOT)):
            self.process.start()

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def result(self):
        """The exit status and the output."""
        self.process.join(1200)
        self.process.kill()
        return self.process.exitcode, self.output

    def ends(self, status=0):
        got, output = self.result()
        assert got == status and "Traceback" not in output, output
        return output

    def wait_for(self, condition):
        while not condition():
            assert self.process.is_alive(), self.output
            time.sleep(0.002)
