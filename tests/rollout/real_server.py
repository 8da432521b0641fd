"""Real vLLM on the CPU, started by `opdv serve`, and models of shapes that its kernels take."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from megatron_opdv.verify.random_models import Size, write_random_model

ROOT = Path(__file__).parents[2]
VLLM = ROOT / ".venv-vllm"
needs_vllm = pytest.mark.skipif(not (VLLM / "opdv-stamp").exists(), reason="run tools/setup_vllm_cpu.sh")
# One process fewer, and cached bytecode: it starts in half the time.
SERVER_ENVIRONMENT = {
    "OPDV_VLLM": str(VLLM),
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "PYTHONDONTWRITEBYTECODE": "",
}
EXPERTS = {"experts": 4, "expert_ffn": 96, "shared_ffn": 64, "dense_layers": ()}


def write_model(folder, family, tied):
    """Write a random model into `folder`, of sizes that vLLM's CPU kernels take, and return the folder."""
    if family.startswith("qwen3_5"):
        size = Size(hidden=64, ffn=128, head_dim=64, vision_hidden=64, recurrent_head_dim=128, **EXPERTS)
        return write_random_model(folder, family, tied=tied, size=size, dtype=torch.bfloat16)
    if family.startswith("gemma"):
        return write_causal_gemma(folder, family, tied)
    size = Size(hidden=128, ffn=128, head_dim=32, layers=2, vision_hidden=64, **EXPERTS)
    write_random_model(folder, family, tied=tied, size=size)
    if family == "qwen3_vl_moe":
        transpose_experts(folder / "model.safetensors")
    return folder


def write_causal_gemma(folder, family, tied):
    """Write a Gemma in which no token sees a later one, as vLLM's CPU backend computes no other.

    Gemma 3's images are a single token for that, and Gemma 4's are causal, as in E2B and E4B.
    """
    pooling = 8 if family == "gemma3" else 2
    size = Size(hidden=128, ffn=128, head_dim=32, vision_hidden=64, vision_layers=1, pooling=pooling)
    write_random_model(folder, family, tied=tied, size=size)
    if family == "gemma3":
        publish_gemma3(folder)
        return folder
    path = folder / "config.json"
    config = json.loads(path.read_text())
    # vLLM takes the padding token, whose per-layer embedding an image gets, to be the real model's.
    config["text_config"] |= {"use_bidirectional_attention": None, "pad_token_id": 0}
    path.write_text(json.dumps(config))
    return folder


def publish_gemma3(folder):
    """Give a random Gemma 3 what vLLM expects of the published one: its names, tokens and template."""
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        tensors[name.replace("vision_tower.", "vision_tower.vision_model.")] = tensor.clone()
    save_file(tensors, folder / "model.safetensors")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["\n", "\n\n", "\n\n\n", "\n\n\n\n"])
    # Without the trim, vLLM would not find an image that a line break follows.
    tokenizer.chat_template = tokenizer.chat_template.replace("item.text", "item.text | trim")
    tokenizer.save_pretrained(folder)


def transpose_experts(path):
    """Store the experts as the published model does, which is the only stacked form that vLLM reads."""
    tensors = {}
    for name, tensor in load_file(path).items():
        if ".experts." in name:
            tensor = tensor.mT
        tensors[name] = tensor.contiguous().clone()
    save_file(tensors, path)


def free_port():
    """Return a loopback port that nothing listens on."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class RealServer:
    """`opdv serve` for `model` with these flags, writing to the file `log`. Use it in a `with` block."""

    def __init__(self, model, log, *flags):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.log = log
        opdv = Path(sys.executable).with_name("opdv")
        self.command = [opdv, "serve", "--hf-model", model, "--port", str(port), *flags]

    def start(self):
        """Start the server, and wait until it is healthy. The test fails if it never is."""
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self.command,
                stdout=log,
                stderr=log,
                env=os.environ | SERVER_ENVIRONMENT,
                start_new_session=True,
            )
        deadline = time.monotonic() + 900
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx.HTTPError):
                httpx.get(f"{self.url}/health", trust_env=False).raise_for_status()
                return self
            time.sleep(1)
        self.kill()
        pytest.fail(f"vLLM did not start:\n{self.log.read_text()[-4000:]}")

    def kill(self):
        """Kill the server and its workers."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
