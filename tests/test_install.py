"""The package trains when it is installed outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from megatron_opdv.verify.parity import awkward_case
from tests.processes import ROOT, lines, run


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_installed_package_trains(tiny_model, tmp_path, way):
    source, target = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(
        ROOT / "megatron_opdv", source / "megatron_opdv", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    if way == "wheel":
        run([*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, source])
        (package,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
            subprocess.run([*git, *step], check=True)
        package = f"git+{source.as_uri()}"
    run([*pip, "install", "--no-deps", "--no-build-isolation", "--target", target, package])
    shutil.rmtree(source)

    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(target)}}
    where = run(
        [sys.executable, "-c", "import megatron_opdv; print(megatron_opdv.__file__)"], **outside
    ).stdout
    assert where.startswith(str(target))
    case = awkward_case(tmp_path / "data", tiny_model("smolvlm"))
    run([target / "bin/opdv", "train", *case.flags(tmp_path / "run")], **outside)
    assert len(lines(tmp_path / "run/metrics.jsonl")) == 3 and (tmp_path / "run/report.html").exists()
