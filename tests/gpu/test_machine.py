"""What a run does on a machine whose GPU, CPU or packages cannot do what it asks."""

import os

import pytest
import torch

from megatron_opdv.distributed.device import prepare
from megatron_opdv.errors import UserError
from megatron_opdv.gpu import has_gpu, require_bf16
from tests.processes import run

no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")


def test_a_transformer_engine_that_cannot_load_is_passed_over(flags, tmp_path):
    (tmp_path / "transformer_engine.py").write_text("raise OSError('undefined symbol: cublasLt')")
    command = ["opdv", "train", *flags(tmp_path / "run", "--train-iters=1")]
    stderr = run(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}).stderr
    assert stderr.count("cannot load (undefined symbol: cublasLt)") == 1 and "Traceback" not in stderr


@no_gpu
def test_bf16_on_a_cpu_without_it_gets_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    require_bf16()
    assert "no bf16 instructions" in caplog.text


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
        prepare.__wrapped__()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not has_gpu()
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    program.write_text("#!/bin/sh\necho No devices were found\nexit 6\n")
    assert not has_gpu()
