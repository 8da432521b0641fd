"""Starts the trainer as users do. Importing takes seconds, so one launch can run several commands in turn."""

import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def torchrun(processes, *arguments):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        f"--nproc-per-node={processes}",
    ]
    return [*launcher, *map(str, arguments)]


def opdv(*arguments):
    return [str(Path(sys.executable).with_name("opdv")), *map(str, arguments)]


def run(command, status=0, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=1200, **{"cwd": ROOT} | options)
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-6000:]
    return done


def train_each(processes, commands, folder):
    """Run every command under one torchrun; return each one's error message, or None."""
    (folder / "commands.json").write_text(json.dumps([list(map(str, command)) for command in commands]))
    run(torchrun(processes, "-m", "tests.training.worker", folder))
    return json.loads((folder / "errors.json").read_text())


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
