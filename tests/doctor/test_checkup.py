"""`opdv doctor` as a whole: its table, its exit status and its flags."""

import sys

import pytest
import torch

from megatron_opdv.cli import main
from megatron_opdv.loss import ops
from tests.processes import run

no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")

# Runs the command as a checkout does, with every installed package hidden but torch and those that it needs.
WITH_ONLY_TORCH = """
import importlib.metadata, runpy, sys
import torch
needed_by_torch = {name.partition(".")[0] for name in sys.modules}
for name in importlib.metadata.packages_distributions().keys() - needed_by_torch:
    if name not in ("megatron_opdv", "sympy", "mpmath") and name not in sys.stdlib_module_names:
        sys.modules[name] = None
runpy.run_module("megatron_opdv.cli.doctor", run_name="__main__")
"""


def test_doctor_passes_here_and_writes_its_table(tmp_path, capsys):
    assert main(["doctor", "--output", str(tmp_path / "table.md")]) == 0
    table = (tmp_path / "table.md").read_text()
    assert table == capsys.readouterr().out
    assert "| loss against float64, bfloat16 | ok |" in table


@no_gpu
def test_doctor_fails_on_a_wrong_loss_and_refuses_mistakes(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(ops, "MIN_LOG_TAIL", -1.0)
    assert main(["doctor"]) == 1
    assert "| loss against float64, float32 | FAILED |" in capsys.readouterr().out
    for flags in (["--gpu"], ["--loss-only"], ["--output", str(tmp_path / "no" / "table.md")]):
        assert main(["doctor", *flags]) == 2
        assert f"error: {flags[0]}" in capsys.readouterr().err


def test_doctor_needs_nothing_but_torch():
    table = run([sys.executable, "-c", WITH_ONLY_TORCH]).stdout
    assert "| loss against float64, bfloat16 | ok |" in table


@pytest.mark.slow
def test_all_checks_pass():
    table = run(["opdv", "doctor", "--full"]).stdout
    ranks = torch.cuda.device_count() or 2  # a CPU rehearses with two processes
    comparisons = 20  # in one process: nine families in two precisions, offloading, and a wider teacher
    if ranks >= 2:
        comparisons += 5
    if ranks >= 4:
        comparisons += 4
    assert table.count("against transformers") == comparisons
    assert "| the same step in transformers |" in table and "FAILED" not in table
