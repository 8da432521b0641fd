"""The real recipe with the real trainer and real vLLM, under real Slurm."""

import pytest

from tests.rollout.real_server import ROOT, SERVER_ENVIRONMENT, needs_vllm, write_model
from tests.rollout.samples import SMALL, metrics, write_rows


@needs_vllm
@pytest.mark.slow
def test_the_time_limit_saves_requeues_and_resumes(slurm, tmp_path):
    settings = {"TP": 2, "TRAINER_GPUS": 2, "ROLLOUT_GPUS": 1, "DTYPE": "fp32", "SAVE": "run"}
    settings |= {"HF_MODEL": write_model(tmp_path / "model", "qwen3_vl", tied=True)}
    settings |= {"DATA_PATH": write_rows(tmp_path / "data"), **SERVER_ENVIRONMENT}
    flags = [*SMALL, "--lr", "1e-5", "--train-iters", "12", "--save-interval", "100"]
    flags += ["--transformer-impl", "local"]
    slurm.submit(ROOT / "slurm/opdv_qwen3vl_8b.sh", *flags, cwd=tmp_path, **settings)
    slurm.until(lambda: metrics(tmp_path, "step"), seconds=900)
    slurm.warn_of_time_limit()
    assert slurm.finish(seconds=900) == "COMPLETED", slurm.output.read_text()
    assert slurm.field("Restarts") == "1"
    assert "Resuming from" in slurm.output.read_text()
    assert metrics(tmp_path, "step") == list(range(1, 13))
    assert (tmp_path / "run/finished").exists()
