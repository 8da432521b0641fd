"""`opdv bench loss` and `opdv doctor`."""

import json
import subprocess

import pytest
import torch

from megatron_opdv.bench import checkup, loss, loss_contenders
from megatron_opdv.cli import main
from megatron_opdv.loss import steps

SMALL = ["--tokens", "8", "--hidden-size", "16", "--vocab-size", "5000", "--repeats", "1", "--device", "cpu"]


def test_benchmark_reports_each_contender_or_why_not(capsys, monkeypatch):
    def missing(name):
        raise ImportError("no Liger here")

    monkeypatch.setattr(loss_contenders, "_compiled", missing)
    loss.main([*SMALL, "--peers", "eager", "liger", "--json"])
    *table, last = capsys.readouterr().out.splitlines()
    results = json.loads(last)["results"]
    assert [*results] == ["floor", "ours", "ours_in_training", "eager"]
    assert all(0 < result["seconds"] < 100 and result["peak_mb"] > 0 for result in results.values())
    assert table[-1] == "Not run: Liger's chunked JSD (ImportError: no Liger here)."


def test_contenders_compute_the_same_gradients():
    contenders = loss_contenders.Contenders(8, 16, 500, 100, torch.device("cpu"), torch.float32)
    seen = []
    contenders._backward = lambda loss: seen.append((loss, *torch.autograd.grad(loss, contenders.hidden)))
    for name in ("eager", "eager_on_trusted", "ours", "ours_in_training"):
        getattr(contenders, name)()
        torch.testing.assert_close(seen[-1], seen[0])


def test_doctor_passes_here_and_writes_its_table(tmp_path, capsys):
    assert main(["doctor", "--output", str(tmp_path / "table.md")]) == 0
    table = (tmp_path / "table.md").read_text()
    assert table == capsys.readouterr().out
    assert "| loss against float64, bfloat16 | ok |" in table


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_doctor_fails_on_a_wrong_loss_and_refuses_mistakes(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(steps, "MIN_LOG_TAIL", -1.0)
    assert main(["doctor"]) == 1
    assert "| loss against float64, float32 | FAILED |" in capsys.readouterr().out
    for flags in (["--gpu"], ["--loss-only"], ["--output", str(tmp_path / "no" / "table.md")]):
        assert main(["doctor", *flags]) == 2
        assert f"error: {flags[0]}" in capsys.readouterr().err


def test_doctor_judges_each_family(monkeypatch):
    answers = {
        "smolvlm": (0, 'log\n{"loss": 1e-6, "gradients": 2e-5}'),
        "qwen3_vl": (0, '{"loss": 1e-6, "gradients": NaN}'),
        "qwen3_5": (1, ""),
        "--json": (0, '{"ours_s": 1, "plain_s": 5, "speedup": 5}'),
    }

    def run(command, **options):
        return subprocess.CompletedProcess(
            command, *answers[command[-1]], stderr="Traceback\nout of memory\n"
        )

    monkeypatch.setattr(subprocess, "run", run)
    rows = [*checkup.model_checks()]
    assert [row.verdict for row in rows] == ["ok", "ok", "FAILED", "ok", "FAILED", "ok"]
    assert "gradients nan" in rows[2].detail and rows[4].detail.endswith("exit status 1: out of memory")
