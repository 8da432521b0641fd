"""Starts worker.py in a process whose CUDA driver is ours."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.loss import emulated
from tests.processes import run

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="`opdv doctor --gpu` tries a real GPU")


def on_fake_gpu(root, commands):
    """Run each of the named commands, and return their results by name."""
    (root / "commands.json").write_text(json.dumps(commands))
    if any(command[0].startswith("--") for command in commands.values()):
        emulated.build(root / "kernels.so", "-O1")
    driver = Path(__file__).with_name("driver.cpp")
    subprocess.run(
        ["g++", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", driver, "-o", root / "cuda.so"], check=True
    )
    done = run(
        [sys.executable, "-m", "tests.gpu.worker", root], env=os.environ | {"LD_PRELOAD": root / "cuda.so"}
    )
    for fallback in "the loss runs in", "uncompiled", "plain form", "without CUDA graphs", "pin no more":
        assert fallback not in done.stderr, done.stderr
    return json.loads((root / "results.json").read_text())
