import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from megatron_opdv.cli import main


@pytest.fixture
def environment(tmp_path, monkeypatch):
    """An environment whose vllm prints how it was called."""
    program = tmp_path / "my env" / "bin" / "vllm"
    program.parent.mkdir(parents=True)
    program.write_text('#!/bin/sh\nprintf "%s\\n" "$VLLM_SERVER_DEV_MODE" "$@"\n')
    program.chmod(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPDV_VLLM", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    return program.parents[1]


@pytest.mark.parametrize("how", ["flag", "program", "variable", "path"])
def test_vllm_is_found_and_listens_on_loopback(environment, tiny_model, monkeypatch, capsys, how):
    flags = {"flag": ["--vllm", str(environment)], "program": ["--vllm", "my env/bin/vllm"]}.get(how, [])
    if how == "variable":
        monkeypatch.setenv("OPDV_VLLM", str(environment))
    if how == "path":
        monkeypatch.setenv("PATH", str(environment / "bin"))
    assert main(["serve", "--hf-model", str(tiny_model("qwen3_vl")), "--dry-run", *flags]) == 0
    words = shlex.split(capsys.readouterr().out)
    assert str(environment / "bin/vllm") in words
    assert words[words.index("--host") + 1] == "127.0.0.1"
    assert json.loads(words[words.index("--weight-transfer-config") + 1]) == {"backend": "nccl"}


def test_a_recurrent_model_gets_a_limit_on_its_sequences(environment, tiny_model, capsys):
    assert (
        main(["serve", "--hf-model", str(tiny_model("qwen3_5")), "--dry-run", "--vllm", str(environment)])
        == 0
    )
    assert "--max-num-seqs 256" in capsys.readouterr().out


@pytest.mark.parametrize("flags", [[], ["--vllm", "nowhere"]])
def test_a_missing_vllm_is_explained(environment, capsys, flags):
    assert main(["serve", "--hf-model", "a/b", *flags]) == 2
    assert "tools/setup_vllm.sh" in capsys.readouterr().err


def test_other_flags_go_last_and_an_open_address_is_warned_of(environment, tiny_model):
    command = [Path(sys.executable).with_name("opdv"), "serve", "--hf-model", tiny_model("qwen3_vl")]
    command += ["--host", "0.0.0.0", "--dtype", "half"]
    variables = os.environ | {"OPDV_VLLM": str(environment)}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
    words = done.stdout.splitlines()
    assert words[:2] + words[-2:] == ["1", "serve", "--dtype", "half"]
    assert "can replace this server's weights" in done.stderr
