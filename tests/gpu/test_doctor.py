"""`opdv doctor`, and what stops a run on a machine whose GPU it cannot use."""

import os
import sys
import time
from contextlib import nullcontext
from itertools import islice

import pytest
import torch

from megatron_opdv.cli import main
from megatron_opdv.doctor import findings, kernels
from megatron_opdv.errors import UserError
from megatron_opdv.gpu import has_gpu, require_bf16
from megatron_opdv.loss import ops
from megatron_opdv.models.kernels import delta_rule
from tests.processes import Forked, run

no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
SENDS = "from megatron_opdv.doctor.findings import *; print('noise', end=''); send([Finding('a', OK, 'b')]); "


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


def test_a_group_that_crashes_or_hangs_keeps_its_rows_and_fails():
    first, crash = findings.in_subprocess("group", ["-c", SENDS + "raise OSError('out of memory')"], 60)
    assert (first, crash) == (("a", "ok", "b"), ("group", "FAILED", "exit status 1: OSError: out of memory"))
    started, hanging = time.monotonic(), findings.in_subprocess("group", ["-c", SENDS + "signal.pause()"], 5)
    assert next(hanging) == first and time.monotonic() < started + 5
    assert [row[:2] for row in hanging] == [("group", "FAILED")]
    assert [row.verdict for row in findings.in_subprocess("group", ["-c", SENDS], 0)] == ["FAILED"]


@no_gpu
def test_wrong_kernels_fail_their_rows(monkeypatch):
    cpu, right, recurrent = torch.device("cpu"), kernels.segment_attention, kernels.forked_delta_rule
    monkeypatch.setattr(kernels, "_attention_speed", lambda device: "")
    assert kernels._attention("", cpu)[0] == kernels._delta_rule(cpu)[0] == "ok"
    monkeypatch.setattr(
        kernels, "segment_attention", lambda *inputs, causal, kernel: right(*inputs, not causal)
    )
    monkeypatch.setattr(
        kernels, "forked_delta_rule", lambda q, k, v, g, *more: recurrent(q, k, v, 2 * g, *more)
    )
    assert kernels._attention("", cpu)[0] == kernels._delta_rule(cpu)[0] == "FAILED"


@pytest.mark.parametrize("check", ["_bf16('smolvlm')", "_float32('smolvlm', '')"])
def test_a_right_step_passes_and_a_wrong_one_fails(tmp_path, check):
    script = f"from megatron_opdv.doctor import steps; right = steps.{check}[0]; "
    script += f"steps.PlainTrainer.alpha = 0.9; print('verdicts', right, steps.{check}[0])"
    (tmp_path / "check.py").write_text(script)
    assert "verdicts ok FAILED" in Forked(ranks=1, script=tmp_path / "check.py").ends()


def test_each_family_is_judged_by_its_own_errors(monkeypatch):
    from megatron_opdv.doctor import steps

    errors = {"qwen3_vl": 2e-4, "qwen3_5": float("nan"), "smolvlm": 5e-5}
    monkeypatch.setattr(steps, "FAMILIES", tuple(errors))
    monkeypatch.setattr(steps, "_case", lambda family, wide: nullcontext((family, family)))
    for name in ("_train", "_plain"):
        monkeypatch.setattr(steps, name, lambda *_: "")
    monkeypatch.setattr(steps.dist, "get_rank", lambda: 0)
    monkeypatch.setattr(steps.parity, "run_outcome", errors.get)
    monkeypatch.setattr(steps.parity, "relative_errors", lambda error, _: {"loss": 0.0, "gradient": error})
    rows = [
        (row.check.split()[0], row.verdict, row.detail.split()[-1]) for row in islice(steps.in_float32(), 3)
    ]
    assert rows == [
        ("qwen3_vl", "FAILED", "2.0e-04"),
        ("qwen3_5", "FAILED", "nan"),
        ("smolvlm", "ok", "5.0e-05"),
    ]


def test_no_reference_model_uses_flash_linear_attention(tmp_path):
    script = """
import sys
from megatron_opdv.doctor.__main__ import hide_fla_from_transformers
hide_fla_from_transformers()
print([name for name in sys.modules if name.endswith(("modeling_qwen3_5", "modeling_qwen3_5_moe", "fla"))])
"""
    loaded = run([sys.executable, "-c", script]).stdout
    assert "modeling_qwen3_5_moe" in loaded and "'fla'" not in loaded


def test_a_transformer_engine_that_cannot_load_is_passed_over(flags, tmp_path):
    (tmp_path / "transformer_engine.py").write_text("raise OSError('undefined symbol: cublasLt')")
    command = ["opdv", "train", *flags(tmp_path / "run", "--train-iters=1")]
    said = run(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}).stderr
    assert said.count("cannot load (undefined symbol: cublasLt)") == 1 and "Traceback" not in said


@no_gpu
def test_bf16_on_a_cpu_without_it_gets_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    require_bf16()
    assert "no bf16 instructions" in caplog.text


@pytest.mark.slow
def test_all_checks_pass():
    table = run(["opdv", "doctor", "--full"]).stdout
    assert table.count("against transformers") == 17 or torch.cuda.is_available()
    assert "| the same step in transformers |" in table and "FAILED" not in table


@no_gpu
@pytest.mark.parametrize(("driver", "cause"), [("550.54.15", "driver to 580"), ("580.65.06", "cannot open")])
def test_a_gpu_that_torch_cannot_use_stops_the_run(tmp_path, monkeypatch, driver, cause):
    program = tmp_path / "nvidia-smi"
    program.write_text(f"#!/bin/sh\necho {driver}\necho {driver}\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(UserError, match=cause):
        kernels.prepare.__wrapped__()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not has_gpu()
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    program.write_text("#!/bin/sh\necho No devices were found\nexit 6\n")
    assert not has_gpu()


@pytest.mark.parametrize(
    ("version", "major", "refused"),
    [
        ("3.3.1", 9, False),
        ("3.4.0", 9, True),
        ("3.7.0+git1", 9, True),
        ("3.7.1", 9, False),
        ("3.6.0", 8, False),
    ],
)
def test_tritons_whose_backward_is_wrong_are_refused(monkeypatch, version, major, refused):
    assert delta_rule.fla_kernel()
    monkeypatch.setattr("triton.__version__", version)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 0))
    assert bool(delta_rule.triton_fault(torch.device("cuda"))) == refused
