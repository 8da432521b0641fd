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
    """Run the named `commands` of worker.py in the folder `root`, and return their results by name.

    It fails if the worker warns that it fell back from any of a GPU's fast paths.
    """
    (root / "commands.json").write_text(json.dumps(commands))
    trains = any(command[0].startswith("--") for command in commands.values())
    if trains:
        emulated.build(root / "kernels.so", "-O1")

    driver_source = Path(__file__).with_name("driver.cpp")
    driver = root / "cuda.so"
    compiler = ["g++", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run([*compiler, driver_source, "-o", driver], check=True)

    worker = run([sys.executable, "-m", "tests.gpu.worker", root], env=os.environ | {"LD_PRELOAD": driver})
    for fallback in "the loss runs in", "uncompiled", "plain form", "without CUDA graphs", "pin no more":
        assert fallback not in worker.stderr, worker.stderr
    return json.loads((root / "results.json").read_text())
