"""Starts the trainer in real processes. Importing is slow, so most are forked from one that has done it."""

import json
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[1]
TIMEOUT = 1200  # seconds
LOOPBACK = "127.0.0.1"


def torchrun(processes, *arguments):
    """The command line of a real torchrun on this machine."""
    launcher = [sys.executable, "-m", "torch.distributed.run"]
    return [*launcher, "--standalone", f"--nproc-per-node={processes}", *map(str, arguments)]


def run(command, status=0, **options):
    """Run a command from the repository's root, assert its exit status, and return the finished process."""
    options.setdefault("cwd", ROOT)
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, **options)
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-6000:]
    return done


def train_each(processes, commands, folder):
    """Run every command under one torchrun; return each one's error message, or None."""
    as_text = [list(map(str, command)) for command in commands]
    (folder / "commands.json").write_text(json.dumps(as_text))
    Forked(folder, ranks=processes, script=ROOT / "tests/training/worker.py").ends()
    return json.loads((folder / "errors.json").read_text())


def batched_runs(request, command_of):
    """For a module's fixture: return a function from a run to its folder, which trains it on first use.

    Starting processes is slow, so one launch trains all runs with as many `processes`. The runs are the
    `run` parameters of the module's selected tests that use this fixture.

    Args:
        request: The fixture's.
        command_of: From a run and its folder, to its command for `train_each`.
    """
    tmp_path_factory = request.getfixturevalue("tmp_path_factory")
    items = [item for item in request.session.items if item.module is request.module]
    selected = [item.callspec.params["run"] for item in items if request.fixturename in item.fixturenames]

    @cache
    def launch(processes):
        root = tmp_path_factory.mktemp(f"x{processes}")
        runs = dict.fromkeys(run for run in selected if run.processes == processes)
        folders = {run: root / str(index) for index, run in enumerate(runs)}
        commands = [command_of(run, folder) for run, folder in folders.items()]
        assert train_each(processes, commands, root) == [None] * len(commands)
        return folders

    return lambda run: launch(run.processes)[run]


def lines(path):
    """The records of a JSON Lines file."""
    return [json.loads(line) for line in path.read_text().splitlines()]


class Forked:
    """Starts `opdv ARGUMENTS`; or with `ranks`, `torchrun SCRIPT ARGUMENTS`.

    Args:
        limit_bytes: The largest file that it may write, to stand in for a full disk.
        environment: Variables to set in it. Otherwise it has those of the session's first such process.

    Attributes:
        process: The command, or the launcher of the ranks.
    """

    def __init__(
        self, *arguments, ranks=0, script=ROOT / "pretrain_opdv.py", limit_bytes=None, environment=None
    ):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self._store = _serve_store() if ranks else None
        options = {
            "arguments": list(map(str, arguments)),
            "ranks": ranks,
            "script": script,
            "store_port": self._store.port if ranks else None,
            "log": self._log.name,
            "limit_bytes": limit_bytes,
            "environment": environment or {},
        }
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["tests.preloaded"])
        self.process = context.Process(target=_run_in_child, kwargs=options)
        with mock.patch.dict(os.environ, PYTHONPATH=str(ROOT)):
            self.process.start()

    @property
    def output(self):
        """All that it has printed so far, to either stream."""
        return Path(self._log.name).read_text()

    def result(self):
        """Wait for it to end, and return the exit status and the output."""
        self.process.join(TIMEOUT)
        self.process.kill()
        return self.process.exitcode, self.output

    def ends(self, status=0):
        """Assert that it ends with `status` and no traceback, and return the output."""
        exit_status, output = self.result()
        assert exit_status == status and "Traceback" not in output, output
        return output

    def wait_for(self, condition):
        """Wait until `condition()` holds, and fail if the process ends first."""
        while not condition():
            assert self.process.is_alive(), self.output
            time.sleep(0.002)


def _serve_store():
    """Serve the ranks' TCP store from this process, on a free port.

    torchrun would serve it from a thread of the launcher. A rank that is forked while that thread holds a
    lock, such as the resolver's, would wait for that lock for ever.
    """
    from torch.distributed import TCPStore

    return TCPStore(LOOPBACK, 0, is_master=True, wait_for_workers=False)


def _run_in_child(arguments, ranks, script, store_port, log, limit_bytes, environment):
    from megatron_opdv.cli import main

    with Path(log).open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    os.environ.update(environment)
    if limit_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit_bytes, limit_bytes))
    if ranks:
        _fork_ranks(ranks, script, arguments, store_port)
    else:
        sys.exit(main(arguments))


def _fork_ranks(ranks, script, arguments, store_port):
    """Be torchrun, with no thread: a static rendezvous has no heartbeat, and the store is elsewhere."""
    from torch.distributed import HashStore
    from torch.distributed.elastic.rendezvous import static_tcp_rendezvous
    from torch.distributed.run import main as launch

    options = [f"--nproc-per-node={ranks}", f"--master-addr={LOOPBACK}", f"--master-port={store_port}"]
    # A lone launcher has no other to meet, so a store in its own memory will do for it.
    with mock.patch.object(static_tcp_rendezvous, "TCPStore", return_value=HashStore()):
        launch([*options, "--start-method=fork", "--run-path", "--", str(script), *arguments])
