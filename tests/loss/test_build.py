import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from megatron_opdv.loss import build, paths
from megatron_opdv.loss.kernels import Kernels
from megatron_opdv.loss.ops import Ops

ROOT = Path(__file__).parents[2]
GPU = torch.device("cuda", 0)


def fake_nvcc(home, works):
    """Put an nvcc in the CUDA_HOME `home`, and return that path.

    It writes an empty library if it `works`, and else fails. Each compilation adds a line to home/calls.
    """
    nvcc = home / "bin" / "nvcc"
    nvcc.parent.mkdir(parents=True)
    action = 'touch "${@: -1}"' if works else "echo unsupported GNU version >&2; exit 1"
    nvcc.write_text(f'#!/bin/bash\n[[ $1 == --* ]] && exit\necho >>"{home}/calls"\n{action}\n')
    nvcc.chmod(0o755)
    return str(home)


@pytest.fixture
def choose(tmp_path, monkeypatch):
    """The function that chooses the loss's path, without its memory of earlier calls or built libraries."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("OPDV_KERNELS", raising=False)
    return paths._choose.__wrapped__


@pytest.mark.skipif(build.find_nvcc() is None, reason="needs nvcc")
def test_kernels_compile_without_spills(tmp_path):
    report = build.compile_library(build.find_nvcc(), tmp_path / "kernels.so")
    for architecture in ("sm_80", "sm_90", "sm_100"):
        assert report.count(f"for '{architecture}'") == 9
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", report)) == {"0"}
    assert "warning" not in report
    exported = subprocess.check_output(["nm", "-D", "--defined-only", tmp_path / "kernels.so"], text=True)
    assert all(line.split()[-1].startswith("opdv_") for line in exported.splitlines())
    if not torch.cuda.is_available():  # a launch that fails must be reported, not pass in silence
        with pytest.raises(RuntimeError, match=r"the scan kernel did not start: \w+"):
            paths.check_kernels(Kernels(tmp_path / "kernels.so"), torch.device("cpu"))


def test_first_use_compiles_once_for_each_version_of_the_source(choose, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", fake_nvcc(tmp_path / "cuda", works=True))
    monkeypatch.setattr(build, "SOURCES", shutil.copytree(build.SOURCES, tmp_path / "csrc"))
    first = build.find_library()
    assert first == build.find_library() and first.is_relative_to(tmp_path / "cache")
    (build.SOURCES / "select.cuh").write_text("// changed")
    assert build.find_library() != first
    assert (tmp_path / "cuda" / "calls").read_text() == "\n\n"
    (tmp_path / build.library_name()).touch()
    assert build.find_library().parent == tmp_path


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [
        ("no nvcc", "nvcc was not found"),
        ("failing nvcc", "unsupported GNU version"),
        ("bad library", "file too short"),
        ("bad cache", "cannot write"),
    ],
)
def test_trouble_falls_back_to_pytorch_and_says_why(choose, tmp_path, monkeypatch, trouble, reason):
    monkeypatch.setenv("CUDA_HOME", fake_nvcc(tmp_path / "cuda", works=trouble != "failing nvcc"))
    if trouble == "no nvcc":
        monkeypatch.setattr(shutil, "which", lambda name: None)
    if trouble == "bad cache":
        (tmp_path / "cache").touch()
    with pytest.warns(UserWarning, match=reason):
        ops, description = choose(GPU)
    assert type(ops) is Ops and reason in description


def test_checked_kernels_are_chosen_unless_switched_off(choose, emulated_library, monkeypatch):
    check = paths.check_kernels
    monkeypatch.setattr(paths, "find_library", lambda: emulated_library)
    monkeypatch.setattr(paths, "check_kernels", lambda kernels, device: check(kernels, torch.device("cpu")))
    assert type(choose(GPU)[0]) is Kernels
    monkeypatch.setenv("OPDV_KERNELS", "0")
    assert choose(GPU)[1] == "chunked PyTorch, as OPDV_KERNELS=0"


@pytest.mark.parametrize("nvcc", ["working", "failing", "absent"])
def test_wheel_builds_whatever_nvcc_does(tmp_path, nvcc):
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "megatron_opdv/__init__.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    shutil.copytree(build.SOURCES.parent, tmp_path / "megatron_opdv" / "loss")
    script = "import shutil; shutil.which = lambda *a, **k: None; " if nvcc == "absent" else ""
    script += "import setuptools.build_meta as backend; backend.build_wheel('dist')"
    environment = os.environ | {"CUDA_HOME": fake_nvcc(tmp_path / "cuda", works=nvcc == "working")}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    (wheel,) = (tmp_path / "dist").iterdir()
    names = zipfile.ZipFile(wheel).namelist()
    assert (f"megatron_opdv/loss/{build.library_name()}" in names) == (nvcc == "working")
    assert wheel.name.endswith("none-any.whl") == (nvcc == "absent")
    assert {f"megatron_opdv/loss/csrc/{file.name}" for file in build.SOURCES.iterdir()} <= {*names}


def test_import_brings_in_only_torch():
    script = "import sys, megatron_opdv.loss; sys.exit(bool({'megatron', 'transformers'} & {*sys.modules}))"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
